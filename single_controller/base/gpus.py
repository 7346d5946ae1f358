"""Explain why a node offers fewer GPUs than were asked for."""

import ctypes
import importlib.util
import runpy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class GpuInfo:
    """A node's torch build, NVIDIA driver and GPU devices."""

    torch: str
    torch_cuda: str | None
    """The CUDA version that torch is built for, or None for a CPU build."""
    driver_cuda: tuple[int, int] | None
    """The newest CUDA version that the driver supports, or None if there is no driver."""
    devices: int
    visible: str | None
    """The value of CUDA_VISIBLE_DEVICES."""

    @staticmethod
    def here(variables: Mapping[str, str]) -> "GpuInfo":
        """Inspect this node, without importing torch or initialising CUDA."""
        spec = importlib.util.find_spec("torch")
        torch = (
            runpy.run_path(str(Path(spec.origin).with_name("version.py")))
            if spec and spec.origin
            else {}
        )
        return GpuInfo(
            torch.get("__version__", "(missing)"),
            torch.get("cuda"),
            _driver_cuda(),
            devices=len(list(Path("/dev").glob("nvidia[0-9]*"))),
            visible=variables.get("CUDA_VISIBLE_DEVICES"),
        )

    @property
    def usable(self) -> int:
        """The number of GPUs that CUDA_VISIBLE_DEVICES leaves visible."""
        listed = [
            name
            for name in (self.visible or "").split(",")
            if name.strip() not in ("", "-1", "NoDevFiles")
        ]
        return self.devices if self.visible is None else min(self.devices, len(listed))


def _driver_cuda() -> tuple[int, int] | None:
    version = ctypes.c_int()
    try:
        failed = ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except (OSError, AttributeError):
        return None
    return (
        None if failed or not version.value else (version.value // 1000, version.value % 1000 // 10)
    )


def missing_gpu_causes(
    info: GpuInfo, wanted: int, known_to_ray: int | None = None
) -> Iterator[str]:
    """Yield each reason why the node cannot supply `wanted` GPUs, with its fix."""
    install = (
        f"`uv pip install --reinstall-package torch torch=={info.torch.partition('+')[0]} "
        "--torch-backend=auto`"
    )
    if not info.torch_cuda:
        yield (
            f"torch {info.torch} is a CPU build. Install one that suits the driver with {install}."
        )
    if not info.driver_cuda:
        yield (
            "There is no NVIDIA driver (libcuda.so.1). A container needs `--gpus all`, or `--nv` "
            "in Apptainer."
        )
        return
    major, minor = info.driver_cuda
    if info.torch_cuda and int(info.torch_cuda.partition(".")[0]) > major:
        yield (
            f"The driver serves CUDA up to {major}.{minor}, too old for torch {info.torch}, which "
            f"is built for CUDA {info.torch_cuda}. Install a CUDA {major} build with {install}, "
            "and vLLM's build for it."
        )
    if info.devices < wanted:
        yield (
            f"It has {info.devices} GPU device(s). Ask the scheduler or the container runtime for "
            "more."
        )
    elif info.usable < wanted:
        yield (
            f"CUDA_VISIBLE_DEVICES={info.visible!r} shows {info.usable} of its {info.devices} "
            "GPUs. Unset it."
        )
    if known_to_ray is not None and known_to_ray < min(wanted, info.usable):
        yield (
            f"Ray was started with {known_to_ray} of its {info.usable} GPUs. Start it again "
            "without --num-gpus."
        )
