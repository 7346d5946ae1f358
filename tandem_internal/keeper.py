"""The keeper: a small parent of a process for a user's code, which leaves none of that process's
descendants alive.

The kernel can kill a child when its parent dies, but not that child's own children, and a process
group does not hold those that begin a session. Every orphan falls to the keeper instead, so it can
find them all.
"""

import ctypes
import os
import resource
import signal
import sys
from contextlib import suppress
from typing import NoReturn

import psutil

from tandem_internal.machine import STOP_SIGNALS

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
END_SIGNAL = signal.SIGUSR2
"""It tells a keeper to end all that it keeps. The death of the keeper's parent sends it too."""
AWAITED = END_SIGNAL, signal.SIGCHLD


def prctl(option: int, value: int) -> None:
    """Set an attribute of this process. Only Linux has them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def fork_under_keeper(parent: int, descriptor: int) -> None:
    """Fork, and return in the child, which alone has `descriptor`.

    This process keeps it, and ends as it does.
    """
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [*AWAITED, *STOP_SIGNALS])
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, END_SIGNAL)
    if os.getppid() != parent:  # It has died before it could send the signal.
        os._exit(1)
    if child := os.fork():
        os.close(descriptor)
        status = _wait_for(child)
        kill_children_but(set())
        _end_with(status)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, AWAITED)


def _wait_for(child: int) -> int:
    """Return the child's exit code. Orphans are reaped meanwhile."""
    while True:
        if signal.sigwait(AWAITED) == END_SIGNAL:
            kill_one(child)
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            if waited[0] == child:
                return os.waitstatus_to_exitcode(waited[1])


def _end_with(status: int) -> NoReturn:
    if status < 0:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # Only the child's core is of use.
        with suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_SETMASK, [])
        os.kill(os.getpid(), -status)
    os._exit(status)


def children() -> set[int]:
    return {child.pid for child in psutil.Process().children()}


def kill_children_but(kept: set[int]) -> None:
    """Kill the other children of a subreaper.

    Theirs then become its own, so it goes on until none is left.
    """
    while others := children() - kept:
        killed = set(filter(kill_one, others))
        kept = kept | (others - killed)
        for pid in killed:
            with suppress(ChildProcessError):
                os.waitpid(pid, 0)


def kill_one(pid: int) -> bool:
    """Kill a process, and return whether that was allowed.

    One that runs under sudo cannot be killed.
    """
    try:
        os.kill(pid, signal.SIGKILL)
    except OSError:
        return False
    return True
