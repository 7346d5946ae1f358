"""Attention on a CPU in fp32, in which the responses of a group read their prompt's keys together.

Each segment attends to itself, all segments with one context attend to it in one call, and the two
results are merged by their log-sum-exps. So no key is copied for each response, and no mask is
built.
"""

from typing import Any

import torch
from torch import Tensor

from workers.batching.packing import Segments

aten: Any = torch.ops.aten


def shared_context_attention(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None
) -> Tensor:
    """Attend causally. Tensors are [tokens, heads, head size], with each key and value once."""
    return _Attention.apply(query, key, value, segments, scale)


def _by_head(*tensors: Tensor) -> list[Tensor]:
    """Return views in the kernel's layout, [1, heads, tokens, ...]."""
    return [tensor.transpose(0, 1)[None] for tensor in tensors]


def _attend(
    query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float | None
) -> list[Tensor]:
    """Return the output and the log-sum-exp of the scores."""
    results = aten._scaled_dot_product_flash_attention_for_cpu(
        *_by_head(query, key, value), 0, is_causal, scale=scale
    )
    return [result[0].transpose(0, 1) for result in results]


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None
    ) -> Tensor:
        own = zip(
            *(tensor.split(segments.query_lengths) for tensor in (query, key, value)), strict=True
        )
        output, log_sum_exp = map(
            torch.cat, zip(*(_attend(q, k, v, True, scale) for q, k, v in own), strict=True)
        )
        for rows, context in segments.shared_contexts:
            more, its_log_sum_exp = _attend(query[rows], key[context], value[context], False, scale)
            output[rows].lerp_(more, (its_log_sum_exp - log_sum_exp[rows]).sigmoid_()[..., None])
            log_sum_exp[rows] = log_sum_exp[rows].logaddexp(its_log_sum_exp)
        ctx.save_for_backward(query, key, value, output, log_sum_exp)
        ctx.segments, ctx.scale = segments, scale
        return output

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        """Given the merged output and log-sum-exp, the kernel's backward pass gives each part's
        exact gradient."""
        query, key, value, output, log_sum_exp = ctx.saved_tensors
        # The kernel gives whole key heads to its threads, and would leave some idle with so few.
        key_heads = key.shape[1]
        key, value = (
            heads.repeat_interleave(query.shape[1] // key_heads, dim=1) for heads in (key, value)
        )
        tensors = grads[0].contiguous(), query, key, value, output, log_sum_exp

        def gradients(*parts: Tensor, is_causal: bool) -> list[Tensor]:
            backward = aten._scaled_dot_product_flash_attention_for_cpu_backward
            return [
                grad[0].transpose(0, 1)
                for grad in backward(*_by_head(*parts), 0, is_causal, scale=ctx.scale)
            ]

        own = zip(*(tensor.split(ctx.segments.query_lengths) for tensor in tensors), strict=True)
        totals = list(
            map(torch.cat, zip(*(gradients(*parts, is_causal=True) for parts in own), strict=True))
        )
        for rows, context in ctx.segments.shared_contexts:
            parts = (
                tensors[0][rows],
                query[rows],
                key[context],
                value[context],
                output[rows],
                log_sum_exp[rows],
            )
            grad_query, *grads_of_context = gradients(*parts, is_causal=False)
            totals[0][rows] += grad_query
            for total, grad in zip(totals[1:], grads_of_context, strict=True):
                total.index_add_(0, context, grad)
        return (
            totals[0],
            *(total.unflatten(1, (key_heads, -1)).sum(2) for total in totals[1:]),
            None,
            None,
        )
