"""What a source of batches asks of whatever chooses its prompts.

- A group's id counts its environment's prompts from that one's first id. Seeds derive from it.
- A group is judged each time that all its episodes have scores. It is released when it leaves the
  buffer, unless it became too old before it was scored.
- A curriculum only decides. It starts nothing, and changes no group once it has handed it out.
"""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np

from reward.pending import PendingRewards
from rollout.batch import Array, Batch, Prompt
from rollout.episodes import Episode, completions_of
from trainer.monitoring.metrics import Metrics

NO_EPISODES = Batch.of_rows([])


class State(Enum):
    """How far a group has come. It passes these in order, and starts over if it grows."""

    RUNNING = auto()
    ENDED = auto()
    """All its episodes have ended. Their first reward calls may still be under way."""
    SCORING = auto()
    """It is scored when a step waits for it: that may take retries, or the trainer's devices."""
    SCORED = auto()


@dataclass(eq=False)
class Group:
    """A prompt that has been drawn, with what its episodes have come to so far."""

    id: int
    row: int
    size: int
    started: int
    """The step in which it was drawn."""
    note: Any = None
    """What the curriculum wants to find here later. A checkpoint does not keep it."""
    prompt: Prompt = field(init=False)
    """The row's tokens, which it gets as it enters the buffer."""
    state: State = State.RUNNING
    paused: dict[int, Batch] = field(default_factory=dict)
    """The row of each unfinished episode as of its last pause, by its id."""
    ended: dict[int, Batch] = field(default_factory=dict)
    """The row of each episode that has ended, by its id."""
    calls: dict[int, PendingRewards] = field(default_factory=dict)
    """The reward calls that have begun, by the episode's id."""
    scored: Batch = field(default_factory=lambda: NO_EPISODES)
    """The episodes that have scores. While a group grows, these are its first ones."""

    def unfinished(self, episodes: list[Episode]) -> list[Episode]:
        """Return those of its episodes that have not ended, each with its tokens so far."""
        lacking = [one for one in episodes if one.id not in self.ended]
        if not self.paused:
            return lacking
        earlier = completions_of(Batch.concat(self.paused.values()))
        return [replace(one, earlier=earlier.get(one.id)) for one in lacking]

    def awaits_rewards(self) -> bool:
        """Return whether any of its reward calls is under way."""
        # The latest call is the likeliest to be open.
        return not all(call.done() for call in reversed(self.calls.values()))

    def unscored(self) -> list[Batch]:
        """Return the rows that have ended and have no score, in the order of their ids."""
        return [self.ended[key] for key in sorted(self.ended)[len(self.scored) :]]


class Demand(NamedTuple):
    """What the buffer holds, and what it could take."""

    held: Collection[Group]
    room: int
    """How many more groups could still be trained in time."""
    lacking: int
    """How many more groups the current step needs."""
    step: int


class Verdict(NamedTuple):
    """What becomes of scored groups. One that is not named here is kept."""

    dropped: list[Group]
    grown: dict[Group, int]
    """The new size of each group that gets further responses."""


class Curriculum:
    """A policy that draws prompts, and keeps, drops or grows their groups.

    It leaves to an `inner` one whatever it does not decide itself. The innermost is an `Order`.
    """

    inner: "Curriculum"

    def wanted(self, demand: Demand) -> int:
        """Return how many prompts to draw now."""
        return self.inner.wanted(demand)

    def draw(self, count: int, step: int) -> list[Group]:
        """Return a new group for each of the next `count` prompts."""
        return self.inner.draw(count, step)

    def judge(self, groups: list[Group], held: Collection[Group], step: int) -> Verdict:
        """Decide on groups that have just been scored. `held` are all groups in the buffer."""
        return self.inner.judge(groups, held, step)

    def release(self, group: Group, step: int) -> None:
        """Learn from a scored group that has left the buffer, whether or not it is trained on."""
        self.inner.release(group, step)

    def end_step(self, batch: Batch, surplus: int, step: int) -> Metrics:
        """Return the step's metrics. `surplus` groups were kept, and did not fit its batch."""
        return self.inner.end_step(batch, surplus, step)

    def state_dict(self) -> dict[str, Any]:
        """Return what a resumed run needs, as arguments of `Snapshot.of`."""
        return self.inner.state_dict()


Curricula = Mapping[str, Curriculum]
"""The curriculum of each environment that trains, by its name."""


def known(scores: Array) -> Array:
    """Leave out the responses whose reward has failed."""
    return scores[~np.isnan(scores)]
