"""Start a process for a user's code that can be killed with all its children, and does not outlive its parent."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from config.system.machine import STOP_SIGNALS
from config.system.user_code import TANDEM_ROOT

PR_SET_PDEATHSIG, PR_SET_CHILD_SUBREAPER = 1, 36
# Tandem's folder is first on the path only until its packages are imported; -P keeps the working directory off it.
BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from config.system.spawn import set_up_child; "
    "from {module} import serve; del sys.path[0]; set_up_child(); serve(int(sys.argv.pop(1)))"
)


def spawn(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """Start a process that calls the module's `serve` with one end of a socket, and return it with the other end."""
    parent_end, child_end = socket.socketpair()
    with child_end:
        descriptor, bootstrap = child_end.fileno(), BOOTSTRAP.format(module=module)
        command = [sys.executable, "-P", "-u", "-c", bootstrap, str(TANDEM_ROOT), str(descriptor)]
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        process = subprocess.Popen(
            command, pass_fds=[descriptor], stdin=subprocess.DEVNULL, start_new_session=True, env=environment
        )
    return process, parent_end


def prctl(option: int, value: int) -> None:
    """Set an attribute of this process. Only Linux has them."""
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(option, ctypes.c_ulong(value))


def set_up_child() -> None:
    """Make this process die with its parent, leave stop signals to that parent, and refuse `breakpoint()`."""
    prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse_breakpoint


def _refuse_breakpoint(*_: object, **__: object) -> None:
    raise RuntimeError(
        "breakpoint() has no terminal here: reward functions, tools and agents run in processes of their own, with "
        "either launcher. Call the function from a script to step through it."
    )


def kill(process: subprocess.Popen[bytes]) -> str:
    """Kill the process with its process group, and return how it ended, such as `exit status 1`."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return how_it_ended(process.wait())


def how_it_ended(status: int) -> str:
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
