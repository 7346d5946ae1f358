"""Install Tandem into this interpreter, with the torch and vLLM that the NVIDIA driver serves.

Run it in the repository, as `python -m scripts.install`. With --dry-run it only prints its
commands.
"""

import argparse
import platform
import shlex
import subprocess
import sys

from single_controller.base.gpus import GpuInfo

PINNED = ["-c", "constraints.txt", "--editable"]
VLLM_FOR_CUDA_12 = (
    "https://github.com/vllm-project/vllm/releases/download/v0.32.0/"
    f"vllm-0.32.0+cu129-cp38-abi3-manylinux_2_28_{platform.machine()}.whl"
)


def commands(driver_cuda: tuple[int, int] | None) -> list[list[str]]:
    """Return the commands that install it. Each starts with a module to run."""
    if driver_cuda is None:
        return [["pip", "install", *PINNED, "."]]
    if driver_cuda >= (13, 0):
        return [["pip", "install", *PINNED, ".[vllm]"]]
    # Unlike pip, uv can take just torch's packages from torch's own index.
    if driver_cuda >= (12, 0):
        return [
            ["pip", "install", "uv"],
            ["uv", "pip", "install", "--torch-backend=cu129", *PINNED, ".", VLLM_FOR_CUDA_12],
        ]
    major, minor = driver_cuda
    sys.exit(
        f"The NVIDIA driver serves CUDA up to {major}.{minor}, and torch needs 12 or later. Update "
        "the driver."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dry-run", action="store_true")
    is_dry = parser.parse_args().dry_run
    for command in commands(GpuInfo.here({}).driver_cuda):
        print(shlex.join(command), flush=True)
        if not is_dry and (status := subprocess.call([sys.executable, "-m", *command, "--quiet"])):
            sys.exit(status)


if __name__ == "__main__":
    main()
