"""Start a process for a user's code that can be killed with all its descendants, none of which
outlives its parent."""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress

from tandem_internal.keeper import END_SIGNAL, fork_under_keeper
from tandem_internal.machine import STOP_SIGNALS
from tandem_internal.paths import TANDEM_ROOT

# Tandem's folder is first on the path only until its packages are imported; -P keeps the working
# directory off it.
BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from tandem_internal.spawn import "
    "set_up_child; set_up_child({parent}, {descriptor}); from {module} import serve; del "
    "sys.path[0]; serve({descriptor})"
)
KEEPER_WAIT_S = 10.0


def spawn(
    module: str, environment: Mapping[str, str] = os.environ
) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a process that calls the module's `serve` with one end of a socket.

    Return its keeper, which ends when and as it does, and the other end.
    """
    parent_end, child_end = socket.socketpair()
    with child_end:
        descriptor = child_end.fileno()
        bootstrap = BOOTSTRAP.format(module=module, parent=os.getpid(), descriptor=descriptor)
        process = subprocess.Popen(
            [sys.executable, "-P", "-u", "-c", bootstrap, str(TANDEM_ROOT)],
            pass_fds=[descriptor],
            stdin=subprocess.DEVNULL,
            start_new_session=True,
            env={"OMP_NUM_THREADS": "1", **environment},
        )
    return process, parent_end


def set_up_child(parent: int, descriptor: int) -> None:
    """Get a keeper, leave stop signals to the parent, and refuse `breakpoint()`."""
    os.set_inheritable(descriptor, False)
    fork_under_keeper(parent, descriptor)
    _survive_stop_signals()
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse_breakpoint


def _survive_stop_signals() -> None:
    """Outlast the signal that a scheduler sends to all of a job, but let this process's children be
    terminated.

    A signal that is ignored or blocked stays so in a new program, whereas a handler is dropped. A
    fork keeps the handler, so it is removed there, with the signals held back until then.
    """

    def pass_over(*_: object) -> None:
        pass

    def hold() -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, STOP_SIGNALS)

    def release() -> None:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)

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


def kill(keeper: subprocess.Popen[bytes]) -> str:
    """Kill what `spawn` has started, with all its descendants, and return how it ended, such as
    `exit status 1`."""
    keeper.send_signal(END_SIGNAL)
    keeper.send_signal(signal.SIGCONT)
    with suppress(subprocess.TimeoutExpired):
        keeper.wait(KEEPER_WAIT_S)
    return kill_group(keeper)  # This is for a keeper that was itself killed.


def kill_group(process: subprocess.Popen[bytes]) -> str:
    """Kill a process with its process group, and return how it ended."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return how_it_ended(process.wait())


def how_it_ended(status: int) -> str:
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
