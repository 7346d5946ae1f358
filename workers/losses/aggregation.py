"""Turn losses per token into one number, with denominators from the whole mini-batch."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollout.batch import Batch
from rollout.transfer import to_device


@dataclass(frozen=True)
class Totals:
    """Of a mini-batch, before it is split and before any row is skipped."""

    tokens: int
    rows: int


class Rows:
    """The row structure of flat tensors that hold one value per response token."""

    def __init__(self, batch: Batch, device: torch.device) -> None:
        self.mask = to_device(batch.mask, device)
        self.counts = to_device(batch.row_sums(batch.mask), device, torch.int64)
        self._row_of = to_device(batch.spread(np.arange(len(batch))), device)

    def sum(self, per_token: Tensor) -> Tensor:
        """Per row, over its trained tokens."""
        return per_token.new_zeros(len(self.counts)).index_add(0, self._row_of, per_token.where(self.mask, 0))

    def mean(self, per_token: Tensor) -> Tensor:
        return self.sum(per_token) / (self.counts.to(per_token.dtype) + 1e-8)

    def max(self, per_token: Tensor) -> Tensor:
        lowest = per_token.new_full((len(self.counts),), -torch.inf)
        return lowest.scatter_reduce(0, self._row_of, per_token.where(self.mask, -torch.inf), "amax")

    def spread(self, per_row: Tensor) -> Tensor:
        return per_row[self._row_of]


def aggregate(per_token: Tensor, rows: Rows, totals: Totals, mode: str, scale_factor: float | None = None) -> Tensor:
    """These rows' share of the mini-batch's loss. The shares add up to the same, however the rows were split."""
    if mode == "token-mean":
        return rows.sum(per_token).sum() / max(totals.tokens, 1)
    per_row = rows.mean(per_token) if mode == "seq-mean-token-mean" else rows.sum(per_token)
    divisor = (scale_factor or 1) if mode == "seq-mean-token-sum-norm" else 1
    return per_row.sum() / (max(totals.rows, 1) * divisor)
