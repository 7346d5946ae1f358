"""Say which worker failed, where and why."""

import re
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

import ray

from config.errors import UserError, first_line
from single_controller.base.errors import WAIT_KEY, Fault, WorkerError
from single_controller.base.group import Location
from single_controller.ray.heartbeat import HeartbeatMonitor
from single_controller.ray.host import Raised, start_line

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
# What gloo, NCCL and CUDA raise when a peer, the network or the device fails.
OUTSIDE_CAUSES = re.compile(
    r"^Dist\w*Error|Connection (closed|reset) by peer|Timed out waiting|NCCL.*(remote process|aborted|timeout)"
    r"|uncorrectable (ECC|NVLink)|unspecified launch failure"
)
Failure: TypeAlias = Raised | ray.exceptions.RayError


def culprit(failures: dict[int, Failure]) -> int:
    """The rank that failed first. The peers of a dead rank raise too, in their next collective."""

    def order(rank: int) -> float:
        failure = failures[rank]
        return failure.time if isinstance(failure, Raised) else 0

    return min(failures, key=order)


def explain(
    failure: Failure, rank: int, phase: str, location: Location, log_file: Path | None, stack: str
) -> Exception:
    """`stack` is from the worker's last pulse."""
    if isinstance(failure, Raised) and failure.user_error:
        return failure.user_error
    if isinstance(failure, Raised):
        fault = Fault.PROCESS if OUTSIDE_CAUSES.search(failure.cause) else Fault.EXCEPTION
        fault = Fault.MEMORY if failure.is_out_of_memory else fault
        message = f"failed in {phase}: {failure.cause}\n{failure.trace.rstrip()}"
    else:
        fault = Fault.PROCESS if _node_is_alive(location) else Fault.NODE
        cause = _cause_of_death(failure, fault, _last_words(log_file, location.pid))
        message = f"died in {phase}: {cause}"
        if stack and "Python stack" not in cause:
            message += f"\nIts Python stack shortly before:\n{stack}"
    log = f"\nIts log is {log_file}" if log_file else ""
    return WorkerError(f"Worker {_place(rank, location)} {message}{log}", rank, phase, fault)


def stall(laggards: list[int], phase: str, watch: HeartbeatMonitor, locations: list[Location]) -> WorkerError:
    if len(laggards) == len(locations) > 1:
        who = "No rank is ahead of the others."
    else:
        how = "gives no sign of life: it is frozen or cut off" if watch.silent() else "lags"
        who = f"Worker {', '.join(_place(rank, locations[rank]) for rank in laggards)} {how}."
    ranks_by_stack = defaultdict(list)
    for rank, heartbeat in enumerate(watch.heartbeats):
        ranks_by_stack[heartbeat.stack].append(rank)
    stacks = "".join(f"\nThe Python stack of rank(s) {ranks}:\n{stack}" for stack, ranks in ranks_by_stack.items())
    message = f"No progress in {phase} for {watch.timeout.seconds:g} s ({watch.timeout.key}). {who}{stacks}"
    return WorkerError(message, laggards[0], phase, Fault.PROCESS)


def _place(rank: int, location: Location) -> str:
    return f"rank {rank} on {location.hostname} (pid {location.pid})"


def _node_is_alive(location: Location) -> bool:
    return any(node["Alive"] for node in ray.nodes() if node["NodeID"] == location.node_id)


def _last_words(log_file: Path | None, pid: int) -> str:
    if not log_file or not log_file.is_file():
        return ""
    return log_file.read_text(errors="replace").rpartition(start_line(pid))[2]


def _cause_of_death(error: ray.exceptions.RayError, fault: Fault, output: str) -> str:
    if fatal := re.search(r"Fatal Python error: (.*)\n", output):
        stacks = output[fatal.end() :]
        stack = stacks[max(stacks.find("Current thread"), 0) :].strip().split("\n\n")[0].splitlines()
        return f"signal {SIGNALS.get(fatal[1], fatal[1])}. Its last Python stack:\n" + "\n".join(stack[:STACK_LINES])
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return f"Ray killed it for want of host memory. Use fewer workers per node or less offload. {first_line(error)}"
    if fault is Fault.NODE:
        return "its node left the cluster. Check that machine and its network."
    return (
        "it ended without a word, as after SIGKILL. That comes from `kill -9`, a scheduler's memory limit "
        "or the kernel's out-of-memory killer: see `dmesg` on that host."
    )


def startup_timeout(missing: list[int], timeout_s: float) -> UserError:
    return UserError(
        f"Worker(s) {missing} did not start within {timeout_s:g} s. Check that Tandem is installed on every node, "
        f"or raise {WAIT_KEY}."
    )
