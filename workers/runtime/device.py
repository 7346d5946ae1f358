"""A rank's device: where it computes, in which precision, and how much memory is free."""

import gc
import math
import os
import platform
import re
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
from config.schema import ROLLOUT
from single_controller.base.gpus import GpuInfo, missing_gpu_causes
from tandem_internal.machine import usable_memory
from workers.runtime.compilation import Compiler

GIB = 2**30
EXPANDABLE_SEGMENTS = "expandable_segments:True"
# The side of the square matrices that `Device.flops` multiplies.
MATRIX_SIZES = {"cuda": 8192, "cpu": 1024}
# On a GPU this is about one transformer block, so that latency counts as little as it does in
# training.
GATHERED_BYTES = {"cuda": 2**28, "cpu": 2**14}
DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
"""The dtype of each value of `trainer.precision`."""
FP16_CURE = "Set trainer.precision=fp32, or bf16 on a GPU that has it."
# These are compute capabilities. Turing has the T4, and Ampere is the first with bf16.
TURING, AMPERE = (7, 5), (8, 0)


@dataclass(frozen=True)
class Device:
    """The GPU or CPU of one rank, with its precision and the process groups that it has joined."""

    torch_device: torch.device
    dtype: torch.dtype
    """The precision of computation, which is the same on all ranks."""
    capacity: float
    """The smallest device memory of any rank, in bytes. CPU workers divide their node's memory
    among them."""
    timeout_s: float = 1800
    _groups: dict[tuple[str, Any], Any] = field(default_factory=dict)

    @staticmethod
    def of_this_rank(
        kind: str, precision: str, timeout_s: float = 1800, allows_fp16: bool = False
    ) -> "Device":
        """Return this rank's device.

        It is a collective, so that ranks on mixed hardware agree on one precision.
        """
        minimum = torch.tensor([has_native_bf16(kind), _capacity(kind)], dtype=torch.float64)
        dist.all_reduce(minimum, dist.ReduceOp.MIN)
        has_bf16, capacity = minimum.tolist()
        if precision == "auto":
            without_bf16 = "fp16" if allows_fp16 else "fp32"
            precision = "bf16" if has_bf16 else without_bf16
        place = torch.device(f"cuda:{torch.cuda.current_device()}" if kind == "cuda" else "cpu")
        return Device(place, DTYPES[precision], capacity, timeout_s)

    def mesh(self, shard_ranks: int) -> DeviceMesh:
        """Return the FSDP mesh that shards a model over `shard_ranks` ranks. It is a collective.

        With more ranks than that, each subgroup of `shard_ranks` consecutive ranks holds a full
        replica (HSDP).
        """
        replicas = dist.get_world_size() // shard_ranks
        if replicas == 1:
            return self._mesh((shard_ranks,), None)
        return self._mesh((replicas, shard_ranks), ("replicate", "shard"))

    def expert_mesh(self, shard_ranks: int, expert_ranks: int) -> DeviceMesh:
        """Return `mesh(shard_ranks)` with its shards divided further. It is a collective.

        Consecutive ranks, which share a node, hold different experts. Along "shard", ranks split
        the same experts.
        """
        shape = dist.get_world_size() // shard_ranks, shard_ranks // expert_ranks, expert_ranks
        return self._mesh(shape, ("replicate", "shard", "expert"))

    def _mesh(self, shape: tuple[int, ...], names: tuple[str, ...] | None) -> DeviceMesh:
        if (key := ("mesh", shape)) not in self._groups:
            kind = self.torch_device.type
            self._groups[key] = init_device_mesh(kind, shape, mesh_dim_names=names)
        return self._groups[key]

    def subgroup(self, count: int, backend: str | None = None) -> Any:
        """Return this rank's process subgroup of `count` consecutive ranks, or None for one.

        It is a collective.
        """
        key = (backend or "", count)
        if count > 1 and key not in self._groups:
            timeout = timedelta(seconds=self.timeout_s)
            self._groups[key], _ = dist.new_subgroups(count, timeout=timeout, backend=backend)
        return self._groups.get(key)

    @property
    def is_gpu(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def precision(self) -> str:
        return next(name for name, dtype in DTYPES.items() if dtype == self.dtype)

    @property
    def name(self) -> str:
        return torch.cuda.get_device_name() if self.is_gpu else f"CPU ({platform.machine()})"

    @cached_property
    def flops(self) -> float:
        """The measured speed of a matrix product on this device, in FLOP/s."""
        size = MATRIX_SIZES[self.torch_device.type]
        random = torch.Generator(self.torch_device)
        matrix = torch.randn(
            size, size, dtype=self.dtype, device=self.torch_device, generator=random
        )
        seconds = timeit.repeat(lambda: (matrix @ matrix.T)[0, 0].item(), number=1, repeat=5)
        return 2 * size**3 / min(seconds)

    @cached_property
    def compiler(self) -> Compiler:
        return Compiler()

    def measure_bandwidth(self, shard_ranks: int) -> float:
        """Return the bytes per second that this rank sends in an all-gather. It is a collective.

        It uses FSDP's own groups, and all of them at once, so it meets the links that training will
        meet.
        """
        mesh = self.mesh(shard_ranks)
        size = GATHERED_BYTES[self.torch_device.type] // shard_ranks
        shard = torch.empty(size, dtype=torch.uint8, device=self.torch_device)
        gathered = shard.new_empty(shard_ranks * size)

        def gather() -> None:
            dist.all_gather_single(gathered, shard, group=mesh.get_group(mesh.ndim - 1))
            gathered[0].item()  # A GPU returns before it has finished, unless a value is read.

        # The first gather also opens the connections, so only the fastest counts.
        return (shard_ranks - 1) * size / min(timeit.repeat(gather, number=1, repeat=3))

    def free_bytes(self) -> float:
        """Return the GPU memory that the engine could take.

        A CPU worker offloads nothing, so it has no limit.
        """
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
    """Return whether the hardware computes in bf16. Emulated bf16 is far slower than fp32."""
    if kind == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16", "bf16"))


def tune_process(kind: str) -> None:
    """Set torch's thread count, SDPA backends and allocator.

    Call it before the device is first used.
    """
    threads = os.environ.get("OMP_NUM_THREADS", "")
    # It was set after torch's import.
    if threads.isdigit() and int(threads) != torch.get_num_threads():
        torch.set_num_threads(int(threads))
    if kind != "cuda":
        return
    # cuDNN builds a plan for each new length of the keys, which is every step of decoding.
    torch.backends.cuda.enable_cudnn_sdp(False)
    # Micro-batches differ in length, which fragments fixed segments by several GiB. vLLM reads the
    # variable.
    if not any(name in os.environ for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF")):
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = EXPANDABLE_SEGMENTS
        torch._C._accelerator_setAllocatorSettings(EXPANDABLE_SEGMENTS)


def require_device(kind: str) -> None:
    """Raise a UserError with the likely causes if `kind` is cuda and torch cannot use a GPU."""
    if kind == "cuda" and not torch.cuda.is_available():
        causes = " ".join(missing_gpu_causes(GpuInfo.here(os.environ), wanted=1))
        raise UserError(
            f"torch cannot use a GPU on {socket.gethostname()}. "
            f"{causes or 'Check nvidia-smi there.'} To train without one, set trainer.device=cpu."
        )


def require_kernels(kind: str) -> None:
    """Raise a UserError if the GPU is older than all that this build of torch has kernels for."""
    if kind != "cuda":
        return
    major, minor = torch.cuda.get_device_capability()
    built_for = re.findall(r"sm_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    oldest = min(((int(first), int(second)) for first, second in built_for), default=(0, 0))
    if (major, minor) < oldest:
        raise UserError(
            f"The {torch.cuda.get_device_name()} has compute capability {major}.{minor}, and this "
            f"build of torch needs {oldest[0]}.{oldest[1]}. Install torch's build for CUDA 12.6, "
            f"and set {ROLLOUT}.name=hf, since vLLM is not published for such a GPU."
        )
