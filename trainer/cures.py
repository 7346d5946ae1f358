"""Known cures for a worker's failure, by what its report says."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

from config.schema import ROLLOUT
from single_controller.ray import WorkerError

NOT_FULL = r"(?s)\A(?!.*(out of memory|busy or unavailable))"
CURES = {
    r"(?s)\A[^\n]* in (connect|probe_).*(out of memory|busy or unavailable)": (
        "Another job holds that GPU: see nvidia-smi."
    ),
    rf"{NOT_FULL}([^\n]* in (connect|probe_collectives)\b|.*NCCL error)": (
        "The ranks cannot exchange data. Try NCCL_P2P_DISABLE=1 (peer-to-peer between GPUs), a larger /dev/shm "
        "(--shm-size=16g), and NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME set to the interface that joins the nodes. "
        "NCCL_DEBUG=INFO puts details into the ranks' logs."
    ),
    rf"{NOT_FULL}.*(in capture_model|in capture_begin|in replay|stream is capturing|during capture)": (
        f"vLLM failed to capture or replay a CUDA graph. Set {ROLLOUT}.enforce_eager=true."
    ),
    r"signal SIGFPE": (
        "In a matrix product on an H20, this is a fault of cuBLAS before 12.4.5.8. Upgrade the nvidia-cublas package, "
        "and take any older cuBLAS out of LD_LIBRARY_PATH."
    ),
    r"signal SIGBUS": "/dev/shm may be full. Start the container with --shm-size=16g.",
    r"signal SIGILL": "A library was built for a newer processor than this one.",
    r"(?s)\A[^\n]* in (update_|compute_).*(out of|allocate) memory": (
        "If smaller token budgets do not help, one sequence or the model itself is too large. "
        "`python -m trainer.doctor --gpu-memory GIB` says what would fit."
    ),
    r"(?s)\A[^\n]* in (start_engine|sync_weights|generate).*(out of memory|Free memory on device)": (
        f"Lower {ROLLOUT}.gpu_memory_utilization, raise {ROLLOUT}.tensor_model_parallel_size, and see nvidia-smi for "
        "other jobs."
    ),
}


@contextmanager
def suggesting_cures() -> Iterator[None]:
    try:
        yield
    except WorkerError as error:
        cures = [f"Cure: {cure}" for pattern, cure in CURES.items() if re.search(pattern, str(error))]
        error.args = ("\n".join([str(error), *cures]),)
        raise
