"""Attention on one short segment as plain matrix products, several times faster on a CPU than SDPA in bf16."""

from typing import Any

import torch
from torch import Tensor

# Queries times keys. The probabilities are kept for the backward pass, so longer segments are left to SDPA.
LARGEST = 2**20


def short_attention(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None) -> Tensor:
    """All as [tokens, heads, size]. `bias` is added to each head's scores."""
    # The heads that share a key head become further queries of it.
    grouped = query.transpose(0, 1).reshape(key.shape[1], -1, query.shape[2])
    key, value = (heads.transpose(0, 1).contiguous() for heads in (key, value))
    output = _Attention.apply(grouped, key, value, bias, scale or query.shape[2] ** -0.5)
    return output.view(query.shape[1], len(query), -1).transpose(0, 1)


def _product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Of bf16 factors, at bf16's speed. Some models' scores are in the thousands, which bf16 would round away."""
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    before, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        return torch.bmm(left.float(), right.float())
    finally:
        settings.fp32_precision = before


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float) -> Tensor:
        scores = _product_in_fp32(query, key.mT)
        by_head = scores.view(-1, *bias.shape)
        torch.add(bias, by_head, alpha=scale, out=by_head)
        weights = scores.softmax(-1).to(query.dtype)
        ctx.save_for_backward(query, key, value, weights)
        ctx.scale = scale
        return torch.bmm(weights, value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        by_output = grads[0].contiguous()
        by_scores = torch._softmax_backward_data(torch.bmm(by_output, value.mT), weights, -1, weights.dtype)
        by_query, by_key = torch.bmm(by_scores, key), torch.bmm(by_scores.mT, query)
        return by_query.mul_(ctx.scale), by_key.mul_(ctx.scale), torch.bmm(weights.mT, by_output), None, None
