"""What is installed on this machine. Nothing here shows a secret."""

import os
import platform
import re
from collections.abc import Iterator
from contextlib import suppress
from importlib import metadata

from packaging.requirements import Requirement

from config.findings import Finding
from config.schema import TrainerConfig
from config.system.caches import use_writable_caches
from config.system.machine import usable_cores, usable_memory
from single_controller.base.gpus import GpuInfo, obstacles
from workers.runtime.node import check_compiler, check_flash_attn, installed_versions

NAMED = re.compile(r"(CUDA|NCCL|GLOO|RAY|VLLM|HF|WANDB|TORCH|PYTORCH|TRITON|OMP)_")
# Of any other variable, only the name is shown.
HARMLESS = re.compile(
    r"CUDA_VISIBLE_DEVICES|OMP_NUM_THREADS|HF_HUB_OFFLINE|WANDB_MODE|RAY_AUTH_MODE|\w+_(DISABLE|IFNAME)"
)


def package_findings() -> Iterator[Finding]:
    yield Finding("packages", "pass", ", ".join(f"{name} {version}" for name, version in installed_versions().items()))
    with suppress(metadata.PackageNotFoundError):  # Tandem may run from a folder.
        for wanted in map(Requirement, metadata.requires("tandem") or ()):
            if wanted.marker and not wanted.marker.evaluate({"extra": "vllm"}):
                continue
            with suppress(metadata.PackageNotFoundError):
                if not wanted.specifier.contains(found := metadata.version(wanted.name), prereleases=True):
                    text = f"{wanted.name} {found} is untested. Run `pip install '{wanted.name}{wanted.specifier}'`."
                    yield Finding("packages", "warn", text)


def installation_findings() -> Iterator[Finding]:
    machine = f"{platform.platform()}, {usable_cores()} core(s) and {usable_memory() / 2**30:.0f} GiB for this process"
    yield Finding("machine", "pass", machine)
    yield from package_findings()
    facts, timeout_s = GpuInfo.here(os.environ), TrainerConfig().probe_timeout_s
    if causes := list(obstacles(facts, wanted=1)):
        yield from (Finding("devices", "warn", cause) for cause in causes)
    else:
        driver = ".".join(map(str, facts.driver_cuda or ()))
        yield Finding(
            "devices",
            "pass",
            f"{facts.usable} GPU(s); the driver serves CUDA {driver}, torch needs {facts.torch_cuda}.",
        )
        yield check_compiler(timeout_s)
    yield check_flash_attn(timeout_s)
    yield from use_writable_caches()
    variables = [
        f"{name}={value}" if HARMLESS.fullmatch(name) else name
        for name, value in sorted(os.environ.items())
        if NAMED.match(name)
    ]
    yield Finding("environment", "pass", ", ".join(variables) or "No variable of note is set.")
