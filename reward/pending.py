"""The rewards that are under way for an episode."""

from concurrent.futures import Future
from typing import NamedTuple, Protocol

from reward.function import Result


class Verdict(NamedTuple):
    """A judge's result for one episode, with the counts of what it has taken."""

    result: Result
    cost: dict[str, int]


class JudgeCall(Protocol):
    """A judge's work on one or more episodes."""

    def done(self) -> bool: ...

    def verdict(self, episode_id: int) -> Verdict:
        """Wait for the verdict on one of them."""


class PendingRewards(NamedTuple):
    """The calls that began when an episode ended. One that does not apply to it is None."""

    function: Future[Result] | None = None
    model: Future[float] | None = None
    judge: JudgeCall | None = None

    def done(self) -> bool:
        return all(call.done() for call in self if call)


Pending = dict[int, PendingRewards]
"""The calls of some episodes, by their ids."""
