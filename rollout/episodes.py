"""Episodes, and how those of a single turn become requests and rows."""

import copy
import hashlib
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

import numpy as np

from rollout.batch import Batch, Finish, Prompt, row_id
from rollout.engines.base import Completion, Request, Sampling


@dataclass
class Transcript:
    """All that follows an episode's prompt, with one value per token."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish: Finish = Finish.STOP
    earlier_versions: list[int] = field(default_factory=list)
    """Of the weights, for the tokens from earlier rollouts."""

    def add_given(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        self.mask += [False] * len(token_ids)
        self.log_probs += [0.0] * len(token_ids)

    def add_sampled(self, completion: Completion) -> None:
        self.token_ids += completion.token_ids
        self.mask += [True] * len(completion.token_ids)
        self.log_probs += completion.log_probs
        self.finish = completion.finish


@dataclass(frozen=True)
class Episode:
    """One response to be sampled."""

    prompt: Prompt
    sample: int
    row: dict[str, Any] | None = None
    """What an agent loop is told of it."""
    so_far: Transcript | None = None
    """From an earlier rollout."""

    @property
    def id(self) -> int:
        return row_id(self.prompt.group_id, self.sample)


class RequestSource(Protocol):
    """Episodes, as the engine meets them."""

    def start(self, episodes: Sequence[Episode]) -> None: ...

    def requests(self, may_wait: bool) -> list[Request]:
        """Those that are new. If there are none, it may wait a moment."""

    def deliver(self, completion: Completion) -> None: ...

    def take_ended(self) -> list[Episode]:
        """Those that have ended since the last call."""

    def batch(self, version: int) -> Batch:
        """One row for each episode that was started, in order."""


def request_seed(stream: str, episode_id: int, turn: int = 0) -> int:
    """Hashed, so that neighbouring episodes share nothing, and the same on whichever rank runs the episode."""
    digest = hashlib.blake2b(f"{stream}/{episode_id}/{turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class SingleTurnRequests:
    """`stream` names the source of randomness: the run's seed and its purpose."""

    def __init__(self, sampling: Sampling, stream: str) -> None:
        self._sampling, self._stream = sampling, stream
        self._started: dict[int, tuple[Episode, Transcript]] = {}
        self._waiting: list[Request] = []
        self._ended: list[Episode] = []

    def start(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            so_far = copy.deepcopy(episode.so_far) or Transcript(finish=Finish.PAUSED)
            self._started[episode.id], spent = (episode, so_far), len(so_far.token_ids)
            if so_far.finish == Finish.PAUSED:
                ids, seed = (
                    (*episode.prompt.token_ids.tolist(), *so_far.token_ids),
                    request_seed(self._stream, episode.id, spent),
                )
                self._waiting.append(Request(episode.id, ids, self._sampling, seed, episode.prompt.image_inputs, spent))
            else:
                self._ended.append(episode)

    def requests(self, may_wait: bool) -> list[Request]:
        requests, self._waiting = self._waiting, []
        return requests

    def deliver(self, completion: Completion) -> None:
        episode, transcript = self._started[completion.id]
        transcript.add_sampled(completion)
        self._ended.append(episode)

    def take_ended(self) -> list[Episode]:
        ended, self._ended = self._ended, []
        return ended

    def batch(self, version: int) -> Batch:
        return batch_of([one for one, _ in self._started.values()], [one for _, one in self._started.values()], version)


def columns_of(transcripts: Collection[Transcript]) -> dict[str, Any]:
    """As a batch names them, without the weights' versions."""
    return {
        "lengths": np.array([len(one.token_ids) for one in transcripts], dtype=np.int64),
        "finish": np.array([one.finish for one in transcripts], dtype=np.int8),
        "token_ids": np.array([token for one in transcripts for token in one.token_ids], dtype=np.int32),
        "mask": np.array([is_sampled for one in transcripts for is_sampled in one.mask], dtype=bool),
        "sampler_log_probs": np.array([value for one in transcripts for value in one.log_probs], dtype=np.float32),
    }


def batch_of(episodes: Sequence[Episode], transcripts: Sequence[Transcript], version: int) -> Batch:
    columns = columns_of(transcripts)
    versions, start = np.full(len(columns["token_ids"]), version, dtype=np.int32), 0
    for one in transcripts:
        versions[start : start + len(one.earlier_versions)] = one.earlier_versions
        start += len(one.token_ids)
    return Batch(
        prompts={episode.prompt.group_id: episode.prompt for episode in episodes},
        ids=np.array([episode.id for episode in episodes], dtype=np.int64),
        weight_versions=versions,
        **columns,
    )
