"""Drive an engine through the episodes of a rollout, one time slice at a time.

A replica is one copy of the engine, on as many ranks as tensor parallelism spans. Its first rank
holds the episodes. The end of a slice changes nothing in the engine, so the samples do not depend
on where the slices end.
"""

import math
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field

from rollout.batch import SAMPLE_BITS, Batch
from rollout.engines.base import Engine, Sampling
from rollout.engines.resumable import RequestChanges, ResumableRequests
from rollout.engines.stop_texts import Decode
from rollout.episodes import Episode, RequestSource

Broadcast = Callable[[RequestChanges | None], RequestChanges | None]
"""It gives every rank of a replica the first rank's changes to the requests for the next step. None
ends the slice."""
# The first steps after a pause are prefill, and say nothing about the time of decoding.
FEWEST_TIMED_STEPS = 5


@dataclass(frozen=True)
class Slice:
    """The driver's request that a replica generates for a while.

    `sampling` and `stream` name the rollout.
    """

    sampling: Sampling
    stream: str
    started: list[Episode] = field(default_factory=list)
    cancelled: list[int] = field(default_factory=list)
    """The ids of episodes to abandon."""
    seconds: float = math.inf
    groups: float = math.inf
    """The slice ends early once the replica's episodes of this many groups have ended."""
    pauses: bool = False
    """Whether to pause the requests at the end, and report their tokens so far."""


@dataclass
class EngineWork:
    """What engines have done in some period. `+` adds that of another engine or period."""

    seconds: float = 0
    steps: int = 0
    tokens: int = 0
    quickest_step_s: float = math.inf
    """The lowest of the slices' median times for a step, which is about the latency of one
    token."""

    def __add__(self, other: "EngineWork") -> "EngineWork":
        return EngineWork(
            self.seconds + other.seconds,
            self.steps + other.steps,
            self.tokens + other.tokens,
            min(self.quickest_step_s, other.quickest_step_s),
        )


@dataclass(frozen=True)
class SliceResult:
    """The episodes that have ended in a slice, without their prompts."""

    ended: Batch
    work: EngineWork
    paused: Batch | None = None


class ReplicaRollout:
    """One rank's part of one rollout. Only the first rank of a replica has a `source`."""

    def __init__(
        self,
        engine: Engine,
        source: RequestSource | None,
        broadcast: Broadcast = lambda changes: changes,
        decode: Decode | None = None,
        keeps_kv_cache: bool = False,
    ) -> None:
        self.requests = ResumableRequests(engine, decode, keeps_kv_cache)
        self._source = source
        self._broadcast = broadcast
        self._running: set[int] = set()
        self._running_by_group: Counter[int] = Counter()
        self._ended: list[int] = []
        self._ended_groups = 0

    def run(
        self, order: Slice, note_progress: Callable[[], None] = lambda: None
    ) -> SliceResult | None:
        """Step the engine until the slice ends. The other ranks of a replica return None."""
        source, deadline, step_times = self._source, time.monotonic() + order.seconds, []
        if source:
            self._begin(source, order)
        while True:
            own_changes = self._next_changes(source, order, deadline) if source else None
            if (changes := self._broadcast(own_changes)) is None:
                break
            self.requests.apply(changes)
            if len(self.requests):
                start, completions = time.monotonic(), self.requests.step()
                step_times.append(time.monotonic() - start)
                note_progress()
                if source and (completions := self.requests.take_streamed() + completions):
                    source.deliver(completions)
        if order.pauses:
            self.requests.hold()
        return self._result(source, order, step_times) if source else None

    def _begin(self, source: RequestSource, order: Slice) -> None:
        self._ended_groups = 0
        self._running.update(episode.id for episode in order.started)
        self._running_by_group.update(episode.prompt.group_id for episode in order.started)
        source.start(order.started)
        self._count_ended(source)
        cancelled = self._running.intersection(order.cancelled)
        source.cancel(cancelled)
        self._running -= cancelled
        # The subtraction also forgets the groups whose count has fallen to 0.
        self._running_by_group -= Counter(episode_id >> SAMPLE_BITS for episode_id in cancelled)

    def _next_changes(
        self, source: RequestSource, order: Slice, deadline: float
    ) -> RequestChanges | None:
        self._count_ended(source)
        remaining_s = deadline - time.monotonic()
        has_work = self._running or len(self.requests)
        if remaining_s <= 0 or self._ended_groups >= order.groups or not has_work:
            return None
        return source.take_changes(wait_s=0 if len(self.requests) else min(remaining_s, 1))

    def _count_ended(self, source: RequestSource) -> None:
        for episode_id in source.take_ended():
            self._ended.append(episode_id)
            self._running.remove(episode_id)
            self._running_by_group[episode_id >> SAMPLE_BITS] -= 1
            if not self._running_by_group[episode_id >> SAMPLE_BITS]:
                self._ended_groups += 1

    def _result(self, source: RequestSource, order: Slice, step_times: list[float]) -> SliceResult:
        ended, self._ended = source.take_rows(self._ended), []
        tokens, self.requests.sampled_tokens = self.requests.sampled_tokens, 0
        is_timed = len(step_times) >= FEWEST_TIMED_STEPS
        typical_s = statistics.median(step_times) if is_timed else math.inf
        work = EngineWork(sum(step_times), len(step_times), tokens, typical_s)
        if not order.pauses:
            return SliceResult(ended, work)
        so_far = {key: one for key, one in self.requests.so_far.items() if key in self._running}
        return SliceResult(ended, work, source.paused_rows(so_far))
