"""Settings that only a session reads."""

from dataclasses import dataclass

from config.schema.fields import setting


@dataclass(frozen=True)
class SessionConfig:
    """The `session` section: the limits of `tandem.Session` and `tandem serve` on adapters."""

    max_rank: int | None = setting(None, at_least=1, at_most=512)
    """Largest rank of an adapter; null is the rank of the first one."""
    max_running_adapters: int = setting(4, at_least=1)
    """Adapters that share a batch of an engine. The requests of further ones wait."""
