"""Measure how fast the ranks that share a model can gather its weights."""

import timeit

import torch
import torch.distributed as dist

from workers.runtime.device import Device

# On a GPU this is about one transformer block, so that latency counts as little as it does in
# training.
GATHERED_BYTES = {"cuda": 2**28, "cpu": 2**14}
# The first gather also opens the connections, so only the fastest counts.
TRIALS = 3


def measure_bandwidth(device: Device, shard_ranks: int) -> float:
    """Return the bytes per second that this rank sends in an all-gather among `shard_ranks`.

    It is a collective.

    It uses FSDP's own groups, and all of them at once, so it meets the links that training will
    meet.
    """
    mesh, place = device.mesh(shard_ranks), device.torch_device
    shard = torch.empty(GATHERED_BYTES[place.type] // shard_ranks, dtype=torch.uint8, device=place)
    gathered = shard.new_empty(shard_ranks * len(shard))

    def gather() -> None:
        dist.all_gather_single(gathered, shard, group=mesh.get_group(mesh.ndim - 1))
        gathered[0].item()  # A GPU returns before it has finished, unless a value is read.

    return (shard_ranks - 1) * len(shard) / min(timeit.repeat(gather, number=1, repeat=TRIALS))
