"""Episodes and their transcripts, and how single-turn ones become requests and rows."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, Protocol

import numpy as np

from rollout.batch import SAMPLE_BITS, Array, Batch, Finish, Prompt, RoutedExperts, objects, row_id
from rollout.engines.base import Completion, Request, Sampling, seed_of
from rollout.engines.resumable import RequestChanges
from rollout.kept_sets import UNRESTRICTED, KeptSets

ENGINE_ERROR = "engine_error"
"""The extra column that says why a single-turn row is no reply. Only a batch with one has it."""
OWN_SEED_STREAM = "own seed"


@dataclass
class Transcript:
    """Everything that follows an episode's prompt, with one value per token in each list."""

    token_ids: list[int] = field(default_factory=list)
    mask: list[bool] = field(default_factory=list)
    log_probs: list[float] = field(default_factory=list)
    versions: list[int] = field(default_factory=list)
    finish: Finish = Finish.STOP
    routed_experts: dict[int, Array] = field(default_factory=dict)
    """The parts of `RoutedExperts.response` that are known, by the index at which each ends."""
    prompt_experts: Array | None = None
    kept_sets: list[bytes] = field(default_factory=list)
    """The kept sets, up to the last token that has one."""
    top_count: int = 0
    """How many of the likeliest tokens it records at each position."""
    top: dict[int, tuple[Array, Array]] = field(default_factory=dict)
    """The ids and log-probs of each reply's likeliest tokens, by the index at which it starts."""

    def add_turn(self, given_ids: Sequence[int], completion: Completion) -> "Transcript":
        """Append tokens that were given to the model, such as a tool's, and then its reply."""
        self.token_ids += [*given_ids, *completion.token_ids]
        self.mask += [False] * len(given_ids) + [True] * len(completion.token_ids)
        self.log_probs += [0.0] * len(given_ids) + completion.log_probs
        self.versions += completion.versions[:1] * len(given_ids) + completion.versions
        self.finish = completion.finish
        end = len(self.token_ids)
        start = end - len(completion.token_ids)
        if self.top_count and completion.top_log_probs:
            self.top[start] = _top_arrays(completion.top_log_probs, self.top_count)
        if completion.kept_sets:
            self.kept_sets = _filled(self.kept_sets, start) + completion.kept_sets
        count = len(given_ids) + len(completion.token_ids)
        if count and (choices := completion.routed_experts) is not None:
            self.routed_experts[end] = choices[-count:].copy()
        return self

    def stored_sets(self) -> KeptSets | None:
        return KeptSets.of(_filled(self.kept_sets, len(self.token_ids))) if self.kept_sets else None

    def stored_experts(self) -> RoutedExperts | None:
        """Return the choices, with zeros for a turn without any and a context's first token."""
        if not self.routed_experts:
            return None
        example = next(iter(self.routed_experts.values()))
        response = np.zeros((len(self.token_ids), *example.shape[1:]), example.dtype)
        for end, choices in self.routed_experts.items():
            response[end - len(choices) : end] = choices
        return RoutedExperts(response, self.prompt_experts)


def _no_top(tokens: int, width: int) -> tuple[Array, Array]:
    return np.zeros((tokens, width), np.int32), np.full((tokens, width), -np.inf, np.float32)


def _top_arrays(per_token: list[dict[int, float]], width: int) -> tuple[Array, Array]:
    """Return the first `width` ids and log-probs at each position, with padding."""
    ids, log_probs = _no_top(len(per_token), width)
    is_given = np.arange(width) < np.array([len(top) for top in per_token])[:, None]
    ids[is_given] = [token for top in per_token for token in islice(top, width)]
    log_probs[is_given] = [value for top in per_token for value in islice(top.values(), width)]
    return ids, log_probs


def _filled(sets: list[bytes], length: int) -> list[bytes]:
    return sets + [UNRESTRICTED] * (length - len(sets))


