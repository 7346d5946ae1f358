"""How fast a device multiplies matrices, measured, so that no table of devices is needed."""

import timeit

import torch

MATRIX_SIZES = {"cuda": 8192, "cpu": 1024}


def matmul_rate(device: torch.device, dtype: torch.dtype) -> float:
    """In FLOP/s."""
    size = MATRIX_SIZES[device.type]
    matrix = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=5))
