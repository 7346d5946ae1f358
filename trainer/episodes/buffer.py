"""The groups that are started and not yet trained on, and the policy that admits them and forms
batches of them.

- A prompt that is drawn leaves the buffer exactly once: trained, filtered, as a round's surplus, or
  dropped as stale.
- No more groups are admitted than the bound on staleness, and the end of the run, leave time to
  train.
- A batch holds the oldest finished groups. It waits for a running one only if that could not be
  trained in time later.

Synchronous training is the policy with room for one batch and a staleness of 0.
"""

import math
from collections.abc import Iterable
from concurrent.futures import Future
from dataclasses import dataclass, field

from config.schema import Config
from reward.function import Result
from rollout.batch import SAMPLE_BITS, Batch, Prompt
from trainer.data.order import PromptOrder
from trainer.episodes.reward_calls import Calls


@dataclass(frozen=True)
class BufferPolicy:
    """How many groups the buffer holds, and for how long."""

    batch_size: int
    capacity: int
    """The most groups that are in the buffer or in the current step's batch."""
    runs_ahead: bool
    """Whether a batch may be formed while other groups are running: in an asynchronous mode, or a
    partial rollout."""
    max_staleness: float = 0
    drops_stale: bool = False
    """Whether a group that has become too old is dropped. Otherwise a step waits for it before
    then."""
    round_size: int | None = None
    """If set, prompts are admitted in rounds of this size, each once the last is over, which keeps
    a run repeatable."""

    @staticmethod
    def of(config: Config) -> "BufferPolicy":
        data, runs_ahead = config.data, config.is_async or config.rollout.partial.enable
        drops = config.is_async and config.trainer.v1.sampler.max_off_policy_strategy == "drop"
        has_rounds = config.algorithm.filter_key and not runs_ahead
        round_size = (data.gen_batch_size or data.train_batch_size) if has_rounds else None
        size, capacity = data.train_batch_size, config.groups_in_flight
        return BufferPolicy(size, capacity, runs_ahead, config.max_staleness, drops, round_size)


@dataclass(eq=False)
class Group:
    """The episodes of one prompt, from their start until they are trained on."""

    prompt: Prompt
    size: int
    started: int
    """The step in which it was admitted."""
    ended: dict[int, Batch] = field(default_factory=dict)
    """The row of each episode that has ended, by its id."""
    calls: Calls = field(default_factory=dict)
    open_calls: list[Future[Result]] = field(default_factory=list)
    scored: Batch | None = None
    scored_before: Batch | None = None
    """The episodes that were scored before the group grew."""
    chance: float = 1
    """How likely it is to have signal, as far as the rollout budget has said."""

    @property
    def id(self) -> int:
        return self.prompt.group_id

    @property
    def is_finished(self) -> bool:
        return len(self.ended) == self.size

    @property
    def unscored_size(self) -> int:
        return self.size - len(self.scored_before or ())

    def awaits_rewards(self) -> bool:
        """Return whether any of its reward calls is under way."""
        while self.open_calls and self.open_calls[-1].done():
            self.open_calls.pop()
        return bool(self.open_calls)


def unscored_episodes(groups: Iterable[Group]) -> Batch:
    """Return the episodes of finished groups that have no score yet, in the order of their ids."""
    return Batch.concat(
        group.ended[episode_id]
        for group in groups
        for episode_id in sorted(group.ended)[-group.unscored_size :]
    )


