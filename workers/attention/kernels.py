"""Attention over a packed sequence: the function that transformers calls, and its SDPA kernel."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from rollout.transfer import to_device
from workers.attention import short
from workers.attention.shared_context import SharedContextAttention
from workers.attention.ulysses import local_heads, on_full_sequence
from workers.batching.packing import Segments

# transformers gives special treatment to names that contain "flash", "sdpa" or "flex_attention".
PACKED_ATTENTION = "tandem_packed"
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


def sdpa_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Attend to one segment at a time. This works everywhere, and is the others' reference."""
    # `split` has one cheap backward pass, whereas each slice would allocate a gradient of the full
    # size.
    parts = zip(
        query.split(segments.query_lengths),
        key.split(segments.key_lengths),
        value.split(segments.key_lengths),
        strict=True,
    )
    return torch.cat([_attend_causally(q, k, v, scores) for q, k, v in parts])


def _attend_causally(query: Tensor, key: Tensor, value: Tensor, scores: Scores) -> Tensor:
    """Attend within one segment, with the cheapest form of its mask."""
    scale, window, sinks = scores
    if sinks is not None:
        # A sink is one more key and value of zero, whose score comes from the bias.
        mask = _causal_mask(len(query), len(key), window, query.device)
        bias = torch.where(mask, 0.0, -torch.inf).to(key.dtype).expand(len(sinks), -1, -1)
        sink_scores = sinks.to(key.dtype)[:, None, None].expand(-1, len(query), 1)
        key, value = (pad(heads, (0, 0, 0, 0, 0, 1)) for heads in (key, value))
        return _sdpa(query, key, value, torch.cat([bias, sink_scores], dim=-1)[None], scale)
    if query.is_cpu and query.dtype == torch.bfloat16 and len(query) * len(key) <= short.MAX_SCORES:
        bias = _causal_bias(len(query), len(key), window)
        return short.short_attention(query, key, value, bias, scale)
    # SDPA aligns its built-in causal mask to the top left, which is right only for a square
    # without a window.
    if len(query) == len(key) and len(key) <= (window or math.inf):
        return _sdpa(query, key, value, None, scale)
    return _sdpa(query, key, value, _causal_mask(len(query), len(key), window, query.device), scale)


def _sdpa(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, scale: float | None
) -> Tensor:
    """Attend within one segment. Without a mask, attention is causal."""
    # With grouped heads and a mask, CUDA would fall back to a kernel of quadratic memory.
    if query.is_cuda:
        key, value = repeat_kv(query, key, value)
    q, k, v = (part.transpose(0, 1)[None] for part in (query, key, value))
    output = scaled_dot_product_attention(
        q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True
    )
    return output[0].transpose(0, 1)


def _with_bidirectional_images(
    output: Tensor, query: Tensor, key: Tensor, value: Tensor, segments: Segments, scores: Scores
) -> Tensor:
    """Redo the output at each image, so that its tokens also see the rest of that image."""
    for span in segments.image_spans:
        seen = next(keys for keys in segments.keys if keys[-1] >= span.start)
        index = to_device(seen[seen < span.stop], query.device)
        mask = torch.ones(len(span), len(index), dtype=torch.bool, device=query.device)
        if scores.window:
            mask.triu_(len(index) - len(span) - scores.window + 1)
        image = _sdpa(query[span.start : span.stop], key[index], value[index], mask, scores.scale)
        output = output.slice_scatter(image, 0, span.start, span.stop)
    return output


def repeat_kv(query: Tensor, *kv: Tensor) -> list[Tensor]:
    """Repeat the key and value heads, so that each query head has its own."""
    return [heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in kv]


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
            output = SharedContextAttention.apply(query, key, value, segments, scores.scale)
        else:
            keys, values = (heads.index_select(0, segments.key_index) for heads in (key, value))
            output = kernel(query, keys, values, segments, scores)
        if bidirectional_images:
            return _with_bidirectional_images(output, query, key, value, segments, scores)
        return output

    ranks = 1 if segments.group is None else dist.get_world_size(segments.group)
    # Key and value heads are repeated until they divide evenly among the sequence's ranks.
    if (copies := ranks // math.gcd(ranks, key.shape[1])) > 1:
        key, value = (heads.repeat_interleave(copies, dim=1) for heads in (key, value))
    return on_full_sequence(attend, segments, query, key, value)[None], None


def _can_share_contexts(query: Tensor, value: Tensor, segments: Segments, scores: Scores) -> bool:
    return (
        scores.sinks is None
        and max(segments.key_lengths) <= (scores.window or math.inf)
        and query.is_cpu
        and query.dtype == torch.float32
        and query.shape[-1] == value.shape[-1]
    )


def _window_in_config(module: Any) -> int | None:
    """Return the layer's sliding window, for models that express it only in the mask.

    A stray `sliding_window` in config.json is ignored unless the model's config class declares it.
    """
    config = module.config
    if layer_types := getattr(config, "layer_types", None):
        slides = layer_types[module.layer_idx] == "sliding_attention"
        return config.sliding_window if slides else None
    return config.sliding_window if hasattr(type(config), "sliding_window") else None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
