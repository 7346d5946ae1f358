"""Drive an engine until every episode has ended."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rollout.batch import Batch, Finish, Prompt, row_id
from rollout.engine import Completion, Engine, Request, Sampling, require_weights

Orders = list[Request] | None
"""What a replica's ranks add before their next step. None ends the rollout."""


@dataclass(frozen=True)
class Episode:
    """One response to be sampled."""

    prompt: Prompt
    sample: int
    row: dict[str, Any] | None = None
    """What an agent loop is told of it."""

    @property
    def id(self) -> int:
        return row_id(self.prompt.draw, self.sample)


@dataclass
class Transcript:
    """All that follows an episode's prompt, with one value per token."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish: Finish = Finish.STOP

    def add_given(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self.mask += [False] * len(token_ids)
        self.log_probs += [0.0] * len(token_ids)

    def add_sampled(self, completion: Completion) -> None:
        self.token_ids += completion.token_ids
        self.mask += [True] * len(completion.token_ids)
        self.log_probs += completion.log_probs
        self.finish = completion.finish


class Feed(Protocol):
    """The episodes of a rollout, as the engine meets them."""

    def orders(self, engine_is_idle: bool) -> Orders:
        """It may wait a moment if the engine is idle."""

    def deliver(self, completion: Completion) -> None: ...

    def batch(self, version: int) -> Batch:
        """One row per episode, in order."""


@dataclass(frozen=True)
class Replica:
    """How a rank takes part in a rollout."""

    share: Callable[[Orders], Orders] = lambda orders: orders
    """Gives every rank the first one's orders: a replica stays in step only if its ranks make the same calls."""
    should_break_off: Callable[[], bool] = bool
    note_progress: Callable[[], Any] = bool


def request_seed(stream: str, episode_id: int, turn: int = 0) -> int:
    """Hashed, so that neighbouring episodes share nothing, and the same on whichever rank runs the episode."""
    digest = hashlib.blake2b(f"{stream}/{episode_id}/{turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class SingleTurns:
    """`stream` names the source of randomness: the run's seed and its purpose."""

    def __init__(self, episodes: Sequence[Episode], sampling: Sampling, stream: str) -> None:
        self._episodes = episodes
        self._transcripts: dict[int, Transcript] = {}
        self._waiting = [
            Request(
                one.id,
                tuple(one.prompt.token_ids.tolist()),
                sampling,
                request_seed(stream, one.id),
                one.prompt.pictures,
            )
            for one in episodes
        ]

    def orders(self, engine_is_idle: bool) -> Orders:
        requests, self._waiting = self._waiting, []
        return requests if len(self._transcripts) < len(self._episodes) else None

    def deliver(self, completion: Completion) -> None:
        self._transcripts.setdefault(completion.id, Transcript()).add_sampled(completion)

    def batch(self, version: int) -> Batch:
        return batch_of(self._episodes, [self._transcripts[episode.id] for episode in self._episodes], version)


def run_episodes(engine: Engine, feed: Feed | None, replica: Replica) -> Batch | None:
    """Only a replica's first rank has a feed, and a result unless it broke off."""
    version = require_weights(engine)
    running: set[int] = set()
    while True:
        broke_off = replica.should_break_off()
        if (orders := replica.share(feed.orders(not running) if feed and not broke_off else None)) is None:
            engine.abort(sorted(running))
            return feed.batch(version) if feed and not broke_off else None
        for request in orders:
            engine.add(request)
            running.add(request.id)
        if running:
            replica.note_progress()
            for completion in engine.step():
                running.remove(completion.id)
                if feed:
                    feed.deliver(completion)


def batch_of(episodes: Sequence[Episode], transcripts: Sequence[Transcript], version: int) -> Batch:
    token_ids = np.array([token for one in transcripts for token in one.token_ids], dtype=np.int32)
    return Batch(
        prompts={episode.prompt.draw: episode.prompt for episode in episodes},
        ids=np.array([episode.id for episode in episodes], dtype=np.int64),
        lengths=np.array([len(one.token_ids) for one in transcripts], dtype=np.int64),
        finish=np.array([one.finish for one in transcripts], dtype=np.int8),
        token_ids=token_ids,
        mask=np.array([is_sampled for one in transcripts for is_sampled in one.mask], dtype=bool),
        sampler_log_probs=np.array([value for one in transcripts for value in one.log_probs], dtype=np.float32),
        weight_versions=np.full(len(token_ids), version, dtype=np.int32),
    )
