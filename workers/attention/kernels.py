"""Attention over a packed sequence: one attention function for transformers, with three kernels behind it."""

import functools
import importlib.util
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from config.errors import first_line
from config.log import log
from workers.attention import short
from workers.attention.ulysses import ulysses_attention
from workers.batching.packing import Segments

# transformers gives special treatment to names that contain "flash", "sdpa" or "flex_attention".
PACKED_ATTENTION = "tandem_packed"
VARLEN_SUPPORTS_GQA = "enable_gqa" in inspect.signature(varlen_attn).parameters
"""Whether `varlen_attn` has grouped-query attention. torch 2.11, on which `benchmarks.gpu_check` may run, lacks it."""
# The largest relative error that a kernel may have in its probe. Rounding to bf16 explains about 1%.
PROBE_TOLERANCE = 0.05
Kernel = Callable[[Tensor, Tensor, Tensor, Segments, float | None, int | None], Tensor]
"""A kernel takes (query, key, value, segments, softmax scale, sliding window) and returns the attention output.

Tensors are [tokens, heads, head size], and keys and values are already gathered by `segments.key_index`. The causal
mask is aligned to the bottom right, as in FlashAttention.
"""


class CannotPackError(Exception):
    """The model's attention needs a feature that packed attention lacks."""


def flash_attn_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """Attend with the variable-length kernel of the flash-attn package."""
    from flash_attn import flash_attn_varlen_func

    window_size = (window - 1, 0) if window else (-1, -1)
    return flash_attn_varlen_func(
        query, key, value, *_offsets(segments), softmax_scale=scale, causal=True, window_size=window_size
    )


def varlen_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """Attend with torch's own variable-length kernel, which runs only on a GPU."""
    window_size = (window - 1 if window else -1, 0)
    if not VARLEN_SUPPORTS_GQA:
        key, value = _repeat_kv(query, key, value)
    options: dict[str, Any] = {"enable_gqa": True} if VARLEN_SUPPORTS_GQA else {}
    output: Any = varlen_attn(query, key, value, *_offsets(segments), scale=scale, window_size=window_size, **options)
    return output


def sdpa_kernel(
    query: Tensor, key: Tensor, value: Tensor, segments: Segments, scale: float | None, window: int | None
) -> Tensor:
    """Attend to one segment at a time with SDPA. This works everywhere, and is the other kernels' reference."""
    if query.is_cuda:  # With grouped heads and a mask, CUDA would fall back to a kernel of quadratic memory.
        key, value = _repeat_kv(query, key, value)
    outputs = []
    # `split` has one cheap backward pass, whereas each slice would allocate a gradient of the full size.
    parts = query.split(segments.query_lengths), key.split(segments.key_lengths), value.split(segments.key_lengths)
    for q, k, v in zip(*parts, strict=True):
        if query.is_cpu and query.dtype == torch.bfloat16 and len(q) * len(k) <= short.MAX_SCORES:
            outputs.append(short.short_attention(q, k, v, _causal_bias(len(q), len(k), window), scale))
            continue
        # SDPA aligns its built-in causal mask to the top left, which is right only for a square without a window.
        is_plain_causal = len(q) == len(k) and (not window or len(k) <= window)
        mask = None if is_plain_causal else _causal_mask(len(q), len(k), window, query.device)
        q, k, v = (part.transpose(0, 1)[None] for part in (q, k, v))
        output = scaled_dot_product_attention(q, k, v, mask, is_causal=mask is None, scale=scale, enable_gqa=True)
        outputs.append(output[0].transpose(0, 1))
    return torch.cat(outputs)


