"""Take the kept sets of a micro-batch's trained tokens, and make bitmaps of them on the device."""

import math

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Array, Batch
from rollout.kept_sets import BITMAP, WORD_BITS, KeptSets
from rollout.transfer import to_device

# The table of a chunk's distinct bitmaps begins with these two rows.
NO_TOKEN, EVERY_TOKEN = 0, 1


def trained_sets(batch: Batch) -> KeptSets | None:
    """Return the set of each trained token in row order, or None if no row has any."""
    if batch.kept_sets is None or not any(batch.kept_sets):
        return None
    return KeptSets.concat(batch.kept_sets.tolist(), batch.lengths.tolist()).take(batch.mask)


def bitmaps_of(sets: KeptSets, vocab_size: int, device: torch.device) -> Tensor:
    """Return a row of bytes for each token, with a bit for each token of the vocabulary.

    Only the stored words cross to the device. They may come from a model whose vocabulary was
    padded to another size.
    """
    width = math.ceil(vocab_size / WORD_BITS)
    starts, sizes = sets.spans.T
    is_restricted = sizes > 0
    is_bitmap = is_restricted.copy()
    is_bitmap[is_restricted] = sets.words[starts[is_restricted]] == BITMAP

    distinct, copies = np.unique(sets.spans[is_bitmap], axis=0, return_inverse=True)
    table = np.zeros((2 + len(distinct), width), np.int32)
    table[EVERY_TOKEN] = -1
    for row, (start, size) in zip(table[2:], distinct.tolist(), strict=True):
        stored = sets.words[start + 1 : start + size][:width]
        row[: len(stored)] = stored
    table_rows = np.where(is_restricted, NO_TOKEN, EVERY_TOKEN)
    table_rows[is_bitmap] = 2 + copies.ravel()
    bitmaps = to_device(table, device).index_select(0, to_device(table_rows, device))

    rows, ids = _listed_ids(sets, np.flatnonzero(is_restricted & ~is_bitmap), vocab_size)
    places, bits = rows * width + ids // WORD_BITS, np.int32(1) << (ids % WORD_BITS)
    # No id comes twice in a set, so adding its bits is the same as setting them.
    bitmaps.view(-1).index_add_(0, to_device(places, device), to_device(bits, device))
    return bitmaps.view(torch.uint8)


def _listed_ids(sets: KeptSets, tokens: Array, vocab_size: int) -> tuple[Array, Array]:
    """Return, for each id in the sets of these tokens, its token and the id itself."""
    starts, sizes = sets.spans[tokens].T
    offsets = np.cumsum(sizes) - sizes
    ids = sets.words[np.repeat(starts - offsets, sizes) + np.arange(sizes.sum())]
    is_known = ids < vocab_size
    return np.repeat(tokens, sizes)[is_known], ids[is_known]
