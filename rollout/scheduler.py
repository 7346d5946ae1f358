"""Drive an engine: which groups a replica starts, and when it stops."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.batch import Batch
from rollout.engines.base import Engine, Request, require_weights
from rollout.episodes import Episode, RequestSource

NewRequests = list[Request] | None
"""What a replica's ranks add before their next step. None ends the rollout."""
SharedCounter = Callable[[str, int], int]
"""Adds to a named count that all replicas of a rollout share, and returns the sum."""


@dataclass(frozen=True)
class StopPolicy:
    """How the replicas share a rollout. By default each runs all of its own episodes."""

    room: int | None = None
    """If set, all replicas have the same episodes, and each takes further groups while it has fewer than this."""
    enough: int | None = None
    """If set, all stop once this many groups are complete, with all that are `due`."""
    due: frozenset[int] = frozenset()
    """By draw."""


class Scheduler:
    def __init__(
        self, request_source: RequestSource, episodes: Sequence[Episode], terms: StopPolicy, counter: SharedCounter
    ) -> None:
        self.request_source = request_source
        self.ended = 0
        """Episodes."""
        self._terms, self._counter = terms, counter
        self._groups = [list(group) for _, group in itertools.groupby(episodes, lambda one: one.prompt.group_id)]
        self._open: Counter[int] = Counter()
        """Episodes by draw."""
        self._has_all = terms.room is None
        for group in self._groups if self._has_all else ():
            self._start(group)

    def orders(self, engine_is_idle: bool) -> NewRequests:
        self._count_ended()
        terms = self._terms
        if self._has_room():
            while self._has_room():
                number = self._counter("dealt", 1) - 1
                self._has_all = number >= len(self._groups)
                if not self._has_all:
                    self._start(self._groups[number])
            return self.request_source.requests(may_wait=False)
        if terms.enough and self._counter("complete", 0) >= terms.enough and self._counter("due", 0) >= len(terms.due):
            return None
        return self.request_source.requests(engine_is_idle) if self._open else None

    def _has_room(self) -> bool:
        return not self._has_all and self._open.total() < (self._terms.room or 0)

    def _start(self, group: list[Episode]) -> None:
        self._open[group[0].prompt.group_id] = len(group)
        self.request_source.start(group)

    def _count_ended(self) -> None:
        for group_id in (episode.prompt.group_id for episode in self.request_source.take_ended()):
            self.ended += 1
            self._open[group_id] -= 1
            if not self._open[group_id]:
                del self._open[group_id]
                if self._terms.enough:
                    self._counter("due", group_id in self._terms.due)
                    self._counter("complete", 1)


@dataclass(frozen=True)
class Replica:
    """How a rank takes part in a rollout."""

    share: Callable[[NewRequests], NewRequests] = lambda orders: orders
    """Gives every rank the first one's orders: a replica stays in step only if its ranks make the same calls."""
    should_break_off: Callable[[], bool] = bool
    note_progress: Callable[[int], Any] = bool
    """Called for each step of the engine, with the episodes that have ended since."""


def run_episodes(engine: Engine, scheduler: Scheduler | None, replica: Replica) -> Batch | None:
    """Only a replica's first rank has a dealer, and a result unless it broke off."""
    version = require_weights(engine)
    running: set[int] = set()
    noted = 0
    while True:
        scheduler = None if replica.should_break_off() else scheduler
        if (orders := replica.share(scheduler.orders(not running) if scheduler else None)) is None:
            paused = engine.abort(sorted(running))
            break
        for request in orders:
            engine.add(request)
            running.add(request.id)
        if running:
            ended = scheduler.ended if scheduler else noted
            replica.note_progress(ended - noted)
            noted = ended
            for completion in engine.step():
                running.remove(completion.id)
                if scheduler:
                    scheduler.request_source.deliver(completion)
    if not scheduler:
        return None
    for completion in paused:
        scheduler.request_source.deliver(completion)
    return scheduler.request_source.batch(version)
