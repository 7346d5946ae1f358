"""Settings that say how far generation may run ahead of training."""

import math
from dataclasses import dataclass
from typing import Literal

from config.schema.data import DataConfig
from config.schema.environments import Share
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


class Mode:
    """How generation and training take turns, whichever keys have asked for it.

    Partial rollouts are `colocate_async` with other settings. In one of several environments, the
    counts are those of its `share`.
    """

    def __init__(
        self,
        modes: ModeConfig,
        rollout: RolloutConfig,
        data: DataConfig,
        drops_groups: bool,
        share: Share,
    ) -> None:
        is_async = modes.trainer_mode != "sync"
        partial = rollout.partial
        self._share = share
        self._run_batch_size = data.train_batch_size
        self.batch_size = self._own(data.train_batch_size)
        """The groups of a typical step. `size_of` has those of a given one."""
        self.runs_ahead = is_async or partial.enable
        """Whether a batch may be formed while other groups are running."""
        self.max_staleness: float = partial.max_staleness if partial.enable else 0
        """The most steps between the one that starts a group and the one that trains it."""
        batches = partial.over_sampling if partial.enable else 1
        if is_async:
            self.max_staleness = (modes.sampler.max_off_policy_threshold or math.inf) - 1
            batches = 1 + getattr(modes, modes.trainer_mode).num_warmup_batches
        batches = min(batches, 1 + self.max_staleness)
        self.groups_in_flight = math.ceil(data.train_batch_size * batches)
        """The run's most groups that are started and not yet trained on. More would be late."""
        self.most_drawn_at_once = self.groups_in_flight
        if modes.trainer_mode == "separate_async":  # Its engines idle while prompts are tokenized.
            self.most_drawn_at_once = max(FEWEST_PROMPTS_AT_ONCE, self.batch_size // 8)
        self.drops_stale = is_async and modes.sampler.max_off_policy_strategy == "drop"
        """Whether a group that has become too old is dropped. Otherwise it is waited for."""
        self.in_rounds = drops_groups and not self.runs_ahead
        """Whether dropped groups are replaced only once all have ended, which is repeatable."""
        self.round_size = self._own(
            (self.in_rounds and data.gen_batch_size) or data.train_batch_size
        )
        """The prompts of a round. Without rounds, it is the unit in which they are counted."""
        self.judges_on_arrival = drops_groups and self.runs_ahead
        """Whether a group is scored when it ends, so that a dropped one is replaced at once."""
        self.generates_while_scoring = is_async
        self.refills = is_async or (partial.enable and not rollout.dynamic_dispatch)
        """Whether a replica is kept full. Otherwise it gets its share of what is submitted."""
        self.reports_as_partial = partial.enable

    def size_of(self, step: int) -> int:
        """Return how many groups a step trains on."""
        return self.trained_in(step, step)

    def trained_in(self, first: int, last: int) -> int:
        """Return how many groups the steps from `first` to `last` train on."""
        size = self._run_batch_size
        return self._share.among(last * size) - self._share.among((first - 1) * size)

    def room_in_time(self, started: int, step: int) -> float:
        """Return how many groups are trained after `step`, until one from `started` is too old."""
        if math.isinf(self.max_staleness):
            return math.inf
        return self.trained_in(step + 1, started + int(self.max_staleness))

    def capacity(self, step: int) -> int:
        """Return how many groups may be in flight during a step, its own included."""
        before = (step - 1) * self._run_batch_size
        return self._share.among(before + self.groups_in_flight) - self._share.among(before)

    def _own(self, prompts: int) -> int:
        return max(1, round(prompts * self._share.fraction))
