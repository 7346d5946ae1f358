"""Recognise known failures of workers by their error text, and suggest a fix for each."""

import re
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from config.errors import RunError, UserError
from config.schema import ROLLOUT
from single_controller.base.errors import WorkerError

NOT_OUT_OF_MEMORY = r"(?s)\A(?!.*(out of memory|busy or unavailable))"
IN_CUDA_GRAPH = "in capture_model|in capture_begin|in replay|stream is capturing|during capture"
FIXES = {
    r"(?s)\A[^\n]* in (connect|probe_).*(out of memory|busy or unavailable)": (
        "Another job holds that GPU: see nvidia-smi."
    ),
    rf"{NOT_OUT_OF_MEMORY}([^\n]* in (connect|probe_collectives)\b|.*NCCL error)": (
        "The ranks cannot exchange data. Try NCCL_P2P_DISABLE=1 (peer-to-peer between GPUs), a "
        "larger /dev/shm (--shm-size=16g), and NCCL_SOCKET_IFNAME and GLOO_SOCKET_IFNAME set to "
        "the interface that joins the nodes. NCCL_DEBUG=INFO puts details into the ranks' logs."
    ),
    rf"{NOT_OUT_OF_MEMORY}.*({IN_CUDA_GRAPH})": (
        f"vLLM failed to capture or replay a CUDA graph. Set {ROLLOUT}.enforce_eager=true."
    ),
    r"signal SIGFPE": (
        "In a matrix product on an H20, this is a fault of cuBLAS before 12.4.5.8. Upgrade the "
        "nvidia-cublas package, and take any older cuBLAS out of LD_LIBRARY_PATH."
    ),
    r"signal SIGBUS": "/dev/shm may be full. Start the container with --shm-size=16g.",
    r"signal SIGILL": "A library was built for a newer processor than this one.",
    r"Free memory on device": (
        "Another job may hold that GPU: see nvidia-smi. Otherwise lower "
        f"{ROLLOUT}.gpu_memory_utilization."
    ),
    r"No available memory for the cache blocks|KV cache is needed, which is larger than": (
        "vLLM has too little GPU memory for its KV cache. Remove or raise "
        f"{ROLLOUT}.gpu_memory_utilization, raise {ROLLOUT}.tensor_model_parallel_size, or lower "
        f"{ROLLOUT}.max_num_batched_tokens or the length limits."
    ),
    r"exceeds available Mamba cache blocks": (
        "Each running sequence needs a recurrent state in vLLM's cache. Lower "
        f"{ROLLOUT}.max_num_seqs as it says."
    ),
    r"(?s)flashinfer.*(nvcc|[Nn]inja|cubin)": (
        "vLLM chose a FlashInfer kernel that is not installed. Run `vllm download-kernels` where "
        f"there is internet, or set +{ROLLOUT}.engine_kwargs.vllm.attention_backend=TRITON_ATTN."
    ),
    r"one instance per process": (
        "vLLM did not release its memory, so it cannot start twice in this process. Start the "
        "command again, or use trainer.launcher=ray."
    ),
}
"""Each regular expression is searched for in a failure's report, and maps to the fix to suggest."""


@contextmanager
def suggesting_fixes() -> Iterator[None]:
    """Add the known fixes to the message or the notes of an exception that leaves the block."""
    try:
        yield
    except WorkerError as error:
        error.args = ("\n".join([str(error), *_fixes_for(str(error))]),)
        raise
    except (RunError, UserError):
        raise
    except Exception as error:  # A local worker's exception keeps its type and traceback.
        for fix in _fixes_for("".join(traceback.format_exception(error))):
            error.add_note(fix)
        raise


def _fixes_for(report: str) -> list[str]:
    return [f"Fix: {fix}" for pattern, fix in FIXES.items() if re.search(pattern, report)]
