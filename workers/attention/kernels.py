"""Attention over packed segments: one function for transformers, with three kernels behind it."""

import functools
import importlib.util
import inspect
import logging
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from config.errors import first_line
from workers.attention import short
from workers.attention.ulysses import across_ranks
from workers.batching.packing import Segments

log = logging.getLogger("tandem")
# transformers gives special treatment to names that contain "flash", "sdpa" or "flex_attention".
PACKED_ATTENTION = "tandem_packed"
VARLEN_GROUPS_HEADS = "enable_gqa" in inspect.signature(varlen_attn).parameters
"""It does not in torch 2.11, on which `benchmarks.gpu_check` may run."""
# As a share of the norm. Rounding to bf16 explains about 1%.
PROBE_TOLERANCE = 0.05
Kernel = Callable[[Tensor, Tensor, Tensor, Segments, float | None, int | None], Tensor]
"""Query, gathered key and value as [tokens, heads, size]; the scale; the window. Causal from the bottom right."""


class CannotPackError(Exception):
    """The model asks its attention for something that packed segments do not offer."""


def flash_attn_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    from flash_attn import flash_attn_varlen_func

    window_size = (window - 1, 0) if window else (-1, -1)
    return flash_attn_varlen_func(
        query, key, value, *_offsets(segments), softmax_scale=scale, causal=True, window_size=window_size
    )


def varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    window_size = (window - 1 if window else -1, 0)
    if not VARLEN_GROUPS_HEADS:
        key, value = _one_per_query_head(query, key, value)
    options: dict[str, Any] = {"enable_gqa": True} if VARLEN_GROUPS_HEADS else {}
    output: Any = varlen_attn(query, key, value, *_offsets(segments), scale=scale, window_size=window_size, **options)
    return output


def sdpa_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    if query.is_cuda:  # With grouped heads and a mask, CUDA would fall back to a kernel of quadratic memory.
        key, value = _one_per_query_head(query, key, value)
    outputs = []
    # `split` has one cheap backward pass, where each slice would have its own of full size.
    parts = query.split(segments.query_lengths), key.split(segments.key_lengths), value.split(segments.key_lengths)
    for own in zip(*parts, strict=True):
        shape = len(own[0]), len(own[1])
        if query.is_cpu and query.dtype == torch.bfloat16 and shape[0] * shape[1] <= short.LARGEST:
            outputs.append(short.short_attention(*own, _bias(*shape, window), scale))
            continue
        # SDPA's own causal mask starts at the top left, so it serves only a square.
        is_plain = shape[0] == shape[1] <= (window or shape[1])
        mask = None if is_plain else _mask(*shape, window, query.device)
        q, k, v = (part.transpose(0, 1)[None] for part in own)
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _one_per_query_head(query: Tensor, *shared: Tensor) -> list[Tensor]:
    return [heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in shared]


def _offsets(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    return segments.query_offsets, segments.key_offsets, max(segments.query_lengths), max(segments.key_lengths)


def _mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return mask.triu_(keys - queries - window + 1) if window else mask


@functools.lru_cache(maxsize=32)  # Every layer asks for the same ones.
def _bias(queries: int, keys: int, window: int | None) -> Tensor:
    return torch.where(_mask(queries, keys, window, torch.device("cpu")), 0.0, -torch.inf)


def choose_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    """The fastest kernel that gives the right answer here."""
    if device.type != "cuda" or dtype == torch.float32:
        return sdpa_kernel
    installed = [flash_attn_kernel] if importlib.util.find_spec("flash_attn") else []
    return first_working([*installed, varlen_kernel], device, dtype, head_size)


def first_working(kernels: list[Kernel], device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    for kernel in kernels:
        try:
            for window in (None, 3):
                found = _trial(kernel, device, dtype, head_size, window)
                expected = _trial(sdpa_kernel, torch.device("cpu"), torch.float32, head_size, window)
                for name, tensor in expected.items():
                    if not (error := float((found[name] - tensor).norm() / tensor.norm())) < PROBE_TOLERANCE:
                        raise ValueError(f"its {name} is {error:.0%} wrong")
            return kernel
        except Exception as failure:  # A broken wheel, an old GPU and an odd head size each raise something else.
            log.warning("%s is not used, as it failed its probe: %s", kernel.__name__, first_line(failure))
    return sdpa_kernel


def _trial(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, window: int | None
) -> dict[str, Tensor]:
    segments = Segments([5, 4], [np.arange(5), np.arange(9)], device)
    random = torch.Generator().manual_seed(0)
    shapes = [(9, 4, head_size), (14, 2, head_size), (14, 2, head_size)]
    query, key, value = (torch.randn(shape, generator=random).to(device, dtype).requires_grad_() for shape in shapes)
    output = kernel(query, key, value, segments, None, window)
    upstream = torch.randn(output.shape, generator=random).to(device, dtype)
    results = output.detach(), *torch.autograd.grad(output, [query, key, value], upstream)
    names = "output", "gradient of the queries", "gradient of the keys", "gradient of the values"
    return {name: result.to("cpu", torch.float32) for name, result in zip(names, results, strict=True)}


def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    segments: Segments | None = None,
    kernel: Kernel = sdpa_kernel,
    **options: Any,
) -> tuple[Tensor, None]:
    if segments is None:
        raise CannotPackError("its layers do not hand arguments on to their attention")
    if attention_mask is not None or options.get("dropout") or options.get("is_causal") is False:
        raise CannotPackError("its attention has a mask or dropout of its own")
    if unknown := [name for name in ("softcap", "s_aux", "position_bias", "alibi") if options.get(name) is not None]:
        raise CannotPackError(f"its attention takes {unknown[0]}")
    window = options["sliding_window"] if "sliding_window" in options else _window_in_config(module)
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
        return kernel(query, key, value, segments, scaling, window)

    if segments.group is None:
        return attend(query, key, value)[None], None
    return across_ranks(attend, query, key, value, sum(segments.query_lengths), segments.group)[None], None


def _window_in_config(module: Any) -> int | None:
    """For models that put their window into the mask alone. A stray key in config.json means nothing to the rest."""
    config = module.config
    if layer_types := getattr(config, "layer_types", None):
        return config.sliding_window if layer_types[module.layer_idx] == "sliding_attention" else None
    return config.sliding_window if hasattr(type(config), "sliding_window") else None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
