"""The errors with which a group of workers fails."""

import re
import sys
from enum import Enum, auto

from config.errors import RunError, UserError

WAIT_KEY = "trainer.ray_wait_register_center_timeout"
# Only torch's GPU allocator has an exception of its own. Its CPU allocator, CUDA, cuBLAS, NCCL and
# vLLM raise these.
FAILED_ALLOCATION = re.compile(
    r"DefaultCPUAllocator: can't allocate memory|CUDA (driver )?error: out of memory"
    r"|CUBLAS_STATUS_ALLOC_FAILED|Cuda failure \d* ?'out of memory'",
    re.IGNORECASE,
)


class Fault(Enum):
    """The kind of a worker's failure, which decides whether and how the run recovers."""

    EXCEPTION = auto()
    """The worker's own code raised, and would do so again."""
    MEMORY = auto()
    """An allocation failed."""
    PROCESS = auto()
    """The worker died, hung, or lost its peers or its device."""
    NODE = auto()
    """The worker's node left the cluster."""


class WorkerError(RunError):
    """A worker raised, died or hung in the call that `phase` names. Its group has been stopped."""

    def __init__(self, message: str, rank: int, phase: str, fault: Fault) -> None:
        super().__init__(message)
        self.rank = rank
        self.phase = phase
        self.fault = fault


class MissingDevicesError(UserError):
    """The cluster did not grant the devices that the launch asks for."""


def is_out_of_memory(error: BaseException) -> bool:
    """Return whether this exception, or one that it was raised from, is a failed allocation."""
    # A process that has not imported torch cannot have its error, and must not import it for this.
    torch_error = getattr(sys.modules.get("torch"), "OutOfMemoryError", MemoryError)
    if isinstance(error, MemoryError | torch_error):
        return True
    if isinstance(error, RuntimeError) and FAILED_ALLOCATION.search(str(error)):
        return True
    return error.__cause__ is not None and is_out_of_memory(error.__cause__)
