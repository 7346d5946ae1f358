"""Keep vLLM from kernels that it would have to compile with a CUDA toolkit that the node lacks."""

import os
import re
import shutil
import subprocess
from pathlib import Path

DEFAULT_CUDA_HOME = "/usr/local/cuda"
# DeepGEMM needs this release for a B200. With an older one, CUTLASS's prebuilt kernels are the
# safer choice anywhere.
OLDEST_NVCC = (12, 9)


def avoid_kernels_that_need_nvcc() -> None:
    """Turn off DeepGEMM, unless it can compile its fp8 kernels at start or the user has chosen.

    This must run on the engine's node, since the driver's may have other software.
    """
    if _nvcc_release() < OLDEST_NVCC:
        os.environ.setdefault("VLLM_USE_DEEP_GEMM", "0")


def _nvcc_release() -> tuple[int, ...]:
    """Return the release of the nvcc that DeepGEMM would find, or () if there is none that runs."""
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    on_path = None if home else shutil.which("nvcc")
    nvcc = on_path or Path(home or DEFAULT_CUDA_HOME, "bin", "nvcc")
    try:
        answer = subprocess.run([nvcc, "--version"], capture_output=True, text=True, timeout=60)
    except (OSError, subprocess.TimeoutExpired):
        return ()
    release = re.search(r"release (\d+)\.(\d+)", answer.stdout)
    return tuple(map(int, release.groups())) if release else ()
