"""Settings that only `tandem serve` reads."""

from dataclasses import dataclass

from config.schema.fields import setting


@dataclass(frozen=True)
class ServeConfig:
    """The `serve` section: where `tandem serve` listens, and its limits."""

    host: str = setting("127.0.0.1")
    """Address to listen on; 0.0.0.0 lets other machines connect."""
    port: int = setting(8000, at_least=0, at_most=65535)
    """Port to listen on; 0 takes a free one."""
    model_name: str | None = setting(None)
    """Name by which clients ask for the model and load its tokenizer; null is model.path."""
    max_clients: int = setting(256, at_least=1)
    """Maximum open `ServiceClient` sessions."""
    max_adapters: int = setting(32, at_least=1)
    """Maximum adapters in training, over all clients."""
    max_client_adapters: int = setting(16, at_least=1)
    """Maximum adapters in training of one client."""
    max_request_mb: float = setting(32.0, above=0)
    """Largest body of a request, in MB."""
    max_samples: int = setting(256, at_least=1)
    """Maximum `num_samples` of one request."""
    max_running_samples: int = setting(1024, at_least=1)
    """Samples of one client that the engines have at a time. Its others wait, so that no client
    has to wait for all of them."""
    max_top_k: int = setting(128, at_least=1)
    """Maximum targets or top log-probs at one position."""
    max_queued: int = setting(8192, at_least=1)
    """Maximum unfinished requests of one client."""
    max_client_mb: float = setting(1024.0, above=0)
    """Memory in MB for one client's unfinished requests and uncollected results. As much again
    holds what `stable_reinforce` needs of its latest samples."""
    max_snapshots: int = setting(32, at_least=1)
    """Unnamed sampler snapshots that one client keeps. The least recently used one is deleted."""
    max_disk_gb: float = setting(100.0, above=0)
    """Disk space in GB for all checkpoints and snapshots."""
    client_timeout_s: float = setting(300.0, above=0)
    """Seconds without a request or heartbeat after which a client's unsaved state is dropped."""
