"""Pinned host memory for the shards that leave a GPU between their uses."""

from collections.abc import Container, Hashable, Mapping

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

# torch rounds each pinned allocation up to a power of two, so the shards share blocks of such sizes.
BLOCK_BYTES = 2**30
ALIGNMENT = 512


class HostBuffers:
    """A pinned buffer for each shard, allocated once. Copies run several times as fast as from pageable memory."""

    def __init__(self) -> None:
        self._buffers: dict[Hashable, Tensor] = {}

    def store(self, shards: Mapping[Hashable, DTensor], frozen: Container[Hashable] = ()) -> dict[Hashable, DTensor]:
        """The same shards in host memory. Those that are `frozen` never change, and are copied only once."""
        local = {key: shard._local_tensor for key, shard in shards.items()}
        new = {key: tensor for key, tensor in local.items() if key not in self._buffers}
        self._buffers |= _pinned_like(new)
        for key, tensor in local.items():
            if key in new or key not in frozen:
                self._buffers[key].copy_(tensor.detach(), non_blocking=True)
        torch.cuda.current_stream().synchronize()
        return {key: DTensor(self._buffers[key], shard._spec, requires_grad=False) for key, shard in shards.items()}


def _pinned_like(tensors: Mapping[Hashable, Tensor]) -> dict[Hashable, Tensor]:
    """The largest first, each in the first block that has room."""
    sizes = {key: -(-tensor.nbytes // ALIGNMENT) * ALIGNMENT for key, tensor in tensors.items()}
    bytes_left = sum(sizes.values())
    unused: list[Tensor] = []
    buffers = {}
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        tensor, size = tensors[key], sizes[key]
        index = next((at for at, block in enumerate(unused) if len(block) >= size), len(unused))
        if index == len(unused):
            wanted = max(size, min(BLOCK_BYTES, bytes_left // 2), ALIGNMENT)
            unused.append(torch.empty(1 << (wanted - 1).bit_length(), dtype=torch.uint8, pin_memory=True))
        buffers[key] = unused[index][: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        unused[index], bytes_left = unused[index][size:], bytes_left - size
    return buffers
