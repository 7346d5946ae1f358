"""Let the episodes of several environments share an engine's batches."""

import itertools
import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from multiprocessing.connection import wait
from typing import Any

from rollout.batch import Batch, Finish
from rollout.chat.trace import with_texts
from rollout.engines.base import Completion, Sampling
from rollout.engines.resumable import RequestChanges
from rollout.environments.service.client import AgentService
from rollout.episodes import Episode, RequestSource, SingleTurnRequests, batch_of
from rollout.tokenizer import Tokenizer

# A single request has its episode's id. Each agent service counts in a range above all of those.
FIRST_AGENT_REQUEST, REQUESTS_PER_SERVICE = 2**62, 2**48


@dataclass(eq=False)
class _Queue:
    """One environment's source, and the episodes that wait for their turn in it."""

    source: RequestSource
    most_at_once: float
    waiting: deque[Episode] = field(default_factory=deque)
    running: set[int] = field(default_factory=set)

    def refill(self) -> None:
        count = int(min(len(self.waiting), self.most_at_once - len(self.running)))
        episodes = [self.waiting.popleft() for _ in range(count)]
        self.running.update(episode.id for episode in episodes)
        self.source.start(episodes)


class EnvironmentRequests:
    """A `RequestSource` that hands each episode to its environment's, within that one's bound."""

    def __init__(
        self,
        services: Mapping[str, AgentService],
        sampling: Sampling,
        stream: str,
        tokenizer: Tokenizer,
    ) -> None:
        self._services = services
        self._sampling = sampling
        self._stream = stream
        self._tokenizer = tokenizer
        self._queues: dict[tuple[str, Sampling | None], _Queue] = {}
        self._of_episode: dict[int, _Queue] = {}
        self._of_request: dict[int, _Queue] = {}
        self._ended: list[int] = []

    def start(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            queue = self._of_episode[episode.id] = self._queue_for(episode)
            queue.waiting.append(episode)
        self._collect_ended()

    def cancel(self, episode_ids: Collection[int]) -> None:
        if not (cancelled := set(episode_ids)):
            return
        for queue in self._queues.values():
            queue.waiting = deque(one for one in queue.waiting if one.id not in cancelled)
            queue.source.cancel(queue.running & cancelled)
            queue.running -= cancelled
            queue.refill()
        for episode_id in cancelled:
            del self._of_episode[episode_id]

    def take_changes(self, wait_s: float) -> RequestChanges:
        changes = RequestChanges([], [])
        for queue in self._queues.values():
            own = queue.source.take_changes(0)
            changes.added.extend(own.added)
            changes.cancelled.extend(own.cancelled)
            self._of_request |= {request.id: queue for request, _ in own.added}
        for request_id in changes.cancelled:
            self._of_request.pop(request_id, None)
        self._collect_ended()
        if wait_s and not (changes or self._ended):
            # Only this rollout's services are read above, so only they may end the wait.
            names = {name for name, _ in self._queues} & self._services.keys()
            services: list[Any] = [self._services[name] for name in names]
            wait(services, wait_s)
        return changes

    def deliver(self, completions: Sequence[Completion]) -> None:
        for queue in self._queues.values():
            if own := [one for one in completions if self._of_request.get(one.id) is queue]:
                queue.source.deliver(own)
        for completion in completions:
            if completion.finish != Finish.PAUSED:  # Otherwise it is a part of a stream.
                self._of_request.pop(completion.id, None)

    def take_ended(self) -> list[int]:
        self._collect_ended()
        ended, self._ended = self._ended, []
        return ended

    def take_rows(self, episode_ids: Sequence[int]) -> Batch:
        """Return the rows with their texts. An agent service has decoded its own."""
        parts = [
            queue.source.take_rows(list(own))
            for queue, own in itertools.groupby(episode_ids, self._of_episode.pop)
        ]
        return Batch.concat(
            with_texts(rows, self._tokenizer) if rows.texts is None else rows
            for rows in (batch_of({}), *parts)
        )

    def paused_rows(self, so_far: Mapping[int, Completion]) -> Batch:
        parts = [
            queue.source.paused_rows({key: so_far[key] for key in so_far if key in queue.running})
            for queue in self._queues.values()
        ]
        return Batch.concat([batch_of({}), *parts])

    def _collect_ended(self) -> None:
        for queue in self._queues.values():
            ended = queue.source.take_ended()
            self._ended += ended
            queue.running.difference_update(ended)
            if queue.waiting:
                queue.refill()

    def _queue_for(self, episode: Episode) -> _Queue:
        name, sampling = episode.prompt.environment, episode.sampling or self._sampling
        service = self._services.get(name)
        # Single turns carry their own sampling, so one queue serves any number of them.
        key = name, sampling if service else None
        if key not in self._queues:
            source: RequestSource = SingleTurnRequests(self._sampling, self._stream)
            if service:
                first_id = FIRST_AGENT_REQUEST + REQUESTS_PER_SERVICE * len(self._queues)
                source = service.open(sampling, self._stream, first_id)
            self._queues[key] = _Queue(source, episode.most_at_once or math.inf)
        return self._queues[key]
