"""Settings for a model that `vllm serve` runs behind a URL."""

from dataclasses import dataclass, replace

from config.schema.fields import setting


@dataclass(frozen=True)
class ServedConfig:
    """Where a model is served."""

    url: str | None = setting(None)
    """Address of a vLLM server that runs the model, such as http://host:8000; null loads the model
    on the actor's devices."""
    served_model_name: str | None = setting(None)
    """Name of the model on that server, if it is not model_path."""
    api_key_env: str | None = setting(None)
    """Name of the environment variable that holds that server's API key."""


@dataclass(frozen=True)
class RequestConfig:
    """The limits on the requests to a server."""

    max_concurrent: int = setting(32, at_least=1)
    """Maximum requests in flight to one server."""
    timeout_s: float = setting(300.0, above=0)
    """Timeout in seconds for one request."""
    outage_timeout_s: float = setting(300.0, at_least=0)
    """Seconds for which a failing request is retried. After that, the run saves and stops."""
    startup_timeout_s: float = setting(900.0, at_least=0)
    """Seconds for which a launch waits for a server that is still starting."""

    @property
    def for_checks(self) -> "RequestConfig":
        """The limits for the checks before a run, which soon give up on a request that fails."""
        return replace(self, outage_timeout_s=min(self.outage_timeout_s, 5.0))