def _repeat_kv(query: Tensor, *kv: Tensor) -> list[Tensor]:
    """Repeat the key and value heads, so that each query head has its own."""
    return [heads.repeat_interleave(query.shape[1] // heads.shape[1], dim=1) for heads in kv]


def _offsets(segments: Segments) -> tuple[Tensor, Tensor, int, int]:
    """Return FlashAttention's cu_seqlens_q, cu_seqlens_k, max_seqlen_q and max_seqlen_k."""
    return segments.query_offsets, segments.key_offsets, max(segments.query_lengths), max(segments.key_lengths)


def _causal_mask(queries: int, keys: int, window: int | None, device: torch.device) -> Tensor:
    mask = torch.ones(queries, keys, dtype=torch.bool, device=device).tril_(keys - queries)
    return mask.triu_(keys - queries - window + 1) if window else mask


@functools.lru_cache(maxsize=32)  # Every layer asks for the same biases.
def _causal_bias(queries: int, keys: int, window: int | None) -> Tensor:
    return torch.where(_causal_mask(queries, keys, window, torch.device("cpu")), 0.0, -torch.inf)


def choose_kernel(device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    """Return the fastest kernel that gives correct results for this device, dtype and head size."""
    if device.type != "cuda" or dtype == torch.float32:
        return sdpa_kernel
    kernels = [flash_attn_kernel, varlen_kernel] if importlib.util.find_spec("flash_attn") else [varlen_kernel]
    return first_working_kernel(kernels, device, dtype, head_size)


def first_working_kernel(kernels: Sequence[Kernel], device: torch.device, dtype: torch.dtype, head_size: int) -> Kernel:
    """Return the first kernel whose output and gradients match SDPA in fp32 on the CPU, or else the SDPA kernel."""
    for kernel in kernels:
        try:
            for window in (None, 3):
                actual = _output_and_gradients(kernel, device, dtype, head_size, window)
                expected = _output_and_gradients(sdpa_kernel, torch.device("cpu"), torch.float32, head_size, window)
                for name, tensor in expected.items():
                    error = float((actual[name] - tensor).norm() / tensor.norm())
                    if not error < PROBE_TOLERANCE:  # Written this way, NaN fails too.
                        raise ValueError(f"its {name} is off by {error:.0%}")
            return kernel
        except Exception as failure:  # A broken wheel, an old GPU and an odd head size each raise something else.
            log.warning("%s is not used, as it failed its probe: %s", kernel.__name__, first_line(failure))
    return sdpa_kernel


def _output_and_gradients(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, window: int | None
) -> dict[str, Tensor]:
    """Run a kernel forward and backward on a small fixed example, and return the results by name."""
    segments = Segments([5, 4], [np.arange(5), np.arange(9)], device)
    rng = torch.Generator().manual_seed(0)
    shapes = [(9, 4, head_size), (14, 2, head_size), (14, 2, head_size)]
    query, key, value = (torch.randn(shape, generator=rng).to(device, dtype).requires_grad_() for shape in shapes)
    output = kernel(query, key, value, segments, None, window)
    grad_output = torch.randn(output.shape, generator=rng).to(device, dtype)
    results = output.detach(), *torch.autograd.grad(output, [query, key, value], grad_output)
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
    """Attend over a packed sequence, with the signature of an attention function of transformers.

    `segments` and `kernel` arrive as keyword arguments of the model's forward pass.
    """
    if segments is None:
        raise CannotPackError("its layers do not hand arguments on to their attention")
    if attention_mask is not None or options.get("dropout") or options.get("is_causal") is False:
        raise CannotPackError("its attention has a mask or dropout of its own")
    for name in ("softcap", "s_aux", "position_bias", "alibi"):
        if options.get(name) is not None:
            raise CannotPackError(f"its attention takes {name}")
    window = options["sliding_window"] if "sliding_window" in options else _window_in_config(module)
    query, key, value = (heads[0].transpose(0, 1) for heads in (query, key, value))

    def attend(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        key, value = key.index_select(0, segments.key_index), value.index_select(0, segments.key_index)
        return kernel(query, key, value, segments, scaling, window)

    if segments.group is None:
        return attend(query, key, value)[None], None
    return ulysses_attention(attend, query, key, value, segments)[None], None


def _window_in_config(module: Any) -> int | None:
    """Return the layer's sliding window, for models that pass it to their attention only through the mask.

    A stray `sliding_window` in config.json is ignored unless the model's config class declares it.
    """
    config = module.config
    if layer_types := getattr(config, "layer_types", None):
        return config.sliding_window if layer_types[module.layer_idx] == "sliding_attention" else None
    return config.sliding_window if hasattr(type(config), "sliding_window") else None


AttentionInterface.register(PACKED_ATTENTION, packed_attention)
