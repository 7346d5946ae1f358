"""A rank's device: where it computes, in which precision, and how much memory is left."""

import gc
import math
import os
import platform
import socket
import timeit
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from config.errors import UserError
from config.system.machine import usable_memory
from single_controller.base.gpus import GpuInfo, obstacles
from workers.runtime.compilation import Compiler

GIB = 2**30
EXPANDABLE_SEGMENTS = "expandable_segments:True"


@dataclass(frozen=True)
class Device:
    torch_device: torch.device
    dtype: torch.dtype
    capacity: float
    """The memory of the rank that has least, in bytes. The workers on a CPU divide their node's."""
    timeout_s: float = 1800
    _groups: dict[tuple[str, int], Any] = field(default_factory=dict)

    @staticmethod
    def of_this_rank(kind: str, precision: str, timeout_s: float = 1800) -> "Device":
        """A collective, since on mixed hardware all ranks must still compute in one precision."""
        least = torch.tensor([has_native_bf16(kind), _capacity(kind)], dtype=torch.float64)
        dist.all_reduce(least, dist.ReduceOp.MIN)
        has_bf16, capacity = least.tolist()
        dtype = torch.bfloat16 if precision == "bf16" or (precision == "auto" and has_bf16) else torch.float32
        place = torch.device("cuda", torch.cuda.current_device()) if kind == "cuda" else torch.device("cpu")
        return Device(place, dtype, capacity, timeout_s)

    def mesh(self, shard_ranks: int) -> DeviceMesh:
        """A collective. Where the ranks are more, each run of `shard_ranks` neighbours holds a whole copy."""
        ranks = dist.get_world_size()
        size = shard_ranks if 0 < shard_ranks < ranks else ranks
        if ("mesh", size) not in self._groups:
            shape, names = ((ranks // size, size), ("replicate", "shard")) if size < ranks else ((ranks,), None)
            self._groups["mesh", size] = init_device_mesh(self.torch_device.type, shape, mesh_dim_names=names)
        return self._groups["mesh", size]

    def subgroup(self, count: int, backend: str | None = None) -> Any:
        """A collective: the group of this rank's run of `count`, or None for a run of one."""
        if count > 1 and (key := (backend or "", count)) not in self._groups:
            self._groups[key] = dist.new_subgroups(count, timeout=timedelta(seconds=self.timeout_s), backend=backend)[0]
        return self._groups.get((backend or "", count))

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name() if self.is_gpu else f"CPU ({platform.machine()})"

    @cached_property
    def flops(self) -> float:
        return measure_flops(self.torch_device, self.dtype)

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler()

    def free_bytes(self) -> float:
        """What the engine could take. Nothing takes turns in host memory, so there it is without limit."""
        if not self.is_gpu:
            return math.inf
        gc.collect()
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info()[0]

    def memory_metrics(self) -> dict[str, float]:
        metrics = {"perf/cpu_memory_used_gb": psutil.virtual_memory().used / GIB}
        if self.is_gpu:
            metrics["perf/max_memory_allocated_gb"] = torch.cuda.max_memory_allocated() / GIB
            metrics["perf/max_memory_reserved_gb"] = torch.cuda.max_memory_reserved() / GIB
        return metrics


def _capacity(kind: str) -> float:
    if kind == "cuda":
        return torch.cuda.mem_get_info()[1]
    return usable_memory() / int(os.environ["LOCAL_WORLD_SIZE"])


def has_native_bf16(kind: str) -> bool:
    """Emulated bf16 is far slower than fp32."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def tune_process(kind: str) -> None:
    """Call it before the device is first used."""
    threads = os.environ.get("OMP_NUM_THREADS", "")
    if threads.isdigit() and int(threads) != torch.get_num_threads():  # torch was imported before that was set.
        torch.set_num_threads(int(threads))
    if kind != "cuda":
        return
    # cuDNN builds a plan for each new length of the keys, which is every step of decoding.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Micro-batches differ in length, which fragments fixed segments by several GiB. vLLM reads the variable.
    if not any(name in os.environ for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = EXPANDABLE_SEGMENTS
        torch._C._accelerator_setAllocatorSettings(EXPANDABLE_SEGMENTS)


def require_device(kind: str) -> None:
    if kind == "cuda" and not torch.cuda.is_available():
        causes = " ".join(obstacles(GpuInfo.here(os.environ), wanted=1)) or "Check nvidia-smi there."
        raise UserError(
            f"torch cannot use a GPU on {socket.gethostname()}. {causes} To train without one, set trainer.device=cpu."
        )


MATRIX_SIZES = {"cuda": 8192, "cpu": 1024}


def measure_flops(device: torch.device, dtype: torch.dtype) -> float:
    """In FLOP/s."""
    size = MATRIX_SIZES[device.type]
    matrix = torch.randn(size, size, dtype=dtype, device=device, generator=torch.Generator(device))
    return 2 * size**3 / min(timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=5))
