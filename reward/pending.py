"""The rewards that are under way for an episode."""

from concurrent.futures import Future
from typing import NamedTuple

from reward.function import Result


class PendingRewards(NamedTuple):
    """The calls that began when an episode ended. One that does not apply to it is None."""

    function: Future[Result] | None = None
    model: Future[float] | None = None

    def done(self) -> bool:
        return all(call.done() for call in self if call)


Pending = dict[int, PendingRewards]
"""The calls of some episodes, by their ids."""
