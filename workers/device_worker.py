"""A worker that only joins its group and tests its device. The doctor needs no more, and it imports little."""

from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from config.findings import Finding
from config.schema import Config
from single_controller.base import Dispatch, Worker, register
from workers.runtime.device import GIB, Device, require_device, tune_process

# On a GPU, enough to take the transports that real shards take. On a CPU, few enough for gloo to copy them without
# OpenMP: with a second pool of threads, libgomp stops spinning between operations, and generation takes twice as long.
PROBE_NUMBERS = {"cuda": 2**18, "cpu": 2**10}
# Of a GPU's memory. The CUDA context and NCCL's buffers take far less.
HELD_BY_OTHERS = 0.25


class DeviceMemory(NamedTuple):
    """A device's memory in bytes, and how many bytes a number takes in computation."""

    total: float
    free: float
    itemsize: int


class DeviceWorker(Worker):
    def __init__(self, config: Config) -> None:
        self.config = config

    @register(Dispatch.ONE_TO_ALL)
    def connect(self) -> str:
        """Returns the precision of computation."""
        trainer = self.config.trainer
        require_device(trainer.device)
        tune_process(trainer.device)
        self.init_process_group(trainer.device, self.config.actor_rollout_ref.nccl_timeout)
        self.device = Device.of_this_rank(trainer.device, trainer.precision, self.config.actor_rollout_ref.nccl_timeout)
        return str(self.device.dtype).removeprefix("torch.")

    @register(Dispatch.ONE_TO_ALL)
    def measure_memory(self) -> DeviceMemory:
        device = self.device
        return DeviceMemory(device.capacity, min(device.free_bytes(), device.capacity), device.dtype.itemsize)

    @register(Dispatch.ONE_TO_ALL)
    def configure(self, config: Config) -> None:
        self.config = config

    @register(Dispatch.ONE_TO_ALL)
    def probe_collectives(self) -> None:
        own = torch.full((PROBE_NUMBERS[self.config.trainer.device],), self.rank + 1.0, device=self.device.torch_device)
        gathered = [torch.empty_like(own) for _ in range(self.world_size)]
        dist.all_gather(gathered, own)
        dist.all_reduce(own)
        if wrong := [rank for rank, part in enumerate(gathered) if (part != rank + 1).any()]:
            raise RuntimeError(f"All-gather delivered wrong values from rank(s) {wrong}.")
        if (own != self.world_size * (self.world_size + 1) // 2).any():
            raise RuntimeError("All-reduce gave a wrong sum.")

    @register(Dispatch.ONE_TO_ALL)
    def probe_kernels(self) -> list[Finding]:
        """A matrix product and attention, forward and backward, against fp64 on the CPU."""
        device = self.device
        found, expected = _trial(device.torch_device, device.dtype), _trial(torch.device("cpu"), torch.float64)
        if not (error := float((found - expected).norm() / expected.norm())) < 0.05:
            raise RuntimeError(f"This device computes a matrix product and attention {error:.0%} wrong. Use another.")
        findings = [Finding("kernels", "pass", "A matrix product and attention give the right values.")]
        if device.is_gpu:
            free, total = torch.cuda.mem_get_info()
            if free < (1 - HELD_BY_OTHERS) * total:
                text = (
                    f"Rank {self.rank} has {free / GIB:.0f} of {total / GIB:.0f} GiB free: another job holds the rest."
                )
                findings.append(Finding("devices", "warn", f"{text} See nvidia-smi."))
        return findings


def _trial(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    inputs, weight = (torch.randn(rows, 256, generator=random).to(device, dtype) for rows in (96, 768))
    query, key, value = (inputs.requires_grad_() @ weight.T / 16).view(96, 3, 1, 4, 64).permute(1, 2, 3, 0, 4)
    output = scaled_dot_product_attention(query, key, value, is_causal=True)
    return torch.autograd.grad(output.square().sum(), inputs)[0].to("cpu", torch.float64)