class Buffer:
    """The groups of a run, the oldest first.

    It only decides, and its caller generates and scores.
    """

    def __init__(self, policy: BufferPolicy, order: PromptOrder) -> None:
        self.policy, self.step = policy, 0
        self.groups: dict[int, Group] = {}
        self._order = order
        self._in_training = self._finished = 0
        self._round_is_open = False

    def begin_step(self) -> list[Group]:
        """Go on to the next step.

        Remove and return the groups that the policy drops as too old for it.
        """
        self.step, self._in_training = self.step + 1, 0
        is_dropping = self.policy.drops_stale
        return self.remove(
            group.id
            for group in self.groups.values()
            if is_dropping and self._steps_left(group) < 0
        )

    def room(self) -> int:
        """Return how many prompts to admit now."""
        policy, order = self.policy, self._order
        if policy.round_size:
            kept = sum(group.scored is not None for group in self.groups.values())
            is_needed = not self._round_is_open and kept < policy.batch_size
            return max(0, policy.round_size - (len(self.groups) - kept)) if is_needed else 0
        held = len(self.groups) + self._in_training
        capacity = min(policy.capacity, (order.total_steps - self.step + 1) * policy.batch_size)
        # Once the last epoch is over, prompts are taken only to fill this step's batch.
        return max(0, min(capacity - held, max(order.prompts_left, policy.batch_size - held)))

    def room_for_signal(self, signal_share: float) -> int:
        """Return how many prompts should give the groups that this step still lacks, if that share
        has signal."""
        missing = self.policy.batch_size - sum(group.chance for group in self.groups.values())
        if self._round_is_open or missing <= 0:
            return 0
        # A few more than expected cost less than another round.
        return round((missing + (1 - signal_share) * math.sqrt(missing) / 2) / signal_share)

    def grow(self, group: Group, size: int, chance: float) -> None:
        """Let a finished group have further responses."""
        group.scored_before = group.scored
        group.size, group.chance, group.scored = size, chance, None
        self._finished -= 1

    def add(self, group: Group) -> None:
        self.groups[group.id] = group
        self._round_is_open |= group.started == self.step

    def remove(self, group_ids: Iterable[int]) -> list[Group]:
        groups = [self.groups.pop(group_id) for group_id in list(group_ids)]
        self._finished -= sum(group.is_finished for group in groups)
        return groups

    def receive(self, episode_id: int, row: Batch, call: Future[Result] | None) -> Group:
        """Keep an episode that has ended, with its reward call if one has begun, and return its
        group."""
        group = self.groups[episode_id >> SAMPLE_BITS]
        group.ended[episode_id] = row
        self._finished += group.is_finished
        if call:
            group.calls[episode_id] = call
            group.open_calls.append(call)
        return group

    def end_round(self) -> None:
        self._round_is_open = False

    def finished(self) -> list[Group]:
        return [group for group in self.groups.values() if group.is_finished]

    def awaited(self) -> int:
        """Return how many more groups must finish, at least, before the step's batch can be
        formed."""
        size, running = self.policy.batch_size, len(self.groups) - self._finished
        if self.policy.round_size or not running:
            return running
        if self._finished < size:
            return min(running, size - self._finished)
        return int(not self._leaves_time_for_the_rest(self.finished()[:size]))

    def take(self) -> tuple[list[Group], list[Group]]:
        """Remove the step's batch, and any surplus of its last round, and return the two."""
        # A surplus group may have stayed small.
        finished = sorted(self.finished(), key=lambda group: -group.size)
        batch = self.remove(group.id for group in finished[: self.policy.batch_size])
        self._in_training = self.policy.batch_size
        has_rounds = bool(self.policy.round_size)
        return batch, self.remove(
            group.id for group in self.groups.values() if has_rounds and group.started == self.step
        )

    def _steps_left(self, group: Group) -> float:
        """Return how many steps after this one may still train the group."""
        return group.started + self.policy.max_staleness - self.step

    def _leaves_time_for_the_rest(self, batch: list[Group]) -> bool:
        size, chosen = self.policy.batch_size, set(batch)
        rest = [group for group in self.groups.values() if group not in chosen]
        # After a resume with a lower bound, it may be too late in any case. Then the oldest go
        # first.
        if self.policy.drops_stale or rest[0].id > batch[-1].id:
            return True
        return all(self._steps_left(group) > place // size for place, group in enumerate(rest))