@dataclass(frozen=True)
class Episode:
    """One response to be sampled for a prompt, in one turn or in several."""

    prompt: Prompt
    sample: int
    row: dict[str, Any] | None = None
    """The data row that an agent loop receives."""
    earlier: Completion | None = None
    """The beginning of a single-turn response, from a checkpoint."""
    images: tuple[Any, ...] = ()
    """The row's images as they are stored, for an agent that puts them into a context of its
    own."""
    sampling: Sampling | None = None
    """Its own or its environment's way of sampling, or None for that of the rollout."""
    most_at_once: int | None = None
    """How many of its environment's episodes a replica may run at once."""
    seed: int | None = None
    """For a single turn, a seed with which neither its id nor a pause changes the response."""
    stop: tuple[str, ...] = ()
    """For a single turn, texts that end the response."""

    @property
    def id(self) -> int:
        return row_id(self.prompt.group_id, self.sample)


class RequestSource(Protocol):
    """An object that turns episodes into engine requests, and their completions into rows."""

    def start(self, episodes: Sequence[Episode]) -> None:
        """Begin these episodes."""

    def cancel(self, episode_ids: Collection[int]) -> None:
        """Abandon these episodes."""

    def take_changes(self, wait_s: float) -> RequestChanges:
        """Return the changes to the requests.

        If nothing has happened, it may wait that long for something to.
        """

    def deliver(self, completions: Sequence[Completion]) -> None:
        """Hand the completions of a step to the episodes that requested them."""

    def take_ended(self) -> list[int]:
        """Return the ids of the episodes that have ended since the last call."""

    def take_rows(self, episode_ids: Sequence[int]) -> Batch:
        """Return episodes that have ended, without their prompts, and forget them."""

    def paused_rows(self, so_far: Mapping[int, Completion]) -> Batch:
        """Return the unfinished episodes that can be resumed from their requests' tokens."""


def request_seed(stream: str, episode_id: int, turn: int = 0) -> int:
    """Return a request's seed, which is the same on whichever rank runs the episode."""
    return seed_of(f"{stream}/{episode_id}/{turn}")


class SingleTurnRequests:
    """A `RequestSource` that makes one request for each episode, with the episode's id.

    `stream` names the source of randomness: the run's seed, and what the rollout is for.
    """

    def __init__(self, sampling: Sampling, stream: str) -> None:
        self._sampling, self._stream = sampling, stream
        self._changes = RequestChanges([], [])
        self._completions: dict[int, Completion] = {}
        self._ended: list[int] = []
        self._top_counts: dict[int, int] = {}

    def start(self, episodes: Sequence[Episode]) -> None:
        for episode in episodes:
            stream, number = self._stream, episode.id
            if episode.seed is not None:
                stream, number = OWN_SEED_STREAM, episode.seed
            sampling = episode.sampling or self._sampling
            request = Request(
                episode.id,
                tuple(episode.prompt.token_ids.tolist()),
                sampling,
                request_seed(stream, number),
                episode.prompt.image_inputs,
                top_log_probs=sampling.top_log_probs,
                seed_stream=f"{stream}/{number}",
                stop=episode.stop,
                keeps_seed=episode.seed is not None,
            )
            self._top_counts[episode.id] = request.top_log_probs
            self._changes.added.append((request, episode.earlier))

    def cancel(self, episode_ids: Collection[int]) -> None:
        self._changes.cancelled.extend(episode_ids)
        self._forget(episode_ids)

    def take_changes(self, wait_s: float) -> RequestChanges:
        changes, self._changes = self._changes, RequestChanges([], [])
        return changes

    def deliver(self, completions: Sequence[Completion]) -> None:
        for completion in completions:
            self._completions[completion.id] = completion
            self._ended.append(completion.id)

    def take_ended(self) -> list[int]:
        ended, self._ended = self._ended, []
        return ended

    def take_rows(self, episode_ids: Sequence[int]) -> Batch:
        ended = {key: self._completions.pop(key) for key in episode_ids}
        rows = self.paused_rows(ended)
        self._forget(episode_ids)
        errors = [completion.error for completion in ended.values()]
        return rows.with_columns(extras={ENGINE_ERROR: objects(errors)}) if any(errors) else rows

    def paused_rows(self, so_far: Mapping[int, Completion]) -> Batch:
        counts = self._top_counts
        return batch_of({key: _single_turn(own, counts.get(key, 0)) for key, own in so_far.items()})

    def _forget(self, episode_ids: Collection[int]) -> None:
        for key in episode_ids:
            self._top_counts.pop(key, None)


