"""Episodes and their transcripts, and how single-turn episodes become engine requests and rows of a batch."""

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
    """Everything that follows an episode's prompt, with one value per token in each list."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    finish: Finish = Finish.STOP
    earlier_versions: list[int] = field(default_factory=list)
    """The weight version of each token that an earlier rollout sampled."""

    def add_given(self, token_ids: list[int]) -> None:
        """Append tokens that the model did not sample, such as a tool's output. They are not trained on."""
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
    """One response to be sampled for a prompt, in one turn or in several."""

    prompt: Prompt
    sample: int
    row: dict[str, Any] | None = None
    """The data row that an agent loop receives."""
    partial_transcript: Transcript | None = None
    """What an earlier rollout has already generated."""

    @property
    def id(self) -> int:
        return row_id(self.prompt.group_id, self.sample)


class RequestSource(Protocol):
    """An object that turns episodes into engine requests, and their completions into a batch."""

    def start(self, episodes: Sequence[Episode]) -> None:
        """Begin these episodes."""

    def requests(self, may_wait: bool) -> list[Request]:
        """Return the requests that are new. If there are none and `may_wait` is set, it may wait a moment."""

    def deliver(self, completion: Completion) -> None:
        """Hand a completion to the episode that requested it."""

    def take_ended(self) -> list[Episode]:
        """Return the episodes that have ended since the last call."""

    def batch(self, version: int) -> Batch:
        """Return one row for each episode that was started, in order. `version` is that of the engine's weights."""


def request_seed(stream: str, episode_id: int, turn: int = 0) -> int:
    """Return a request's seed, which is the same on whichever rank runs the episode.

    It is hashed, so that episodes with adjacent ids get unrelated seeds.
    """
    digest = hashlib.blake2b(f"{stream}/{episode_id}/{turn}".encode(), digest_size=8).digest()
    return int.from_bytes(digest) >> 1


class SingleTurnRequests:
    """A `RequestSource` that makes one request for each episode.

    `stream` names the source of randomness: the run's seed, and what the rollout is for.
    """

    def __init__(self, sampling: Sampling, stream: str) -> None:
        self._sampling, self._stream = sampling, stream
        self._started: dict[int, tuple[Episode, Transcript]] = {}
        self._waiting: list[Request] = []
        self._ended: list[Episode] = []

    def start(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            transcript = copy.deepcopy(episode.partial_transcript) or Transcript(finish=Finish.PAUSED)
            self._started[episode.id] = episode, transcript
            if transcript.finish != Finish.PAUSED:
                self._ended.append(episode)
                continue
            prompt, generated = episode.prompt, len(transcript.token_ids)
            token_ids = (*prompt.token_ids.tolist(), *transcript.token_ids)
            seed = request_seed(self._stream, episode.id, generated)
            self._waiting.append(Request(episode.id, token_ids, self._sampling, seed, prompt.image_inputs, generated))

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
        started = self._started.values()
        return batch_of([episode for episode, _ in started], [transcript for _, transcript in started], version)


def columns_of(transcripts: Collection[Transcript]) -> dict[str, Any]:
    """Return the transcripts as columns of a `Batch`, without the weight versions."""
    return {
        "lengths": np.array([len(row.token_ids) for row in transcripts], dtype=np.int64),
        "finish": np.array([row.finish for row in transcripts], dtype=np.int8),
        "token_ids": np.array([token for row in transcripts for token in row.token_ids], dtype=np.int32),
        "mask": np.array([is_sampled for row in transcripts for is_sampled in row.mask], dtype=bool),
        "sampler_log_probs": np.array([value for row in transcripts for value in row.log_probs], dtype=np.float32),
    }


def batch_of(episodes: Sequence[Episode], transcripts: Sequence[Transcript], version: int) -> Batch:
    """Return one row per episode. The tokens that this rollout added get `version` as their weight version."""
    columns = columns_of(transcripts)
    versions, start = np.full(len(columns["token_ids"]), version, dtype=np.int32), 0
    for transcript in transcripts:
        versions[start : start + len(transcript.earlier_versions)] = transcript.earlier_versions
        start += len(transcript.token_ids)
    return Batch(
        prompts={episode.prompt.group_id: episode.prompt for episode in episodes},
        ids=np.array([episode.id for episode in episodes], dtype=np.int64),
        weight_versions=versions,
        **columns,
    )
