"""Start a process for a user's code: it can be killed with all that it starts, and does not outlive its parent."""

import ctypes
import os
import signal
import socket
import subprocess
import sys
from contextlib import suppress

from config.system.machine import STOP_SIGNALS
from config.system.user_code import TANDEM_ROOT

PR_SET_PDEATHSIG = 1
# Tandem's folder leads the path only until its packages are imported; -P keeps the working directory off it.
BOOTSTRAP = (
    "import sys; sys.path.insert(0, sys.argv.pop(1)); from reward.spawn import settle; from {module} import serve; "
    "del sys.path[0]; settle(); serve(int(sys.argv.pop(1)))"
)


def spawn(module: str) -> tuple[subprocess.Popen[bytes], socket.socket]:
    """It calls the module's `serve` with the descriptor of the socket's other end."""
    ours, theirs = socket.socketpair()
    with theirs:
        command = [
            sys.executable,
            "-P",
            "-u",
            "-c",
            BOOTSTRAP.format(module=module),
            str(TANDEM_ROOT),
            str(theirs.fileno()),
        ]
        environment = {"OMP_NUM_THREADS": "1", **os.environ}
        process = subprocess.Popen(
            command, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, start_new_session=True, env=environment
        )
    return process, ours


def settle() -> None:
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    if os.environ.get("PYTHONBREAKPOINT") != "0":
        sys.breakpointhook = _refuse_breakpoint


def _refuse_breakpoint(*_: object, **__: object) -> None:
    raise RuntimeError(
        "breakpoint() has no terminal here: reward functions and tools run in processes of their own, with either "
        "launcher. Call the function from a script to step through it."
    )


def kill(process: subprocess.Popen[bytes]) -> str:
    """Ends it with its process group, and says how it ended."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    status = process.wait()
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
