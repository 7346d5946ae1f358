"""An episode's tokens as pieces of text, with their log-probs and without secrets."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache
from itertools import accumulate
from typing import Any

import numpy as np

from config.secrets import HIDDEN, KnownSecrets
from rollout.batch import Array, Batch
from rollout.tokenizer import Tokenizer

Segment = dict[str, Any]
"""One branch: the text that the model saw first, and a `piece` for each further token."""
INCOMPLETE = "\ufffd"
LONGEST_CHARACTER = 4
"""The most bytes, and so the most tokens, that one character takes."""
LOWEST_LOG_PROB, DECIMALS = -1e4, 4


class Pieces:
    """A decoder that gives each token its own part of the text, special tokens included."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        self._backend = tokenizer.backend
        # Some tokenizers drop the space with which a text begins, so tokens follow another one.
        self._anchor = self._backend.encode("a", add_special_tokens=False)[-1]
        self._anchor_length = len(self._backend.decode([self._anchor]))
        self._piece = cache(lambda token: self._continuation([token]))

    def of(self, token_ids: list[int]) -> list[str]:
        """Return a piece for each token. A character of several tokens goes to the last of them."""
        pieces = list(map(self._piece, token_ids))
        done = 0
        for start in [index for index, piece in enumerate(pieces) if piece.endswith(INCOMPLETE)]:
            if start >= done:
                done = self._complete(pieces, token_ids, start)
        return pieces

    def _complete(self, pieces: list[str], token_ids: list[int], start: int) -> int:
        """Join the tokens from `start` until a character ends with one. Return where they end."""
        text, end = pieces[start], start + 1
        for further in range(start + 2, len(pieces) + 1):
            # A token may end one character and begin the next, so a run can be long.
            if not text.endswith(INCOMPLETE) or further - start > 4 * LONGEST_CHARACTER:
                break
            if not pieces[further - 1].startswith(INCOMPLETE):
                break
            text, end = self._continuation(token_ids[start:further]), further
        # Bytes that form no character keep their own pieces.
        if text.strip(INCOMPLETE):
            pieces[start:end] = [""] * (end - start - 1) + [text]
            return end
        return start + 1

    def _continuation(self, token_ids: list[int]) -> str:
        return self._backend.decode([self._anchor, *token_ids])[self._anchor_length :]


def segments_of(
    batch: Batch, tokenizer: Tokenizer, pieces: Pieces, secrets: KnownSecrets
) -> Iterator[list[Segment]]:
    """Yield the segments of each row."""
    prompts = {key: tokenizer.backend.decode(one.token_ids) for key, one in batch.prompts.items()}
    log_probs = batch.sampler_log_probs
    rows = zip(
        batch.groups.tolist(),
        batch.branches(),
        batch.split(batch.token_ids),
        batch.split(batch.mask),
        batch.split(batch.sampled & (log_probs is not None)),
        batch.split(np.zeros(len(batch.mask)) if log_probs is None else log_probs),
        strict=True,
    )
    for group_id, branches, token_ids, mask, has_log_prob, own_log_probs in rows:
        segments = []
        for branch in branches:
            own = slice(branch.start, branch.end)
            context = prompts[group_id] if branch.sees_prompt else ""
            context += "".join(pieces.of(token_ids[branch.inherited].tolist()))
            context, *texts = hidden_across([context, *pieces.of(token_ids[own].tolist())], secrets)
            segments.append(
                {
                    "context": context,
                    "pieces": texts,
                    "log_probs": _listed(own_log_probs[own], has_log_prob[own]),
                    "trained": mask[own].astype(int).tolist(),
                }
            )
        yield segments


def _listed(log_probs: Array, is_known: Array) -> list[float | None]:
    rounded = np.maximum(log_probs.astype(np.float64), LOWEST_LOG_PROB).round(DECIMALS)
    return np.where(is_known & ~np.isnan(rounded), rounded.astype(object), np.array(None)).tolist()


def hidden_across(pieces: list[str], secrets: KnownSecrets) -> list[str]:
    """Return as many pieces, without the secrets that they spell together."""
    pieces = list(pieces)
    for secret in secrets.found_in("".join(pieces)):
        start = "".join(pieces).find(secret)
        while start >= 0:
            _replace_span(pieces, start, start + len(secret))
            start = "".join(pieces).find(secret, start + len(HIDDEN))
    return pieces


def _replace_span(pieces: list[str], start: int, end: int) -> None:
    """Put the mark of a secret in place of these characters of the joined pieces."""
    starts = [0, *accumulate(map(len, pieces))]
    first, last = bisect_right(starts, start) - 1, bisect_right(starts, end - 1) - 1
    before, after = pieces[first][: start - starts[first]], pieces[last][end - starts[last] :]
    pieces[first : last + 1] = [before + HIDDEN] + [""] * (last - first)
    pieces[last] += after
