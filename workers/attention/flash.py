"""The fused attention kernels for GPUs: FlashAttention 2, 3 and 4, and torch's own.

FlashAttention 3 and 4 use instructions that only Hopper and Blackwell GPUs have. None of the four
gives attention sinks a gradient, so `_attend` adds them to the kernel's output.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn

from workers.attention.kernels import Scores, repeat_kv
from workers.batching.packing import Segments

# torch 2.11, on which `benchmarks.gpu_check` may run, has no grouped-query attention there.
VARLEN_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters


def flash_attn_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn package."""
    from flash_attn import flash_attn_varlen_func

    kernel = functools.partial(flash_attn_varlen_func, **_flash_options(segments, scores, -1))
    return _attend(kernel, query, key, value, scores, return_attn_probs=True)


def flash_attn_3_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn-3 package."""
    from flash_attn_interface import flash_attn_varlen_func

    kernel = functools.partial(flash_attn_varlen_func, **_flash_options(segments, scores, -1))
    return _attend(kernel, query, key, value, scores, return_attn_probs=True)


def flash_attn_4_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn-4 package."""
    from flash_attn.cute import flash_attn_varlen_func

    kernel = functools.partial(flash_attn_varlen_func, **_flash_options(segments, scores, None))
    return _attend(kernel, query, key, value, scores, return_lse=True)


def varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with torch's own variable-length kernel."""
    kernel = functools.partial(
        varlen_attn,
        cu_seq_q=segments.query_offsets,
        cu_seq_k=segments.key_offsets,
        max_q=max(segments.query_lengths),
        max_k=max(segments.key_lengths),
        scale=scores.scale,
        window_size=(scores.window - 1 if scores.window else -1, 0),
    )
    if VARLEN_SUPPORTS_GQA:
        kernel = functools.partial(kernel, enable_gqa=True)
    else:
        key, value = repeat_kv(query, key, value)
    return _attend(kernel, query, key, value, scores, return_aux=AuxRequest(lse=True))


def _flash_options(segments: Segments, scores: Scores, no_window: int | None) -> dict[str, Any]:
    """Return FlashAttention's arguments by name, as their order differs between its releases."""
    return {
        "cu_seqlens_q": segments.query_offsets,
        "cu_seqlens_k": segments.key_offsets,
        "max_seqlen_q": max(segments.query_lengths),
        "max_seqlen_k": max(segments.key_lengths),
        "softmax_scale": scores.scale,
        "causal": True,
        "window_size": (scores.window - 1, 0) if scores.window else (no_window, no_window),
    }


def _attend(
    kernel: Callable[..., Any],
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scores: Scores,
    **asks_for_log_sum_exp: Any,
) -> Tensor:
    """Run a kernel. With sinks, the result is its output times `sigmoid(log_sum_exp - sink)`.

    The kernels give no gradient for their log-sum-exp, which is [heads, tokens]. The mean of a
    query's scores under fixed attention weights has the same gradient, and attending with the keys
    as values computes it.
    """
    if scores.sinks is None:
        return _output(kernel(query, key, value))
    output, log_sum_exp, *_ = kernel(query, key, value, **asks_for_log_sum_exp)
    log_sum_exp = log_sum_exp.detach().T
    if torch.is_grad_enabled():
        mean_key = _output(kernel(query.detach(), key.detach(), key))
        scale = scores.scale or query.shape[-1] ** -0.5
        mean_score = (query.float() * mean_key.float()).sum(-1) * scale
        log_sum_exp = log_sum_exp + (mean_score - mean_score.detach())
    return output * (log_sum_exp - scores.sinks.float()).sigmoid().to(output.dtype)[..., None]


def _output(result: Any) -> Tensor:
    """Drop the log-sum-exp, which some releases return unasked."""
    return result[0] if isinstance(result, tuple) else result
