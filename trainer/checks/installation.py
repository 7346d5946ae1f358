"""Check what is installed on this machine. No finding shows a secret."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from config.findings import Finding
from config.schema import TrainerConfig
from single_controller.base.gpus import GpuInfo, missing_gpu_causes
from tandem_internal.machine import usable_cores, usable_memory
from workers.runtime.caches import use_writable_caches
from workers.runtime.node import check_compiler, check_flash_attn, listed_versions

RELEVANT_VARIABLE = re.compile(r"(CUDA|NCCL|GLOO|RAY|VLLM|HF|WANDB|TORCH|PYTORCH|TRITON|OMP)_")
# Only these variables are shown with their values, since any other may hold a secret.
SAFE_TO_SHOW = re.compile(
    r"CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|HF_HUB_OFFLINE|WANDB_MODE|RAY_AUTH_MODE|\w+_(DISABLE|IFNAME)"
)


def package_findings() -> Iterator[Finding]:
    """Yield the installed versions, and a warning for each that Tandem does not allow."""
    yield Finding("packages", "pass", listed_versions())
    with suppress(metadata.PackageNotFoundError):  # Tandem may run from a folder.
        for wanted in map(Requirement, metadata.requires("tandem") or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": "vllm"}):
                continue
            with suppress(metadata.PackageNotFoundError):
                version = metadata.version(wanted.name)
                if not wanted.specifier.contains(version, prereleases=True):
                    yield Finding(
                        "packages",
                        "warn",
                        f"{wanted.name} {version} is untested. Run `pip install "
                        f"'{wanted.name}{wanted.specifier}'`.",
                    )


def installation_findings() -> Iterator[Finding]:
    """Yield the findings on this machine: its packages, GPUs, compiler, caches and variables."""
    yield Finding(
        "machine",
        "pass",
        f"{platform.platform()}, {usable_cores()} core(s) and {usable_memory() / 2**30:.0f} GiB "
        "for this process",
    )
    yield from package_findings()
    gpus, timeout_s = GpuInfo.here(os.environ), TrainerConfig().probe_timeout_s
    if causes := list(missing_gpu_causes(gpus, wanted=1)):
        yield from (Finding("devices", "warn", cause) for cause in causes)
    else:
        driver = ".".join(map(str, gpus.driver_cuda or ()))
        yield Finding(
            "devices",
            "pass",
            f"{gpus.usable} GPU(s); the driver supports CUDA {driver}, and torch needs "
            f"{gpus.torch_cuda}.",
        )
        yield check_compiler(timeout_s)
    yield check_flash_attn(timeout_s)
    yield from use_writable_caches()
    variables = [
        f"{name}={value}" if SAFE_TO_SHOW.fullmatch(name) else name
        for name, value in sorted(os.environ.items())
        if RELEVANT_VARIABLE.match(name)
    ]
    yield Finding("environment", "pass", ", ".join(variables) or "No relevant variable is set.")
