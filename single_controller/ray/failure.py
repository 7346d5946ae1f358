"""Build the errors that say which worker failed, where and why."""

import re
import signal
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

import ray

from config.errors import first_line
from single_controller.base.errors import Fault, WorkerError
from single_controller.base.group import Location
from single_controller.ray.actor import RemoteException, log_start_marker
from single_controller.ray.heartbeat import HeartbeatMonitor

# faulthandler describes a signal as the C library does, except that some versions hyphenate
# "Floating point".
SIGNALS = {signal.strsignal(number): number.name for number in signal.Signals}
STACK_LINES = 12
# gloo, NCCL and CUDA raise these when a peer, the network or the device fails. The last is Tandem's
# own.
INFRASTRUCTURE_ERRORS = re.compile(
    r"^Dist\w*Error|Connection (closed|reset) by peer|Timed out waiting"
    r"|NCCL.*(remote process|aborted|timeout)"
    r"|uncorrectable (ECC|NVLink)|unspecified launch failure|^LostProcessError"
)
Failure: TypeAlias = RemoteException | ray.exceptions.RayError
"""An exception of the worker's code, or Ray's report that the worker has died."""


def failure_error(
    failure: Failure, rank: int, phase: str, location: Location, log_file: Path | None, stack: str
) -> Exception:
    """Return the error to raise for a rank that raised or died.

    `stack` is from its last heartbeat.
    """
    if isinstance(failure, RemoteException):
        if failure.user_error:
            return failure.user_error
        fault = Fault.PROCESS if INFRASTRUCTURE_ERRORS.search(failure.cause) else Fault.EXCEPTION
        fault = Fault.MEMORY if failure.is_out_of_memory else fault
        message = f"failed in {phase}: {failure.cause}\n{failure.trace.rstrip()}"
    else:
        is_alive = any(node["Alive"] for node in ray.nodes() if node["NodeID"] == location.node_id)
        fault = Fault.PROCESS if is_alive else Fault.NODE
        cause = _cause_of_death(failure, fault, _process_output(log_file, location.pid))
        message = f"died in {phase}: {cause}"
        if stack and "Python stack" not in cause:
            message += f"\nIts Python stack shortly before:\n{stack}"
    log = f"\nIts log is {log_file}" if log_file else ""
    return WorkerError(
        f"Worker {_describe_rank(rank, location)} {message}{log}", rank, phase, fault
    )


def stall_error(
    stalled: list[int], phase: str, monitor: HeartbeatMonitor, locations: list[Location]
) -> WorkerError:
    """Return the error for a call that made no progress, with the Python stack of every rank."""
    if len(stalled) == len(locations) > 1:
        who = "No rank is ahead of the others."
    else:
        state = (
            "gives no sign of life: it is frozen or cut off" if monitor.silent_ranks() else "lags"
        )
        who = (
            f"Worker {', '.join(_describe_rank(rank, locations[rank]) for rank in stalled)} "
            f"{state}."
        )
    ranks_by_stack = defaultdict(list)
    for rank, heartbeat in enumerate(monitor.heartbeats):
        ranks_by_stack[heartbeat.stack].append(rank)
    stacks = "".join(
        f"\nThe Python stack of rank(s) {ranks}:\n{stack}"
        for stack, ranks in ranks_by_stack.items()
    )
    return WorkerError(
        f"No progress in {phase} for {monitor.timeout.seconds:g} s ({monitor.timeout.key}). "
        f"{who}{stacks}",
        stalled[0],
        phase,
        Fault.PROCESS,
    )


def _describe_rank(rank: int, location: Location) -> str:
    return f"rank {rank} on {location.hostname} (pid {location.pid})"


def _process_output(log_file: Path | None, pid: int) -> str:
    """Return the part of a rank's log that this process wrote."""
    if not log_file or not log_file.is_file():
        return ""
    return log_file.read_text(errors="replace").rpartition(log_start_marker(pid))[2]


def _cause_of_death(error: ray.exceptions.RayError, fault: Fault, output: str) -> str:
    if fatal := re.search(r"Fatal Python error: (.*)\n", output):
        stacks = output[fatal.end() :]
        current = stacks[max(stacks.find("Current thread"), 0) :]
        stack = current.strip().split("\n\n")[0].splitlines()
        name = SIGNALS.get(fatal[1].replace("-", " "), fatal[1])
        return f"signal {name}. Its last Python stack:\n" + "\n".join(stack[:STACK_LINES])
    if isinstance(error, ray.exceptions.OutOfMemoryError):
        return (
            "Ray killed it for lack of host memory. Use fewer workers per node or less offload. "
            f"{first_line(error)}"
        )
    if fault is Fault.NODE:
        return "its node left the cluster. Check that machine and its network."
    return (
        "it ended without a word, as after SIGKILL. That comes from `kill -9`, a scheduler's "
        "memory limit or the kernel's out-of-memory killer: see `dmesg` on that host."
    )
