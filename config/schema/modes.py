"""Settings that say how far generation may run ahead of training."""

import math
from dataclasses import dataclass
from typing import Literal

from config.schema.data import DataConfig
from config.schema.fields import section, setting
from config.schema.rollout import RolloutConfig

FEWEST_PROMPTS_AT_ONCE = 8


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


@dataclass(frozen=True)
class Mode:
    """How generation and training take turns, whichever keys have asked for it."""

    batch_size: int
    runs_ahead: bool
    """Whether a batch may be formed while other groups are running."""
    groups_in_flight: int
    """The most groups that are started and not yet trained on."""
    max_staleness: float
    """The most steps between the one that starts a group and the one that trains it."""
    drops_stale: bool
    """Whether a group that has become too old is dropped. Otherwise a step waits for it in time."""
    in_rounds: bool
    """Whether dropped groups are replaced only once all have ended, so that a run is repeatable."""
    round_size: int
    """The prompts of a round. Without rounds, it is the unit in which they are counted."""
    judges_on_arrival: bool
    """Whether each group is scored when it ends, so that a dropped one is replaced at once."""
    generates_while_scoring: bool
    refills: bool
    """Whether a replica is kept full. Otherwise it gets its share of what is submitted."""
    most_drawn_at_once: int
    reports_as_partial: bool


def mode_of(
    modes: ModeConfig, rollout: RolloutConfig, data: DataConfig, drops_groups: bool
) -> Mode:
    """Translate the keys. Partial rollouts are `colocate_async` with other settings."""
    is_async = modes.trainer_mode != "sync"
    batch_size = data.train_batch_size
    partial = rollout.partial
    batches = partial.over_sampling if partial.enable else 1
    max_staleness: float = partial.max_staleness if partial.enable else 0
    if is_async:
        batches = 1 + getattr(modes, modes.trainer_mode).num_warmup_batches
        max_staleness = (modes.sampler.max_off_policy_threshold or math.inf) - 1
    # More could not all be trained in time.
    at_once = in_flight = math.ceil(batch_size * min(batches, 1 + max_staleness))
    if modes.trainer_mode == "separate_async":  # Its engines would idle while all are tokenized.
        at_once = max(FEWEST_PROMPTS_AT_ONCE, batch_size // 8)
    runs_ahead = is_async or partial.enable
    return Mode(
        batch_size,
        runs_ahead,
        in_flight,
        max_staleness,
        drops_stale=is_async and modes.sampler.max_off_policy_strategy == "drop",
        in_rounds=drops_groups and not runs_ahead,
        round_size=batch_size if runs_ahead else data.gen_batch_size or batch_size,
        judges_on_arrival=drops_groups and runs_ahead,
        generates_while_scoring=is_async,
        refills=is_async or (partial.enable and not rollout.dynamic_dispatch),
        most_drawn_at_once=at_once,
        reports_as_partial=partial.enable,
    )
