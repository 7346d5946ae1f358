"""Drive an engine: which groups a replica starts, and when it stops."""

import itertools
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollout.batch import Batch
from rollout.engine import Engine, Request, require_weights
from rollout.episodes import Episode, Feed

Orders = list[Request] | None
"""What a replica's ranks add before their next step. None ends the rollout."""
Tally = Callable[[str, int], int]
"""Adds to a named count that all replicas of a rollout share, and returns the sum."""


@dataclass(frozen=True)
class Terms:
    """How the replicas share a rollout. By default each runs all of its own episodes."""

    room: int | None = None
    """If set, all replicas have the same episodes, and each takes further groups while it has fewer than this."""
    enough: int | None = None
    """If set, all stop once this many groups are complete, with all that are `due`."""
    due: frozenset[int] = frozenset()
    """By draw."""


class Dealer:
    def __init__(self, feed: Feed, episodes: Sequence[Episode], terms: Terms, tally: Tally) -> None:
        self.feed = feed
        self.ended = 0
        """Episodes."""
        self._terms, self._tally = terms, tally
        self._groups = [list(group) for _, group in itertools.groupby(episodes, lambda one: one.prompt.draw)]
        self._open: Counter[int] = Counter()
        """Episodes by draw."""
        self._has_all = terms.room is None
        for group in self._groups if self._has_all else ():
            self._start(group)

    def orders(self, engine_is_idle: bool) -> Orders:
        self._count_ended()
        terms = self._terms
        if self._has_room():
            while self._has_room():
                number = self._tally("dealt", 1) - 1
                self._has_all = number >= len(self._groups)
                if not self._has_all:
                    self._start(self._groups[number])
            return self.feed.requests(may_wait=False)
        if terms.enough and self._tally("complete", 0) >= terms.enough and self._tally("due", 0) >= len(terms.due):
            return None
        return self.feed.requests(engine_is_idle) if self._open else None

    def _has_room(self) -> bool:
        return not self._has_all and self._open.total() < (self._terms.room or 0)

    def _start(self, group: list[Episode]) -> None:
        self._open[group[0].prompt.draw] = len(group)
        self.feed.start(group)

    def _count_ended(self) -> None:
        for draw in (episode.prompt.draw for episode in self.feed.take_ended()):
            self.ended += 1
            self._open[draw] -= 1
            if not self._open[draw]:
                del self._open[draw]
                if self._terms.enough:
                    self._tally("due", draw in self._terms.due)
                    self._tally("complete", 1)


@dataclass(frozen=True)
class Replica:
    """How a rank takes part in a rollout."""

    share: Callable[[Orders], Orders] = lambda orders: orders
    """Gives every rank the first one's orders: a replica stays in step only if its ranks make the same calls."""
    should_break_off: Callable[[], bool] = bool
    note_progress: Callable[[int], Any] = bool
    """Called for each step of the engine, with the episodes that have ended since."""


def run_episodes(engine: Engine, dealer: Dealer | None, replica: Replica) -> Batch | None:
    """Only a replica's first rank has a dealer, and a result unless it broke off."""
    version = require_weights(engine)
    running: set[int] = set()
    noted = 0
    while True:
        dealer = None if replica.should_break_off() else dealer
        if (orders := replica.share(dealer.orders(not running) if dealer else None)) is None:
            paused = engine.abort(sorted(running))
            break
        for request in orders:
            engine.add(request)
            running.add(request.id)
        if running:
            ended = dealer.ended if dealer else noted
            replica.note_progress(ended - noted)
            noted = ended
            for completion in engine.step():
                running.remove(completion.id)
                if dealer:
                    dealer.feed.deliver(completion)
    if not dealer:
        return None
    for completion in paused:
        dealer.feed.deliver(completion)
    return dealer.feed.batch(version)
