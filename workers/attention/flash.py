"""Attention with FlashAttention 3 and 4, which use the instructions that only Hopper and Blackwell
GPUs have."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from workers.attention import sinks
from workers.attention.kernels import Scores
from workers.batching.packing import Segments


def flash_attn_3_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn-3 package."""
    from flash_attn_interface import flash_attn_varlen_func

    return _attend(
        flash_attn_varlen_func, query, key, value, segments, scores, -1, "return_attn_probs"
    )


def flash_attn_4_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn-4 package."""
    from flash_attn.cute import flash_attn_varlen_func

    return _attend(flash_attn_varlen_func, query, key, value, segments, scores, None, "return_lse")


def _attend(
    function: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    segments: Segments,
    scores: Scores,
    no_window: int | None,
    log_sum_exp_flag: str,
) -> Tensor:
    """Call either kernel.

    The options go by name, because their order differs between the releases.
    """
    options = {
        "cu_seqlens_q": segments.query_offsets,
        "cu_seqlens_k": segments.key_offsets,
        "max_seqlen_q": max(segments.query_lengths),
        "max_seqlen_k": max(segments.key_lengths),
        "softmax_scale": scores.scale,
        "causal": True,
        "window_size": (scores.window - 1, 0) if scores.window else (no_window, no_window),
    }

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        result = function(query, key, value, **options)
        # Some releases add the log-sum-exp unasked.
        return result[0] if isinstance(result, tuple) else result

    if scores.sinks is None:
        return attend(query, key, value)
    # FlashAttention 4 takes sinks itself, but gives them no gradient.
    output, log_sum_exp = function(query, key, value, **options, **{log_sum_exp_flag: True})
    return sinks.rescaled(output, log_sum_exp, attend, query, key, scores.sinks, scores.scale)
