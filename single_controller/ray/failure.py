"""Say which worker failed, where and why."""

import re
from pathlib import Path
from typing import TypeAlias

import ray

from config.errors import RunError, UserError, first_line
from single_controller.ray.host import Location, Raised, start_line

# faulthandler's words for each signal that it catches.
SIGNALS = {
    "Segmentation fault": "SIGSEGV",
    "Floating point exception": "SIGFPE",
    "Floating-point exception": "SIGFPE",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
}
STACK_LINES = 12
Failure: TypeAlias = Raised | ray.exceptions.RayError


class WorkerError(RunError):
    """A worker raised or died. Its group has been stopped."""

    def __init__(self, message: str, rank: int, phase: str) -> None:
        super().__init__(message)
        self.rank = rank
        self.phase = phase


def culprit(failures: dict[int, Failure]) -> int:
    """The rank that failed first. The peers of a dead rank raise too, in their next collective."""

    def order(rank: int) -> float:
        failure = failures[rank]
        return failure.time if isinstance(failure, Raised) else 0

    return min(failures, key=order)


def explain(failure: Failure, rank: int, phase: str, location: Location, log_file: Path | None) -> Exception:
    if isinstance(failure, Raised) and failure.user_error:
        return failure.user_error
    place = f"Worker rank {rank} on {location.hostname} (pid {location.pid})"
    if isinstance(failure, Raised):
        message = f"{place} failed in {phase}: {failure.cause}\n{failure.trace.rstrip()}"
    else:
        message = f"{place} died in {phase}: {_cause_of_death(failure, _last_words(log_file, location.pid))}"
    return WorkerError(message + (f"\nIts log is {log_file}" if log_file else ""), rank, phase)


def _last_words(log_file: Path | None, pid: int) -> str:
    if not log_file or not log_file.is_file():
        return ""
    return log_file.read_text(errors="replace").rpartition(start_line(pid))[2]


def _cause_of_death(error: ray.exceptions.RayError, output: str) -> str:
    if fatal := re.search(r"Fatal Python error: (.*)\n", output):
        stacks = output[fatal.end() :]
        stack = stacks[max(stacks.find("Current thread"), 0) :].strip().split("\n\n")[0].splitlines()
        return f"signal {SIGNALS.get(fatal[1], fatal[1])}. Its last Python stack:\n" + "\n".join(stack[:STACK_LINES])
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return f"Ray killed it for want of host memory. Use fewer workers per node or less offload. {first_line(error)}"
    if "node has died" in str(error) or "node was terminated" in str(error):
        return "its node left the cluster. Check that machine and its network."
    return (
        "it ended without a word, as after SIGKILL. That comes from `kill -9`, a scheduler's memory limit "
        "or the kernel's out-of-memory killer: see `dmesg` on that host."
    )


def startup_timeout(missing: list[int], timeout_s: float) -> UserError:
    return UserError(
        f"Worker(s) {missing} did not start within {timeout_s:g} s. Check that Tandem is installed on every node, "
        "or raise trainer.ray_wait_register_center_timeout."
    )
