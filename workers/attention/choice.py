"""Choose the fastest kernels that give correct results on this device."""

import functools
import importlib.metadata
import importlib.util
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np
import torch
from torch import Tensor

from config.errors import first_line
from config.log import log
from workers.attention.delta_net import DeltaKernel, fla_delta_kernel, torch_delta_kernel
from workers.attention.flash import (
    flash_attn_3_kernel,
    flash_attn_4_kernel,
    flash_attn_kernel,
    varlen_kernel,
)
from workers.attention.kernels import Kernel, Scores, sdpa_kernel
from workers.batching.packing import Segments
from workers.runtime.device import AMPERE

# The largest relative error that a kernel may have in its probe. Rounding to bf16 explains about
# 1%.
PROBE_TOLERANCE = 0.05
AnyKernel = TypeVar("AnyKernel", Kernel, DeltaKernel)
Results = dict[str, Tensor]


def choose_kernel(
    device: torch.device, dtype: torch.dtype, head_size: int, has_sinks: bool = False
) -> Kernel:
    if device.type != "cuda" or dtype == torch.float32:
        return sdpa_kernel
    return first_working_kernel(installed_kernels(device), device, dtype, head_size, has_sinks)


def installed_kernels(device: torch.device) -> list[Kernel]:
    """Return the fused kernels that are installed and suit this device, the fastest first."""
    # None of them has code for an older GPU, where SDPA runs its memory-efficient kernel.
    if device.type != "cuda" or torch.cuda.get_device_capability(device) < AMPERE:
        return []
    # On another GPU, FlashAttention 3 can end the process where the probe needs it to raise.
    major = torch.cuda.get_device_capability(device)[0]
    candidates: list[tuple[Kernel, bool]] = [
        (flash_attn_3_kernel, major == 9 and _is_installed("flash-attn-3", "flash_attn_interface")),
        (flash_attn_4_kernel, major in (9, 10, 11) and _is_installed("flash-attn-4", "flash_attn")),
        (flash_attn_kernel, _is_installed("flash-attn", "flash_attn")),
        (varlen_kernel, True),
    ]
    return [kernel for kernel, is_there in candidates if is_there]


def _is_installed(distribution: str, module: str) -> bool:
    """Look for both: FlashAttention 2 and 4 share a module, and a broken module is hidden."""
    return bool(
        list(importlib.metadata.distributions(name=distribution))
        and importlib.util.find_spec(module)
    )


def first_working_kernel(
    kernels: Sequence[Kernel],
    device: torch.device,
    dtype: torch.dtype,
    head_size: int,
    has_sinks: bool = False,
) -> Kernel:
    """Return the first attention kernel that passes its probe, or else the SDPA kernel."""
    probe = functools.partial(_attention_results, head_size=head_size, has_sinks=has_sinks)
    return _first_that_matches(kernels, sdpa_kernel, probe, device, dtype)


def choose_delta_kernel(
    device: torch.device, dtype: torch.dtype, key_size: int, value_size: int
) -> DeltaKernel:
    """Return the kernel for a gated delta net with heads of these sizes."""
    if device.type != "cuda" or dtype == torch.float32:
        return torch_delta_kernel
    if not importlib.util.find_spec("fla"):
        log.warning(
            "warning: This model's linear attention is slow without the package "
            "flash-linear-attention."
        )
        return torch_delta_kernel
    probe = functools.partial(_delta_results, key_size=key_size, value_size=value_size)
    return _first_that_matches([fla_delta_kernel], torch_delta_kernel, probe, device, dtype)


def _first_that_matches(
    kernels: Sequence[AnyKernel],
    reference: AnyKernel,
    probe: Callable[[AnyKernel, torch.device, torch.dtype], Results],
    device: torch.device,
    dtype: torch.dtype,
) -> AnyKernel:
    """Return the first kernel that matches the reference in fp32 on the CPU, or the reference."""
    expected = probe(reference, torch.device("cpu"), torch.float32)
    for kernel in kernels:
        try:
            for name, tensor in probe(kernel, device, dtype).items():
                error = float((tensor - expected[name]).norm() / expected[name].norm())
                if not error < PROBE_TOLERANCE:  # Written this way, NaN fails too.
                    raise ValueError(f"its {name} is off by {error:.0%}")
            return kernel
        except Exception as failure:
            # A broken wheel, an old GPU and an odd head size each raise something else.
            log.warning(
                "%s is not used, as it failed its probe: %s", kernel.__name__, first_line(failure)
            )
    return reference


def _attention_results(
    kernel: Kernel, device: torch.device, dtype: torch.dtype, head_size: int, has_sinks: bool
) -> Results:
    segments = Segments([5, 4], [np.arange(5), np.arange(9)], device)
    shapes: dict[str, tuple[int, ...]] = {
        "queries": (9, 4, head_size),
        "keys": (14, 2, head_size),
        "values": (14, 2, head_size),
    }

    def run(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None = None) -> Tensor:
        scores = Scores(None, None, sinks), Scores(None, 3, sinks)
        return torch.cat([kernel(query, key, value, segments, one) for one in scores])

    shapes |= {"sinks": (4,)} if has_sinks else {}
    return _output_and_gradients(run, shapes, device, dtype)


def _delta_results(
    kernel: DeltaKernel, device: torch.device, dtype: torch.dtype, key_size: int, value_size: int
) -> Results:
    """Run two segments, one longer than a chunk, and again from the states that they left."""
    shapes: dict[str, tuple[int, ...]] = {
        "queries": (80, 2, key_size),
        "keys": (80, 2, key_size),
        "values": (80, 2, value_size),
        "decay": (80, 2),
        "beta": (80, 2),
    }

    def run(query: Tensor, key: Tensor, value: Tensor, decay: Tensor, beta: Tensor) -> Tensor:
        inputs = query, key, value, -0.1 * decay.float().sigmoid(), beta.sigmoid()
        first, states = kernel(inputs, [70, 10], None)
        return torch.cat([first, kernel(inputs, [10, 70], states)[0]])

    return _output_and_gradients(run, shapes, device, dtype)


def _output_and_gradients(
    function: Callable[..., Tensor],
    shapes: dict[str, tuple[int, ...]],
    device: torch.device,
    dtype: torch.dtype,
) -> Results:
    """Run a function forward and backward on fixed random inputs, and name the results."""
    rng = torch.Generator().manual_seed(0)
    inputs = [
        torch.randn(shape, generator=rng).to(device, dtype).requires_grad_()
        for shape in shapes.values()
    ]
    output = function(*inputs)
    grad_output = torch.randn(output.shape, generator=rng).to(device, dtype)
    results = output.detach(), *torch.autograd.grad(output, inputs, grad_output)
    names = "output", *(f"gradient of the {name}" for name in shapes)
    return {
        name: result.to("cpu", torch.float32) for name, result in zip(names, results, strict=True)
    }
