"""Kept sets as plain boolean masks, read and written without Tandem's own code for them."""

import struct

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence

from rollout.batch import objects
from rollout.kept_sets import KeptSets, encode_sets
from tests.support import naive
from tests.support.models import VOCABULARY


def as_mask(sets, vocabulary=VOCABULARY):
    """Read sets as the format is documented: nothing, ids, or -1 and a bitmap."""
    mask = torch.zeros(len(sets), vocabulary, dtype=torch.bool)
    for row, kept in zip(mask, sets, strict=True):
        words = [word for (word,) in struct.iter_unpack("<i", kept)]
        if words[:1] == [-1]:
            bits = int.from_bytes(kept[4:], "little")
            words = [token for token in range(vocabulary) if bits >> token & 1]
        row[words if kept else slice(None)] = True
    return mask


def bitmaps(mask):
    padded = np.pad(mask, ((0, 0), (0, -mask.shape[1] % 32)))
    return np.packbits(padded, axis=1, bitorder="little").view(np.int32)


def with_random_sets(batch, seed=0, vocabulary=VOCABULARY):
    """Return the batch and its mask by token, with sets of all sizes, repeats, and bare rows."""
    random = np.random.default_rng(seed)
    shares = random.choice([0, 0.01, 0.03, 0.5, 0.97], size=(len(batch.mask), 1))
    mask = random.random((len(batch.mask), vocabulary)) < shares
    mask[random.random(len(mask)) < 0.2] = ~np.isin(np.arange(vocabulary), [0, 1])
    mask[np.arange(len(mask)), batch.token_ids] = True
    is_free = (random.random(len(mask)) < 0.2) | batch.spread(np.arange(len(batch)) % 5 == 3)
    mask[is_free] = True
    sets = [
        b"" if free else kept
        for kept, free in zip(encode_sets(bitmaps(mask)), is_free, strict=True)
    ]
    rows = [KeptSets.of(row.tolist()) for row in batch.split(objects(sets))]
    return batch.with_columns(kept_sets=objects(rows)), mask


def recorded_mask(batch):
    rows = zip(batch.kept_sets, batch.lengths, strict=True)
    return torch.cat(
        [as_mask(sets.encoded() if sets else [b""] * length) for sets, length in rows]
    ).numpy()


def within(logits, batch, mask):
    """Return the log-probs over the sets, given `naive.logits` and a mask by token."""
    rows = [torch.tensor(row) for row in batch.split(mask)]
    return logits.masked_fill(
        ~pad_sequence(rows, True, padding_value=True), -torch.inf
    ).log_softmax(-1)


def log_probs_and_entropy(logits, batch, mask):
    log_probs = within(logits, batch, mask)
    picked = log_probs.gather(-1, naive.padded(batch, batch.token_ids).long()[..., None])[..., 0]
    return picked, -(log_probs.exp() * log_probs.nan_to_num(neginf=0)).sum(-1)
