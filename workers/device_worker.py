"""The base of every worker: it joins the process group, tests its device and reports on it.

The doctor needs no more than this, so the module imports little.
"""

import gc
import logging
from collections.abc import Callable
from contextlib import ExitStack
from logging.handlers import QueueHandler
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch.nn.functional import scaled_dot_product_attention

from config.findings import Finding
from config.log import log
from single_controller.base import Dispatch, Execute, Worker, register
from single_controller.base.worker import Rendezvous
from workers.runtime.device import GIB, Device, require_device, require_kernels, tune_process

# On a GPU, the probe is large enough to take the transports that real shards take. On a CPU, it is
# small enough for gloo to copy it without OpenMP: a second thread pool stops libgomp from spinning,
# and generation takes twice as long.
PROBE_NUMBERS = {"cuda": 2**18, "cpu": 2**10}
# If this fraction of a GPU's memory is taken, another job is using it. The CUDA context and NCCL
# take far less.
BUSY_FRACTION = 0.25


class DeviceInfo(NamedTuple):
    """A device's name, the precision that it computes in, and a GPU's compute capability."""

    name: str
    precision: str
    capability: tuple[int, ...]


class DeviceMemory(NamedTuple):
    """A device's memory in bytes, and how many bytes a number takes in computation."""

    total: float
    free: float
    itemsize: int


class DeviceSpeed(NamedTuple):
    """A device's FLOP/s in a matrix product, and its bytes per second in gathering weights."""

    flops: float
    bandwidth: float


class DeviceWorker(Worker):
    """A worker that owns one device, and holds no model yet."""

    def __init__(self, has_own_process: bool = True) -> None:
        self.cleanup = ExitStack()
        self.has_frozen_objects = False
        self._warnings: SimpleQueue[logging.LogRecord] = SimpleQueue()
        self._trace: torch.profiler.profile | None = None
        if has_own_process:  # In the driver's process, a warning shows at once.
            handler = QueueHandler(self._warnings)
            handler.setLevel(logging.WARNING)
            log.addHandler(handler)

    @register(Dispatch.ONE_TO_ALL)
    def connect(
        self, device: str, precision: str, timeout_s: float, allows_fp16: bool = False
    ) -> str:
        """Join the process group, and return the dtype in which all ranks compute."""
        require_device(device)
        tune_process(device)
        require_kernels(device)
        self.init_process_group(device, timeout_s)
        self.device = Device.of_this_rank(device, precision, timeout_s, allows_fp16)
        return str(self.device.dtype).removeprefix("torch.")

    @register(Dispatch.ONE_TO_ALL)
    def describe_device(self) -> DeviceInfo:
        capability = torch.cuda.get_device_capability() if self.device.is_gpu else ()
        return DeviceInfo(self.device.name, self.device.precision, capability)

    @register(Dispatch.ONE_TO_ALL, Execute.RANK_ZERO)
    def offer_rendezvous(self, is_on_one_node: bool) -> Rendezvous:
        """Return a place at which this group and one more process can meet. This rank serves it."""
        return Rendezvous.here(1 + self.world_size, is_on_one_node)

    @register(Dispatch.ONE_TO_ALL)
    def load_plugins(self, load: Callable[[], object]) -> None:
        load()

    @register(Dispatch.ONE_TO_ALL)
    def measure_memory(self) -> DeviceMemory:
        free = min(self.device.free_bytes(), self.device.capacity)
        return DeviceMemory(self.device.capacity, free, self.device.dtype.itemsize)

    @register(Dispatch.ONE_TO_ALL)
    def measure_speed(self, shard_ranks: int) -> DeviceSpeed:
        return DeviceSpeed(self.device.flops, self.device.measure_bandwidth(shard_ranks))

    @register(Dispatch.ONE_TO_ALL)
    def status(self) -> tuple[dict[str, float], list[str]]:
        """Return the memory metrics, and the warnings that were logged since the last call."""
        messages = [self._warnings.get().getMessage() for _ in range(self._warnings.qsize())]
        return self.device.memory_metrics(), messages

    @register(Dispatch.ONE_TO_ALL)
    def start_trace(self, ranks: list[int]) -> None:
        """Start torch's profiler on these ranks, or on all if there are none."""
        if not ranks or self.rank in ranks:
            self._trace = torch.profiler.profile()
            self._trace.start()

    @register(Dispatch.ONE_TO_ALL)
    def save_trace(self, folder: Path, step: int) -> None:
        trace, self._trace = self._trace, None
        if trace:
            trace.stop()
            folder.mkdir(parents=True, exist_ok=True)
            trace.export_chrome_trace(str(folder / f"step_{step}_rank_{self.rank}.json.gz"))

    @register(Dispatch.ONE_TO_ALL)
    def probe_collectives(self) -> None:
        """Raise unless all-gather and all-reduce give the right values."""
        place = self.device.torch_device
        numbers = torch.full((PROBE_NUMBERS[place.type],), self.rank + 1.0, device=place)
        gathered = [torch.empty_like(numbers) for _ in range(self.world_size)]
        dist.all_gather(gathered, numbers)
        dist.all_reduce(numbers)
        if wrong := [rank for rank, part in enumerate(gathered) if (part != rank + 1).any()]:
            raise RuntimeError(f"All-gather delivered wrong values from rank(s) {wrong}.")
        if (numbers != self.world_size * (self.world_size + 1) // 2).any():
            raise RuntimeError("All-reduce gave a wrong sum.")

    @register(Dispatch.ONE_TO_ALL)
    def probe_kernels(self) -> list[Finding]:
        """Compare a matrix product and attention, forward and backward, with fp64 on the CPU."""
        actual = _trial(self.device.torch_device, self.device.dtype)
        expected = _trial(torch.device("cpu"), torch.float64)
        error = float((actual - expected).norm() / expected.norm())
        if not error < 0.05:  # A NaN fails too.
            raise RuntimeError(
                f"This device computes a matrix product and attention {error:.0%} wrong. Use "
                "another."
            )
        findings = [
            Finding("kernels", "pass", "A matrix product and attention give the right values.")
        ]
        if self.device.is_gpu:
            free, total = (size / GIB for size in torch.cuda.mem_get_info())
            if free < (1 - BUSY_FRACTION) * total:
                findings.append(
                    Finding(
                        "devices",
                        "warn",
                        f"Rank {self.rank} has {free:.0f} of {total:.0f} GiB free: another job "
                        "holds the rest. See nvidia-smi.",
                    )
                )
        return findings

    def close(self) -> None:
        """Release what the worker holds.

        The models go first, since vLLM needs their memory to shut down.
        """
        if self.has_frozen_objects:
            gc.unfreeze()
        with self.cleanup:
            vars(self).clear()
            gc.collect()
        super().close()


def _trial(device: torch.device, dtype: torch.dtype) -> torch.Tensor:
    random = torch.Generator().manual_seed(0)
    inputs, weight = (
        torch.randn(rows, 256, generator=random).to(device, dtype) for rows in (96, 768)
    )
    projected = inputs.requires_grad_() @ weight.T / 16
    query, key, value = projected.view(96, 3, 1, 4, 64).permute(1, 2, 3, 0, 4)
    output = scaled_dot_product_attention(query, key, value, is_causal=True)
    return torch.autograd.grad(output.square().sum(), inputs)[0].to("cpu", torch.float64)
