"""Kept sets: the tokens that top-k, top-p or a constraint left for the sampler to choose from.

The sampler normalises over that set, so the trainer must too. It cannot rebuild the set from its
own logits, which round differently and change with every update.

A set is stored exactly, in the shorter of two forms: its ids, or `BITMAP` followed by one bit for
each token of the vocabulary. Both are 32-bit words. No words stand for the whole vocabulary.
"""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

BITMAP = -1
WORD_BITS, WORD_BYTES = 32, 4
UNRESTRICTED = b""


def encode_sets(bitmaps: NDArray[np.int32]) -> list[bytes]:
    """Return the set of each row of bitmaps. Bit i of word j stands for the token 32 j + i."""
    rows, width = bitmaps.shape
    # Most sets are tiny, so only the words that have a bit are looked into.
    used = np.flatnonzero(bitmaps != 0)
    words, row_of_word = bitmaps.ravel()[used], used // width
    sizes = np.bincount(row_of_word, np.bitwise_count(words.view(np.uint32)), rows).astype(int)
    # An id takes one word, so a list is shorter up to as many ids as the bitmap has words.
    is_list = sizes <= width
    listed = is_list[row_of_word]
    bits = np.flatnonzero(np.unpackbits(words[listed].view(np.uint8), bitorder="little").view(bool))
    ids = (used[listed] % width * WORD_BITS)[bits // WORD_BITS] + bits % WORD_BITS
    lists, tag = ids.astype(np.int32).tobytes(), np.int32(BITMAP).tobytes()
    bounds = itertools.pairwise([0, *(WORD_BYTES * np.cumsum(sizes * is_list)).tolist()])
    return [
        lists[start:end] if is_list[row] else tag + bitmaps[row].tobytes()
        for row, (start, end) in enumerate(bounds)
    ]


@dataclass(frozen=True, eq=False)
class KeptSets:
    """The kept sets of a run of tokens, such as a row. Equal sets are stored once."""

    words: NDArray[np.int32]
    spans: NDArray[Any]
    """For each token, where its set starts in `words` and how many words it has."""

    @staticmethod
    def of(sets: Sequence[bytes]) -> "KeptSets | None":
        """Store a set for each token, or return None if no token is restricted."""
        if not any(sets):
            return None
        spans, end = {}, 0
        for kept in dict.fromkeys(sets):
            spans[kept] = end, len(kept) // WORD_BYTES
            end += len(kept) // WORD_BYTES
        words = np.frombuffer(b"".join(spans), np.int32)
        return KeptSets(words, np.array([spans[kept] for kept in sets], np.int32))

    @staticmethod
    def concat(rows: Sequence["KeptSets | None"], lengths: Sequence[int]) -> "KeptSets":
        """Join the sets of rows with these numbers of tokens. A row of None is unrestricted."""
        words, spans, end = [np.zeros(0, np.int32)], [np.zeros((0, 2), np.int64)], 0
        for row, length in zip(rows, lengths, strict=True):
            if row is None:
                spans.append(np.zeros((length, 2), np.int64))
            else:
                words.append(row.words)
                spans.append(row.spans + np.array([end, 0]))
                end += len(row.words)
        return KeptSets(np.concatenate(words), np.concatenate(spans))

    def take(self, tokens: slice | NDArray[Any]) -> "KeptSets":
        """Return the sets of some tokens. The words are not copied."""
        return KeptSets(self.words, self.spans[tokens])

    def encoded(self) -> list[bytes]:
        """Return each token's set, as `of` takes it."""
        spans = list(map(tuple, self.spans.tolist()))
        sets = {
            (start, size): self.words[start : start + size].tobytes() for start, size in set(spans)
        }
        return [sets[span] for span in spans]

    @property
    def stored_words(self) -> NDArray[Any]:
        """The words of each token's set: 0 if it was unrestricted, 1 if it was the only choice."""
        return self.spans[:, 1]

    @property
    def nbytes(self) -> int:
        return self.words.nbytes + self.spans.nbytes
