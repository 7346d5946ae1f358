"""Reduce per-token losses to one number (`loss_agg_mode`), with the mini-batch's denominators."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Batch
from rollout.transfer import to_device


@dataclass(frozen=True)
class Totals:
    """A loss's denominators: the trained tokens and the rows of one optimizer step."""

    tokens: int
    rows: int

    @staticmethod
    def of(*batches: Batch) -> "Totals":
        """Count the batches before they are split, and before any row is skipped."""
        tokens = sum(int(batch.mask.sum()) for batch in batches)
        return Totals(tokens, sum(int(batch.trainable.sum()) for batch in batches))


class Rows:
    """Reductions by row, over flat tensors with one value for each response token."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.mask = to_device(batch.mask, device)
        """Whether each response token is trained."""
        self.counts = to_device(batch.row_sums(batch.mask), device, torch.int64)
        """The number of trained tokens in each row."""
        self._row_index = to_device(batch.spread(np.arange(len(batch))), device)

    def sum(self, per_token: Tensor) -> Tensor:
        """Return each row's sum over its trained tokens."""
        return per_token.new_zeros(len(self.counts)).index_add(
            0, self._row_index, per_token.where(self.mask, 0)
        )

    def mean(self, per_token: Tensor) -> Tensor:
        """Return each row's mean over its trained tokens."""
        return self.sum(per_token) / (self.counts.to(per_token.dtype) + 1e-8)

    def max(self, per_token: Tensor) -> Tensor:
        """Return each row's maximum over its trained tokens."""
        lowest = per_token.new_full((len(self.counts),), -torch.inf)
        return lowest.scatter_reduce(
            0, self._row_index, per_token.where(self.mask, -torch.inf), "amax"
        )

    def spread(self, per_row: Tensor) -> Tensor:
        """Repeat each row's value for all of its tokens."""
        return per_row[self._row_index]


def aggregate(
    per_token: Tensor,
    rows: Rows,
    totals: Totals,
    mode: str,
    scale_factor: float | None = None,
) -> Tensor:
    """Return these rows' part of the mini-batch's loss.

    The parts have the same sum however the rows were split.
    """
    if mode == "token-mean":
        return rows.sum(per_token).sum() / max(totals.tokens, 1)
    per_row = rows.mean(per_token) if mode == "seq-mean-token-mean" else rows.sum(per_token)
    divisor = scale_factor if scale_factor and mode == "seq-mean-token-sum-norm" else 1
    return per_row.sum() / (max(totals.rows, 1) * divisor)
