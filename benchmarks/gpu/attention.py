"""Each attention kernel that is installed for this device, on long rows, beside SDPA in fp32."""

import functools
from typing import Any

import numpy as np
import torch
from torch import Tensor

from benchmarks.gpu import machine
from benchmarks.gpu.update import relative_distance
from workers.attention.choice import PROBE_TOLERANCE, choose_kernel, installed_kernels
from workers.attention.kernels import Kernel, Scores, sdpa_kernel
from workers.batching.packing import Segments

QUERY_HEADS, KEY_HEADS, HEAD_SIZE = 16, 4, 128


def check_attention(tokens: int) -> dict[str, Any]:
    """The probe at start-up has a few tokens.

    This has a prompt and two responses of about `tokens` each.
    """
    device = torch.device(machine.device())
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    lengths = [tokens - 3, tokens, tokens + 3]
    prompt, *responses = np.split(np.arange(sum(lengths)), np.cumsum(lengths[:-1]))
    segments = Segments(
        lengths, [prompt, *(np.concatenate([prompt, own]) for own in responses)], device
    )
    torch.manual_seed(0)
    query, grad_output = torch.randn(2, sum(lengths), QUERY_HEADS, HEAD_SIZE, device=device)
    key, value = torch.randn(2, sum(segments.key_lengths), KEY_HEADS, HEAD_SIZE, device=device)

    def results(kernel: Kernel, dtype: torch.dtype, window: int | None = None) -> dict[str, Tensor]:
        query_, key_, value_ = leaves = [
            heads.to(dtype).detach().requires_grad_() for heads in (query, key, value)
        ]
        output = kernel(query_, key_, value_, segments, Scores(None, window))
        gradients = torch.autograd.grad(output, leaves, grad_output.to(dtype))
        return {str(number): tensor for number, tensor in enumerate((output.detach(), *gradients))}

    exact = {window: results(sdpa_kernel, torch.float32, window) for window in (None, tokens // 4)}

    def error(kernel: Kernel, window: int | None) -> float:
        found = results(kernel, dtype, window)
        wanted = exact[window]
        return float(np.max([relative_distance(found, {name: wanted[name]}) for name in wanted]))

    figures: dict[str, Any] = {"chosen": _name(choose_kernel(device, dtype, HEAD_SIZE))}
    failures = []
    for kernel in [*installed_kernels(device), sdpa_kernel]:
        name = _name(kernel)
        try:
            figures[f"{name}_error"] = float(np.max([error(kernel, window) for window in exact]))
            seconds = machine.median_seconds(functools.partial(results, kernel, dtype))
        except Exception as failure:  # The other kernels may still work.
            failures.append(f"{name} raised {type(failure).__name__}: {failure}")
            continue
        figures[f"{name}_tokens_per_second"] = sum(lengths) / seconds
        if not figures[f"{name}_error"] < PROBE_TOLERANCE:
            failures.append(f"{name} differs by more than rounding explains")
    return figures | {"failures": failures}


def _name(kernel: Kernel) -> str:
    return kernel.__name__.removesuffix("_kernel")
