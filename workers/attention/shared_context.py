"""Attention on a CPU in fp32, in which the responses of a group read their prompt's keys together.

Each segment attends to itself, all segments with one context attend to it in one call, and the two
results are merged by their log-sum-exps. So no key is copied for each response, and no mask is
built.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from workers.batching.packing import Segments

aten: Any = torch.ops.aten


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """Return views in the kernel's layout, [1, heads, tokens, ...]."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, is_causal: bool = True
) -> list[Tensor]:
    """Return the output and the log-sum-exp of the scores."""
    results = aten._scaled_dot_product_flash_attention_for_cpu(
        *_by_head(query, key, value), 0, is_causal, scale=scale
    )
    return [result[0].transpose(0, 1) for result in results]


def _on_each_segment(
    function: Callable[..., list[Tensor]], tensors: Sequence[Tensor], segments: Segments
) -> list[Tensor]:
    """Call the function on each segment's part of the tensors, and concatenate each result."""
    parts = zip(*(tensor.split(segments.query_lengths) for tensor in tensors), strict=True)
    results = [function(*part) for part in parts]
    return [torch.cat(result) for result in zip(*results, strict=True)]


class SharedContextAttention(torch.autograd.Function):
    """Causal attention on [tokens, heads, head size], with each key and value once."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None
    ) -> Tensor:
        output, log_sum_exp = _on_each_segment(
            lambda q, k, v: _attend(q, k, v, scale), (query, key, value), segments
        )
        for rows, context in segments.shared_contexts:
            more, its_log_sum_exp = _attend(query[rows], key[context], value[context], scale, False)
            output[rows].lerp_(more, (its_log_sum_exp - log_sum_exp[rows]).sigmoid_()[..., None])
            log_sum_exp[rows] = log_sum_exp[rows].logaddexp(its_log_sum_exp)
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.segments, ctx.scale = segments, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Run the kernel's backward pass on each part, which the merged results make exact."""
        query, key, value, output, log_sum_exp = ctx.saved_tensors
        # The kernel gives whole key heads to its threads, and would leave some idle with so few.
        key_heads = key.shape[1]
        key, value = (
            heads.repeat_interleave(query.shape[1] // key_heads, dim=1) for heads in (key, value)
        )
        tensors = grads[0].contiguous(), query, key, value, output, log_sum_exp

        def gradients(*parts: Tensor, is_causal: bool = True) -> list[Tensor]:
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return [
                grad[0].transpose(0, 1)
                for grad in backward(*_by_head(*parts), 0, is_causal, scale=ctx.scale)
            ]

        grad_query, grad_key, grad_value = _on_each_segment(gradients, tensors, ctx.segments)
        for rows, context in ctx.segments.shared_contexts:
            inputs = tensors[0][rows], query[rows], key[context], value[context]
            more = gradients(*inputs, output[rows], log_sum_exp[rows], is_causal=False)
            grad_query[rows] += more[0]
            grad_key.index_add_(0, context, more[1])
            grad_value.index_add_(0, context, more[2])
        by_key_head = [grad.unflatten(1, (key_heads, -1)).sum(2) for grad in (grad_key, grad_value)]
        return grad_query, *by_key_head, None, None
