"""The groups that are started and not yet trained on, and which of them form a step's batch.

- A group leaves the buffer exactly once: trained, dropped by the curriculum, as a round's surplus,
  or as stale.
- There is room for no more groups than the bound on staleness, and the end of the run, leave time
  to train.
- A batch holds the oldest finished groups. It waits for a running one only if that could not be
  trained in time later.

Synchronous training is the mode with room for one batch and a staleness of 0.
"""

from collections.abc import Callable

import numpy as np

from config.schema import Mode
from reward.pending import Pending
from rollout.batch import SAMPLE_BITS, Batch, Finish
from trainer.curriculum.base import Demand, Group, State
from trainer.storage.checkpoint import Progress


class Buffer:
    """The groups of a run, the oldest first. Its caller generates and scores."""

    def __init__(self, mode: Mode, total_steps: int, start: Progress) -> None:
        self.mode = mode
        self.step = start.step
        self.groups: dict[int, Group] = {}
        self.versions = list(start.backlog.versions)
        """The version of the weights in each of the last steps, up to this one."""
        self._total_steps = total_steps
        self._in_training = 0

    @property
    def size(self) -> int:
        """The groups that this step trains on."""
        return self.mode.size_of(self.step)

    def begin_step(self, weight_version: int) -> list[Group]:
        """Go on to the next step. Remove and return the groups that are dropped as too old."""
        self.versions = [*self.versions_in_use(), weight_version]
        self.step += 1
        self._in_training = 0
        late = [group for group in self.groups.values() if self._steps_left(group) < 0]
        return self.remove(late) if self.mode.drops_stale else []

    def versions_in_use(self) -> list[int]:
        """Return the version of the weights in each step since the oldest group was started."""
        oldest = min((group.started for group in self.groups.values()), default=self.step)
        steps = self.step - oldest + 1
        return self.versions[-steps:]

    def demand(self) -> Demand:
        held = len(self.groups) + self._in_training
        still_to_train = self.mode.trained_in(self.step, self._total_steps)
        capacity = min(self.mode.capacity(self.step), still_to_train)
        room = min(max(0, capacity - held), self.mode.most_drawn_at_once)
        return Demand(self.groups.values(), room, max(0, self.size - held), self.step)

    def remove(self, groups: list[Group]) -> list[Group]:
        for group in groups:
            del self.groups[group.id]
            group.ended.clear()  # Its scored episodes are a copy of these.
        return groups

    def keep(self, episodes: Batch, calls: Pending) -> None:
        """Keep episodes that have ended or are paused, with the reward calls that have begun."""
        rows = episodes.cut(range(len(episodes) + 1))
        for key, row in zip(episodes.ids.tolist(), rows, strict=True):
            group = self.groups[key >> SAMPLE_BITS]
            if row.finish[0] == Finish.PAUSED:
                group.paused[key] = row
                continue
            group.paused.pop(key, None)
            group.ended[key] = row
            if key in calls:
                group.calls[key] = calls[key]
            if len(group.ended) == group.size:
                group.state = State.ENDED

    def keep_scored(
        self, groups: list[Group], episodes: Batch, reconcile: Callable[[Batch], Batch]
    ) -> None:
        """Give groups their new scores. `reconcile` fits together those that were made apart."""
        bounds = np.cumsum([0, *(group.size - len(group.scored) for group in groups)])
        for group, new in zip(groups, episodes.cut(bounds), strict=True):
            group.scored = reconcile(Batch.concat([group.scored, new])) if group.scored else new
            group.state = State.SCORED

    def awaited(self) -> int:
        """Return how many more groups must finish, at least, before a batch can be formed."""
        if not (size := self.size):
            return 0
        finished = self._finished()
        running = len(self.groups) - len(finished)
        if self.mode.in_rounds or not running:
            return running
        if len(finished) < size:
            return min(running, size - len(finished))
        return 0 if self._leaves_time_for_the_rest(finished[:size]) else 1

    def unscored(self, beyond_batch: bool) -> list[Group]:
        """Return the groups that must be scored before a batch can be formed.

        If there are any, `beyond_batch` adds those that later steps will need.
        """
        finished = self._finished()
        needed = finished if self.mode.in_rounds else finished[: self.size]
        if all(group.state is State.SCORED for group in needed):
            return []
        chosen = finished if beyond_batch else needed
        return [group for group in chosen if group.state is not State.SCORED]

    def take(self) -> tuple[list[Group], list[Group]]:
        """Remove the step's batch, and any surplus of its last round, and return the two."""
        # A surplus group may have stayed small.
        largest_first = sorted(self._finished(), key=lambda group: -group.size)
        batch = self.remove(largest_first[: self.size])
        self._in_training = self.size
        of_this_step = [group for group in self.groups.values() if group.started == self.step]
        return batch, self.remove(of_this_step if self.mode.in_rounds else [])

    def _finished(self) -> list[Group]:
        return [group for group in self.groups.values() if group.state is not State.RUNNING]

    def _steps_left(self, group: Group) -> float:
        """Return how many steps after this one may still train the group."""
        return group.started + self.mode.max_staleness - self.step

    def _leaves_time_for_the_rest(self, batch: list[Group]) -> bool:
        chosen = set(batch)
        rest = [group for group in self.groups.values() if group not in chosen]
        # After a resume with a lower bound, it may be too late in any case. The oldest go first.
        if self.mode.drops_stale or rest[0].id > batch[-1].id:
            return True
        room = (self.mode.room_in_time(group.started, self.step) for group in rest)
        return all(groups > ahead for ahead, groups in enumerate(room))
