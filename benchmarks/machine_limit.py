"""This machine's rates of matrix products and of memory traffic: the ceilings for any trainer."""

import timeit

import torch

from workers.runtime.device import has_native_bf16

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PRECISION = "bf16" if has_native_bf16(DEVICE) else "fp32"


def matmul_flops() -> float:
    """The best of enough runs to outlast a busy neighbour: a low ceiling flatters the trainer.

    On a CPU the shape is that of SmolLM2-135M's largest block matrix.
    """
    rows, inner, columns = (8192, 8192, 8192) if DEVICE == "cuda" else (2048, 576, 1536)
    dtype = torch.bfloat16 if PRECISION == "bf16" else torch.float32
    a, b = (torch.randn(size, inner, device=DEVICE, dtype=dtype) for size in (rows, columns))
    return (
        2
        * rows
        * inner
        * columns
        / min(timeit.repeat(lambda: (a @ b.T)[0, 0].item(), number=1, repeat=2000))
    )


def memory_bandwidth() -> float:
    """The bytes per second that a copy reads and writes, with tensors too large for any cache."""
    source, target = (torch.ones(2**26, device=DEVICE) for _ in range(2))
    return (
        2
        * source.nbytes
        / min(timeit.repeat(lambda: target.copy_(source)[0].item(), number=1, repeat=20))
    )