def _single_turn(completion: Completion, top_count: int) -> Transcript:
    """Return a response's transcript.

    Only the first of a group has the choices of experts for the prompt.
    """
    transcript = Transcript(top_count=top_count).add_turn((), completion)
    choices, count = completion.routed_experts, len(completion.token_ids)
    if choices is not None and len(choices) > count and not completion.id % 2**SAMPLE_BITS:
        transcript.prompt_experts = choices[:-count].copy()
    return transcript


def batch_of(transcripts: Mapping[int, Transcript]) -> Batch:
    """Return a row for each transcript, by its episode's id. The batch has no prompts."""
    rows = transcripts.values()

    def per_token(name: str, dtype: type) -> Any:
        return np.fromiter(chain.from_iterable(getattr(row, name) for row in rows), dtype)

    def per_row(values: list[Any]) -> Any:
        return objects(values) if any(values) else None

    return Batch(
        prompts={},
        ids=np.array(list(transcripts), dtype=np.int64),
        lengths=np.array([len(row.token_ids) for row in rows], dtype=np.int64),
        finish=np.array([row.finish for row in rows], dtype=np.int8),
        token_ids=per_token("token_ids", np.int32),
        mask=per_token("mask", bool),
        sampler_log_probs=per_token("log_probs", np.float32),
        weight_versions=per_token("versions", np.int32),
        routed_experts=per_row([row.stored_experts() for row in rows]),
        kept_sets=per_row([row.stored_sets() for row in rows]),
        **_top_columns(rows),
    )


def _top_columns(rows: Collection[Transcript]) -> dict[str, Any]:
    """Return the columns of the likeliest tokens, if any row records them."""
    if not (width := max((row.top_count for row in rows), default=0)):
        return {}
    ids, log_probs = _no_top(sum(len(row.token_ids) for row in rows), width)
    row_start = 0
    for row in rows:
        for start, (own_ids, own_log_probs) in row.top.items():
            first = row_start + start
            place = np.s_[first : first + len(own_ids), : row.top_count]
            ids[place], log_probs[place] = own_ids, own_log_probs
        row_start += len(row.token_ids)
    return {"sampler_top_ids": ids, "sampler_top_log_probs": log_probs}


def completions_of(paused: Batch) -> dict[int, Completion]:
    """Return the tokens of single-turn rows by their ids, for `Episode.earlier`."""
    columns = map(
        paused.split, (paused.token_ids, paused.sampler_log_probs, paused.weight_versions)
    )
    completions, offsets = {}, paused.offsets.tolist()
    for index, (token_ids, log_probs, versions) in enumerate(zip(*columns, strict=True)):
        key = int(paused.ids[index])
        choices = None if paused.routed_experts is None else paused.routed_experts[index]
        sets = None if paused.kept_sets is None else paused.kept_sets[index]
        completions[key] = Completion(
            key,
            token_ids.tolist(),
            log_probs.tolist(),
            Finish.PAUSED,
            versions.tolist(),
            _all_choices(choices),
            top_log_probs=_top_dicts(paused, slice(offsets[index], offsets[index + 1])),
            kept_sets=sets.encoded() if sets else [],
        )
    return completions


def _top_dicts(batch: Batch, tokens: slice) -> list[dict[int, float]]:
    if batch.sampler_top_ids is None:
        return []
    ids, log_probs = batch.sampler_top_ids[tokens], batch.sampler_top_log_probs[tokens]
    return [
        {token: value for token, value in zip(*position, strict=True) if value > -np.inf}
        for position in zip(ids.tolist(), log_probs.tolist(), strict=True)
    ]


def _all_choices(row: RoutedExperts | None) -> Array | None:
    if row is None:
        return None
    return row.response if row.prompt is None else np.concatenate([row.prompt, row.response])
