"""Round weights to bf16 or fp16 without losing small updates.

Published weights are exact bf16 values, and so fp16 values too. Each lies in the middle of the
interval that rounds to it, so rounding to the nearest hides every update of less than half an
interval. Dithering moves each weight to a random place in its interval, once. From then on, an
update of a tenth of an interval changes a tenth of the rounded weights. This is stochastic rounding
at no cost per step.

The noise depends only on a tensor's name and the position in it, not on the device or the sharding.
"""

import zlib

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from torch.distributed.tensor._utils import compute_local_shape_and_global_offset

INTERVALS = {torch.bfloat16: 2**16, torch.float16: 2**13}
"""How many fp32 numbers round to one number of each type.

Below 6e-5 an interval of fp16 holds more, but is only 6e-8 wide, which hides no update for long.
"""
SMALLEST_NORMAL = torch.finfo(torch.float32).tiny


def local_part(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a tensor, or all of one that is not sharded."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


@torch.no_grad()
def dither(weight: Tensor, name: str, dtype: torch.dtype = torch.bfloat16) -> Tensor:
    """Move an fp32 tensor's values by less than half an interval each, in place, and return it."""
    values = local_part(weight)
    noise = _noise(weight, name, INTERVALS[dtype])
    # The noise is added to the magnitude's bits, which must not fall below zero.
    noise.masked_fill_((values < SMALLEST_NORMAL) & (values > -SMALLEST_NORMAL), 0)
    values.view(torch.int32).add_(noise)
    return weight


def round_without_bias(exact: Tensor, dtype: torch.dtype, name: str) -> Tensor:
    """Convert fp32 weights that are not dithered to `dtype`, stochastically if that has 16 bits."""
    return (dither(exact.clone(), name, dtype) if dtype in INTERVALS else exact).to(dtype)


@torch.no_grad()
def starting_compensation(weight: Tensor, name: str) -> Tensor:
    """Return the Kahan compensation that dithers a bf16 weight."""
    offset = dither(weight.float(), name).sub_(weight)
    # Rounding away from zero could reach the interval's end, and so change the weight.
    local_part(offset).view(torch.int32).bitwise_and_(-INTERVALS[torch.bfloat16])
    return offset.to(weight.dtype)


def _noise(weight: Tensor, name: str, interval: int) -> Tensor:
    """Return an integer within half an interval of zero for each of this rank's values.

    It is a sum of one random number per axis, modulo the interval. That is uniform, independent for
    any two positions, and lets a rank find its part without drawing the whole tensor's noise.
    """
    sizes, starts = tuple(weight.shape), (0,) * weight.ndim
    if isinstance(weight, DTensor):
        sizes, starts = compute_local_shape_and_global_offset(
            weight.shape, weight.device_mesh, weight.placements
        )
    generator = torch.Generator().manual_seed(zlib.crc32(name.encode()))
    noise = torch.randint(interval, (), generator=generator, dtype=torch.int32).to(weight.device)
    for whole, start, size in zip(weight.shape, starts, sizes, strict=True):
        along_axis = torch.randint(interval, (whole,), generator=generator, dtype=torch.int32)
        noise = noise[..., None] + along_axis[start : start + size].to(weight.device)
    # Exactly half an interval would be a tie, which may round to the neighbour.
    return noise.bitwise_and_(interval - 1).clamp_(min=1).sub_(interval // 2)
