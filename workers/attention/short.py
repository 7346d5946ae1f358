"""Attention on one short segment as plain matrix products, which in bf16 beat SDPA on a CPU."""

from typing import Any

import torch
from torch import Tensor

# The limit on queries times keys. The probabilities are kept for the backward pass, so longer
# segments go to SDPA.
MAX_SCORES = 2**20


def short_attention(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float | None
) -> Tensor:
    """Attend within one segment.

    Tensors are [tokens, heads, head size], and `bias` is added to each head's scores.
    """
    # Query heads that share a key head are stacked along the tokens, so one product serves them
    # all.
    grouped = query.transpose(0, 1).reshape(key.shape[1], -1, query.shape[2])
    key, value = (heads.transpose(0, 1).contiguous() for heads in (key, value))
    output = _Attention.apply(grouped, key, value, bias, scale or query.shape[2] ** -0.5)
    return output.view(query.shape[1], len(query), -1).transpose(0, 1)


def _product_in_fp32(left: Tensor, right: Tensor) -> Tensor:
    """Multiply bf16 matrices at bf16's speed, but return the result in fp32.

    Some models' attention scores are in the thousands, where bf16 would round their differences
    away.
    """
    settings: Any = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous, settings.fp32_precision = settings.fp32_precision, "bf16"
    try:
        return torch.bmm(left.float(), right.float())
    finally:
        settings.fp32_precision = previous


class _Attention(torch.autograd.Function):
    """Softmax attention on [heads, tokens, head size], in bf16 but for its fp32 scores."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, bias: Tensor, scale: float
    ) -> Tensor:
        scores = _product_in_fp32(query, key.mT)
        scores_per_head = scores.view(-1, *bias.shape)
        torch.add(bias, scores_per_head, alpha=scale, out=scores_per_head)
        weights = scores.softmax(-1).to(query.dtype)
        ctx.save_for_backward(query, key, value, weights)
        ctx.scale = scale
        return torch.bmm(weights, value)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, weights = ctx.saved_tensors
        grad_output = grads[0].contiguous()
        grad_weights = torch.bmm(grad_output, value.mT)
        grad_scores = torch._softmax_backward_data(grad_weights, weights, -1, weights.dtype)
        grad_query = torch.bmm(grad_scores, key).mul_(ctx.scale)
        grad_key = torch.bmm(grad_scores.mT, query).mul_(ctx.scale)
        return grad_query, grad_key, torch.bmm(weights.mT, grad_output), None, None
