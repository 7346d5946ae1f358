"""Settings that say how far generation may run ahead of training."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import section, setting


@dataclass(frozen=True)
class AsyncModeConfig:
    """The settings of one asynchronous mode."""

    num_warmup_batches: float = setting(1.0, at_least=0)
    """Batches of prompts that are in flight beyond the one that the current step trains on."""


@dataclass(frozen=True)
class StalenessConfig:
    """The bound on how old a group may be when it is trained on."""

    max_off_policy_threshold: int | None = setting(8, at_least=1)
    """Maximum age of a group in steps, counting the one that starts it and the one that trains it;
    null is no bound."""
    max_off_policy_strategy: Literal["wait", "drop"] = setting("wait")
    """Whether a step waits for a group that has reached the threshold, or a new prompt replaces
    that group."""


@dataclass(frozen=True)
class ModeConfig:
    """The `trainer.v1` section: whether training is synchronous or asynchronous."""

    trainer_mode: Literal["sync", "colocate_async", "separate_async"] = setting("sync")
    """Whether a step waits for all its responses, pauses the slow ones, or trains while other
    devices generate."""
    colocate_async: AsyncModeConfig = section(AsyncModeConfig)
    separate_async: AsyncModeConfig = section(AsyncModeConfig, num_warmup_batches={"default": 2.0})
    sampler: StalenessConfig = section(StalenessConfig)
