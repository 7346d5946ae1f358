"""A language model behind a URL: a `Model` that has only `forward`."""

from collections.abc import Collection, Iterator
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

import msgspec
import numpy as np

from rollout.batch import SAMPLE_BITS, Array, Batch
from trainer.served.server import Check, Server

# A log-prob above this is no rounding error.
LARGEST_LOG_PROB = 1e-3


class _LogProb(msgspec.Struct, gc=False):
    logprob: float


class _Choice(msgspec.Struct):
    prompt_logprobs: list[msgspec.Raw]
    """An entry for each token. Those of the context are never parsed."""


class _Completion(msgspec.Struct):
    choices: tuple[_Choice]


_ENTRY = msgspec.json.Decoder(dict[int, _LogProb])


class Scores(NamedTuple):
    """The ids and the log-probs that a model gives at some positions, as [positions, k]."""

    ids: Array
    log_probs: Array


class _Request(NamedTuple):
    """The request for one branch of a row, with the indices in the row of the tokens it scores."""

    tokens: Array
    answer: Future[Scores]


class ServedModel:
    """The log-probs of the server's `model`, over the whole vocabulary at a temperature of 1.

    Its output is `log_probs` or, with `top_k`, `top_log_probs` and `top_ids`.
    """

    def __init__(self, server: Server, model: str, top_k: int, check: Check = lambda: None) -> None:
        self._server, self._model, self._top_k, self._check = server, model, top_k, check
        self._begun: dict[int, list[_Request]] = {}
        """The requests by the row's id. The scheduler's thread adds rows while others are read."""

    def begin(self, batch: Batch) -> None:
        """Start on rows that `forward` may be asked for later."""
        rows = batch.only().cut(range(len(batch) + 1))
        for key, row in zip(batch.ids.tolist(), rows, strict=True):
            if key not in self._begun:
                self._begun[key] = list(self._requests(row))

    def cancel(self, group_ids: Collection[int]) -> None:
        """Forget what has begun for these groups."""
        for key in list(self._begun):
            if key >> SAMPLE_BITS in group_ids:
                for request in self._begun.pop(key):
                    request.answer.cancel()

    def forward(self, batch: Batch, **columns: str) -> Batch:
        """Return the batch with new columns, as `Model.forward` does."""
        self.begin(batch)
        by_row = [self._begun.pop(key) for key in batch.ids.tolist()]
        self._server.results([one.answer for row in by_row for one in row], self._check)
        shape = len(batch.mask), self._top_k or 1
        ids, log_probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
        for offset, requests in zip(batch.offsets[:-1], by_row, strict=True):
            for tokens, answer in requests:
                ids[offset + tokens], log_probs[offset + tokens] = answer.result()
        outputs = {"top_ids": ids, "top_log_probs": log_probs}
        outputs = outputs if self._top_k else {"log_probs": log_probs[:, 0]}
        return batch.with_columns(**{column: outputs[name] for column, name in columns.items()})

    def _requests(self, row: Batch) -> Iterator[_Request]:
        """Ask for each branch's trained tokens, after the context in which they were sampled."""
        [prompt], [branches] = row.prompts.values(), row.branches()
        for branch in branches:
            trained = np.flatnonzero(row.mask[branch.start : branch.end])
            if not len(trained):
                continue
            context = prompt.token_ids.tolist() if branch.sees_prompt else []
            context += row.token_ids[branch.inherited].tolist()
            own = row.token_ids[branch.start : branch.start + trained[-1] + 1]
            sequence = context + own.tolist()
            body = {
                "model": self._model,
                "prompt": sequence,
                "add_special_tokens": False,
                "max_tokens": 1,
                "temperature": 0,
                "prompt_logprobs": self._top_k,
            }
            read = partial(_read, sequence, (len(context) + trained).tolist(), self._top_k)
            yield _Request(
                branch.start + trained, self._server.submit("/v1/completions", body, read)
            )


def _read(sequence: list[int], positions: list[int], top_k: int, content: bytes) -> Scores:
    """Return the scores at some positions of a sequence.

    Raise `ValueError` unless they are sound.
    """
    [choice] = msgspec.json.decode(content, type=_Completion).choices
    if (count := len(choice.prompt_logprobs)) != len(sequence):
        raise ValueError(f"it has log-probs for {count} of {len(sequence)} tokens")
    shape = len(positions), top_k or 1
    ids, log_probs = np.zeros(shape, np.int32), np.zeros(shape, np.float32)
    for index, position in enumerate(positions):
        entry, token = _ENTRY.decode(choice.prompt_logprobs[position]), sequence[position]
        if token not in entry:
            raise ValueError(f"it lacks the token at position {position}")
        if not top_k:
            entry = {token: entry[token]}
        elif len(entry) > top_k:  # The sequence's own token comes on top of the k likeliest.
            del entry[token]
        if len(entry) != shape[1]:
            raise ValueError(f"it has {len(entry)} log-probs at a position, and not {top_k}")
        ids[index] = list(entry)
        log_probs[index] = [one.logprob for one in entry.values()]
    if not np.isfinite(log_probs).all():
        raise ValueError("a log-prob is not finite")
    if log_probs.max() > LARGEST_LOG_PROB:
        raise ValueError("a log-prob is above 0, as if --logprobs-mode asked for logits")
    return Scores(ids, log_probs)
