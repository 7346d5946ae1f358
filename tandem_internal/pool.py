"""Hand out, replace and close the children that do one kind of work.

A retired member is never handed out again, and is closed only once its calls have ended. A pool has
no lock, so one thread uses it.
"""

from collections.abc import Callable, Sized
from typing import Generic, Protocol, TypeVar


class Member(Protocol):
    """The handle on one process of a pool."""

    @property
    def calls(self) -> Sized:
        """The calls that are in flight there."""

    @property
    def is_retired(self) -> bool:
        """Whether it has ended, or is unfit for another call."""

    def close(self) -> object:
        """Kill the process with all that it has started, unless that has been done."""


M = TypeVar("M", bound=Member)


class Pool(Generic[M]):
    """At least `size` members in service, from the first time that any is asked for."""

    def __init__(self, start: Callable[[], M], size: int = 0) -> None:
        self._start = start
        self._size = size
        self.members: list[M] = []

    def in_service(self) -> list[M]:
        """Replace the retired members, and return the others, the newest last."""
        self.close_retired()
        serving = [member for member in self.members if not member.is_retired]
        return serving + [self._add() for _ in range(self._size - len(serving))]

    def least_busy(self) -> M:
        return min(self.in_service(), key=lambda member: len(member.calls))

    def idle(self) -> M:
        """Return a member without calls, which is a new one if all have some."""
        idle = (member for member in self.in_service() if not member.calls)
        return next(idle, None) or self._add()

    def close_retired(self) -> None:
        for member in [one for one in self.members if one.is_retired and not one.calls]:
            self.members.remove(member)
            member.close()

    def close(self) -> None:
        """Close all members. Using the pool again starts new ones."""
        while self.members:
            self.members.pop().close()

    def _add(self) -> M:
        self.members.append(self._start())
        return self.members[-1]
