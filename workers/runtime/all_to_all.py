"""An all-to-all with a gradient, for sequence and expert parallelism."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


class AllToAll(torch.autograd.Function):
    """Send `sent[i]` rows to rank i, and take `received[i]` from it. None means equal parts.

    The backward pass sends the gradients the other way.
    """

    @staticmethod
    def forward(
        ctx: Any, rows: Tensor, sent: list[int] | None, received: list[int] | None, group: Any
    ) -> Tensor:
        ctx.way_back = received, sent, group
        arrived = rows.new_empty(sum(received) if received else len(rows), *rows.shape[1:])
        dist.all_to_all_single(arrived, rows.contiguous(), received, sent, group=group)
        return arrived

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None, None]:
        return AllToAll.apply(grads[0], *ctx.way_back), None, None, None
