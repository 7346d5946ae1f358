"""Attention over a packed sequence: one attention function for transformers, with three kernels
behind it."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention.varlen import AuxRequest, varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.transfer import to_device
from workers.attention import short, sinks
from workers.attention.shared_context import shared_context_attention
from workers.attention.ulysses import local_heads, ulysses_attention
from workers.batching.packing import Segments

# transformers gives special treatment to names that contain "flash", "sdpa" or "flex_attention".
PACKED_ATTENTION = "tandem_packed"
VARLEN_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
"""Whether `varlen_attn` has grouped-query attention. torch 2.11, on which `benchmarks.gpu_check`
may run, lacks it."""
# FlashAttention has no kernel for larger heads, such as those of Gemma 4's global layers.
LARGEST_FLASH_HEAD = 256


class Scores(NamedTuple):
    """What a layer does to its attention scores, apart from the causal mask."""

    scale: float | None = None
    window: int | None = None
    sinks: Tensor | None = None
    """A logit for each head, which joins the softmax but has no value."""


Kernel = Callable[[Tensor, Tensor, Tensor, Segments, Scores], Tensor]
"""A kernel takes (query, key, value, segments, scores) and returns the attention output.

Tensors are [tokens, heads, head size], and keys and values are already gathered by
`segments.key_index`. The causal mask is aligned to the bottom right, as in FlashAttention.
"""


class CannotPackError(Exception):
    """The model's attention needs a feature that packed attention lacks."""


def flash_attn_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn package."""
    from flash_attn import flash_attn_varlen_func

    window_size = (scores.window - 1, 0) if scores.window else (-1, -1)
    options = {"softmax_scale": scores.scale, "causal": True, "window_size": window_size}

    def attend(*heads: Tensor, **more: Any) -> Any:
        return flash_attn_varlen_func(*heads, *_offsets(segments), **options, **more)

    if scores.sinks is None:
        return attend(query, key, value)
    output, log_sum_exp, _ = attend(query, key, value, return_attn_probs=True)
    return sinks.rescaled(output, log_sum_exp, attend, query, key, scores.sinks, scores.scale)


def varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend with torch's own variable-length kernel, which runs only on a GPU."""
    if not VARLEN_SUPPORTS_GQA:
        key, value = _repeat_kv(query, key, value)
    options: dict[str, Any] = {
        "scale": scores.scale,
        "window_size": (scores.window - 1 if scores.window else -1, 0),
    }
    options |= {"enable_gqa": True} if VARLEN_SUPPORTS_GQA else {}

    def attend(
        query: Tensor, key: Tensor, value: Tensor, return_aux: AuxRequest | None = None
    ) -> Any:
        return varlen_attn(query, key, value, *_offsets(segments), return_aux=return_aux, **options)

    if scores.sinks is None:
        return attend(query, key, value)
    output, log_sum_exp = attend(query, key, value, return_aux=AuxRequest(lse=True))
    return sinks.rescaled(output, log_sum_exp, attend, query, key, scores.sinks, scores.scale)


