"""Pinned host memory for the shards that are offloaded from a GPU between their uses."""

import math
from collections.abc import Container, Hashable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

# torch rounds each pinned allocation up to a power of two, so the shards share blocks of such
# sizes.
BLOCK_BYTES = 2**30
ALIGNMENT = 512


class HostBuffers:
    """A pinned buffer for each shard, allocated once.

    Copies are several times as fast as with pageable memory.
    """

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def store(
        self, shards: Mapping[Hashable, DTensor], frozen: Container[Hashable] = ()
    ) -> dict[Hashable, DTensor]:
        """Return copies of the shards in host memory.

        Those in `frozen` never change, and are copied only once.
        """
        local = {key: shard._local_tensor for key, shard in shards.items()}
        new = {key: tensor for key, tensor in local.items() if key not in self._buffers}
        self._buffers |= _pinned_like(new)
        for key, tensor in local.items():
            if key in new or key not in frozen:
                self._buffers[key].copy_(tensor.detach(), non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return {
            key: DTensor(self._buffers[key], shard._spec, requires_grad=False)
            for key, shard in shards.items()
        }


def _pinned_like(tensors: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
    """Allocate a pinned buffer like each tensor: the largest first, in the first block it fits."""
    sizes = {
        key: math.ceil(tensor.nbytes / ALIGNMENT) * ALIGNMENT for key, tensor in tensors.items()
    }
    bytes_left = sum(sizes.values())
    free_blocks: list[Tensor] = []
    buffers = {}
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        tensor, size = tensors[key], sizes[key]
        fitting = (index for index, block in enumerate(free_blocks) if len(block) >= size)
        index = next(fitting, len(free_blocks))
        if index == len(free_blocks):
            wanted = max(size, min(BLOCK_BYTES, bytes_left // 2), ALIGNMENT)
            free_blocks.append(
                torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, pin_memory=True)
            )
        buffers[key] = free_blocks[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        free_blocks[index], bytes_left = free_blocks[index][size:], bytes_left - size
    return buffers
