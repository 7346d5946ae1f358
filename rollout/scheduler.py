"""Drive an engine through a rollout: which groups a replica starts, and when it stops.

A replica is one copy of the engine, on as many ranks as tensor parallelism spans.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

from rollout.batch import Batch
from rollout.engines.base import Engine, Request, require_weights
from rollout.episodes import Episode, RequestSource

NewRequests = list[Request] | None
"""The requests that a replica's ranks add before their next step. None ends the rollout."""
SharedCounter = Callable[[str, int], int]
"""A function that adds to a named count, which all replicas of a rollout share, and returns the new total."""


@dataclass(frozen=True)
class StopPolicy:
    """How the replicas divide a rollout and when they stop. By default, each runs all of its own episodes."""

    max_in_flight: int | None = None
    """If set, all replicas get the same episodes, and each claims groups while it has fewer episodes in flight."""
    min_complete_groups: int | None = None
    """If set, all replicas stop once this many groups are complete, including all that are `required_groups`."""
    required_groups: frozenset[int] = frozenset()
    """The ids of the groups that must be completed in this rollout."""


class Scheduler:
    """A scheduler that decides which groups one replica starts and when it stops. Only the first rank has one."""

    def __init__(
        self, request_source: RequestSource, episodes: Sequence[Episode], policy: StopPolicy, counter: SharedCounter
    ) -> None:
        self.request_source = request_source
        self.ended_episodes = 0
        self._policy, self._counter = policy, counter
        self._groups = [list(group) for _, group in groupby(episodes, lambda episode: episode.prompt.group_id)]
        self._in_flight: Counter[int] = Counter()
        """The number of unfinished episodes, by group id."""
        self._all_claimed = policy.max_in_flight is None
        if self._all_claimed:
            for group in self._groups:
                self._start(group)

    def next_requests(self, engine_is_idle: bool) -> NewRequests:
        """Return the requests to add before the engine's next step, or None once the rollout is over."""
        self._count_ended()
        if self._can_claim_group():
            while self._can_claim_group():
                self._claim_group()
            return self.request_source.requests(may_wait=False)
        if self._enough_groups_are_complete() or not self._in_flight:
            return None
        return self.request_source.requests(may_wait=engine_is_idle)

    def _can_claim_group(self) -> bool:
        return not self._all_claimed and self._in_flight.total() < (self._policy.max_in_flight or 0)

    def _claim_group(self) -> None:
        """Start the next group that no replica has claimed, if there is one."""
        index = self._counter("claimed", 1) - 1
        self._all_claimed = index >= len(self._groups)
        if not self._all_claimed:
            self._start(self._groups[index])

    def _enough_groups_are_complete(self) -> bool:
        if not self._policy.min_complete_groups:
            return False
        if self._counter("complete", 0) < self._policy.min_complete_groups:
            return False
        return self._counter("required", 0) >= len(self._policy.required_groups)

    def _start(self, group: list[Episode]) -> None:
        self._in_flight[group[0].prompt.group_id] = len(group)
        self.request_source.start(group)

    def _count_ended(self) -> None:
        for episode in self.request_source.take_ended():
            group_id = episode.prompt.group_id
            self.ended_episodes += 1
            self._in_flight[group_id] -= 1
            if not self._in_flight[group_id]:
                del self._in_flight[group_id]
                if self._policy.min_complete_groups:
                    self._counter("required", int(group_id in self._policy.required_groups))
                    self._counter("complete", 1)


@dataclass(frozen=True)
class Replica:
    """The callbacks through which a rank takes part in a rollout. The defaults suit a replica of one rank."""

    broadcast: Callable[[NewRequests], NewRequests] = lambda requests: requests
    """It gives every rank the first rank's requests: ranks stay in step only if they make the same calls."""
    is_interrupted: Callable[[], bool] = lambda: False
    """It tells whether the driver wants the rollout to be abandoned."""
    note_progress: Callable[[int], Any] = lambda episodes: None
    """It is called for each step of the engine, with the number of episodes that have ended since the last call."""


def run_episodes(engine: Engine, scheduler: Scheduler | None, replica: Replica) -> Batch | None:
    """Step the engine until the scheduler ends the rollout, and return the episodes as a batch.

    Only a replica's first rank has a scheduler. The other ranks return None, and so does an interrupted first rank.
    """
    version = require_weights(engine)
    running: set[int] = set()
    reported = 0
    while True:
        if replica.is_interrupted():
            scheduler = None
        requests = replica.broadcast(scheduler.next_requests(engine_is_idle=not running) if scheduler else None)
        if requests is None:
            break
        for request in requests:
            engine.add(request)
            running.add(request.id)
        if running:
            ended = scheduler.ended_episodes if scheduler else reported
            replica.note_progress(ended - reported)
            reported = ended
            for completion in engine.step():
                running.remove(completion.id)
                if scheduler:
                    scheduler.request_source.deliver(completion)
    paused = engine.abort(sorted(running))
    if not scheduler:
        return None
    for completion in paused:
        scheduler.request_source.deliver(completion)
    return scheduler.request_source.batch(version)