def sdpa_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend to one segment at a time with SDPA.

    This works everywhere, and is the other kernels' reference.
    """
    outputs, window = [], scores.window
    may_be_short = query.is_cpu and query.dtype == torch.bfloat16 and scores.sinks is None
    # `split` has one cheap backward pass, whereas each slice would allocate a gradient of the full
    # size.
    parts = (
        query.split(segments.query_lengths),
        key.split(segments.key_lengths),
        value.split(segments.key_lengths),
    )
    for q, k, v in zip(*parts, strict=True):
        if may_be_short and len(q) * len(k) <= short.MAX_SCORES:
            outputs.append(
                short.short_attention(q, k, v, _causal_bias(len(q), len(k), window), scores.scale)
            )
            continue
        # SDPA aligns its built-in causal mask to the top left, which is right only for a square
        # without a window.
        is_plain_causal = (
            len(q) == len(k) and (not window or len(k) <= window) and scores.sinks is None
        )
        mask = None if is_plain_causal else _causal_mask(len(q), len(k), window, query.device)
        if mask is not None and scores.sinks is not None:
            k, v, mask = sinks.as_extra_key(k, v, mask, scores.sinks)
        outputs.append(_sdpa(q, k, v, mask, scores.scale))
    return torch.cat(outputs)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attend within one segment. Without a mask, attention is causal."""
    # With grouped heads and a mask, CUDA would fall back to a kernel of quadratic memory.
    if query.is_cuda:
        key, value = _repeat_kv(query, key, value)
    q, k, v = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _with_bidirectional_images(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Replace the causal output at each image by one in which its tokens also see the rest of that
    image."""
    for span in segments.image_spans:
        seen = next(keys for keys in segments.keys if keys[-1] >= span.start)
        index = to_device(seen[seen < span.stop], query.device)
        mask = torch.ones(len(span), len(index), dtype=torch.bool, device=query.device)
        if scores.window:
            mask.triu_(len(index) - len(span) - scores.window + 1)
        image = _sdpa(query[span.start : span.stop], key[index], value[index], mask, scores.scale)
        output = output.slice_scatter(image, 0, span.start, span.stop)
    return output


def _repeat_kv(query: Tensor, *kv: Tensor) -> list[Tensor]:
    """Repeat the key and value heads, so that each query head has its own."""
    return [heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in kv]


def _offsets(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    """Return FlashAttention's cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k."""
    return (
        segments.query_offsets,
        segments.key_offsets,
        max(segments.query_lengths),
        max(segments.key_lengths),
    )


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return mask.triu_(keys - queries - window + 1) if window else mask


@functools.lru_cache(maxsize=32)  # Every layer asks for the same biases.
def _causal_bias(queries: int, keys: int, window: int | None) -> Tensor:
    return torch.where(_causal_mask(queries, keys, window, torch.device("cpu")), 0.0, -torch.inf)


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    segments: Segments | None = None,
    kernel: Kernel = sdpa_kernel,
    bidirectional_images: bool = False,
    **options: Any,
) -> tuple[Tensor, None]:
    """Attend over a packed sequence, with the signature of an attention function of transformers.

    `segments` and `kernel` arrive as keyword arguments of the model's forward pass.
    """
    if segments is None:
        raise CannotPackError("its layers do not hand arguments on to their attention")
    if attention_mask is not None or options.get("dropout") or options.get("is_causal") is False:
        raise CannotPackError("its attention has a mask or dropout of its own")
    for name in ("softcap", "position_bias", "alibi"):
        if options.get(name) is not None:
            raise CannotPackError(f"its attention takes {name}")
    window = options["sliding_window"] if "sliding_window" in options else _window_in_config(module)
    scores = Scores(scaling, window, local_heads(options.get("s_aux"), segments))
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))
    if query.shape[-1] > LARGEST_FLASH_HEAD:
        kernel = sdpa_kernel

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if kernel is sdpa_kernel and _can_share_contexts(query, value, segments, scores):
            output = shared_context_attention(query, key, value, segments, scores.scale)
        else:
            gathered = (
                key.index_select(0, segments.key_index),
                value.index_select(0, segments.key_index),
            )
            output = kernel(query, *gathered, segments, scores)
        return (
            _with_bidirectional_images(output, query, key, value, segments, scores)
            if bidirectional_images
            else output
        )

    if segments.group is None:
        return attend(query, key, value)[None], None
    return ulysses_attention(attend, query, key, value, segments)[None], None


def _can_share_contexts(query: Tensor, value: Tensor, segments: Segments, scores: Scores) -> bool:
    is_plain = scores.sinks is None and (
        not scores.window or max(segments.key_lengths) <= scores.window
    )
    return (
        is_plain
        and query.is_cpu
        and query.dtype == torch.float32
        and query.shape[-1] == value.shape[-1]
    )


def _window_in_config(module: Any) -> int | None:
    """Return the layer's sliding window, for models that pass it to their attention only through
    the mask.

    A stray `sliding_window` in config.json is ignored unless the model's config class declares it.
    """
    config = module.config
    if layer_types := getattr(config, "layer_types", None):
        return (
            config.sliding_window if layer_types[module.layer_idx] == "sliding_attention" else None
        )
    return config.sliding_window if hasattr(type(config), "sliding_window") else None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
