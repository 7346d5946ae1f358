"""The keeper: a small parent of a user's process, which leaves none of its descendants alive.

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
from functools import partial
from pathlib import Path
from typing import NoReturn

import psutil

from tandem_internal.child import END_SIGNAL
from tandem_internal.machine import STOP_SIGNALS

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
CLEANER, CLEANER_WAIT_S = "tandem-cleaner", 120.0
"""The name of a process that tidies up after its owner, and how long a keeper lets it."""
AWAITED = END_SIGNAL, signal.SIGCHLD


def prctl(option: int, value: int) -> None:
    """Set an attribute of this process. Only Linux has them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def keep(parent: int, descriptor: int) -> None:
    """Fork, and return in the child, which alone has `descriptor`. This process becomes its keeper.

    The child leaves stop signals to the keeper's parent, and refuses `breakpoint()`.
    """
    # The signals are blocked before the fork, so that none is lost or ends the keeper early.
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_BLOCK, [*AWAITED, *STOP_SIGNALS])
    prctl(PR_SET_CHILD_SUBREAPER, 1)
    prctl(PR_SET_PDEATHSIG, END_SIGNAL)
    if os.getppid() != parent:  # It has died before it could send the signal.
        os._exit(1)
    if child := os.fork():
        os.close(descriptor)
        status = _wait_for(child)
        _kill_cleaners_last()
        _end_with(status)
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, AWAITED)
    _survive_stop_signals()
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse_breakpoint


def _survive_stop_signals() -> None:
    """Outlast a signal for the whole job, but let this process's children be terminated.

    A signal that is ignored or blocked stays so in a new program, whereas a handler is dropped. A
    fork keeps the handler, so it is removed there, with the signals held back until then.
    """

    def pass_over(*_: object) -> None:
        pass

    hold = partial(signal.pthread_sigmask, signal.SIG_BLOCK, STOP_SIGNALS)
    release = partial(signal.pthread_sigmask, signal.SIG_UNBLOCK, STOP_SIGNALS)

    def restore_defaults() -> None:
        for number in STOP_SIGNALS:
            if signal.getsignal(number) is pass_over:
                signal.signal(number, signal.SIG_DFL)
        release()

    for number in STOP_SIGNALS:
        signal.signal(number, pass_over)
    release()
    os.register_at_fork(before=hold, after_in_parent=release, after_in_child=restore_defaults)


def _refuse_breakpoint(*_: object, **__: object) -> None:
    raise RuntimeError(
        "breakpoint() has no terminal here: reward functions, tools and agents run in processes of "
        "their own, with either launcher. Call the function from a script to step through it."
    )


def _wait_for(child: int) -> int:
    """Return the child's exit code. Orphans are reaped meanwhile."""
    while True:
        if signal.sigwait(AWAITED) == END_SIGNAL:
            kill_one(child)
        while (waited := os.waitpid(-1, os.WNOHANG))[0]:
            if waited[0] == child:
                return os.waitstatus_to_exitcode(waited[1])


def become_cleaner() -> None:
    """Have the keepers above this process wait for it, once they have killed all else."""
    with suppress(OSError):
        Path("/proc/self/comm").write_text(CLEANER)


def _kill_cleaners_last() -> None:
    cleaners = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            cleaners += [process] if process.name() == CLEANER else []
    kill_children_but({process.pid for process in cleaners})
    psutil.wait_procs(cleaners, CLEANER_WAIT_S)
    kill_children_but(set())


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
