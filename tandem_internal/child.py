"""Start one of Tandem's modules in a process, talk to it, and kill it with all its descendants.

A kept child ends with the thread that started it, since that is when the kernel signals its keeper.
So start children on a thread that lasts. This module imports only the standard library.
"""

import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress

from tandem_internal.channel import Channel
from tandem_internal.paths import TANDEM_ROOT

# Tandem's folder is first on the path only until its packages are imported. The keeper is forked
# before the module is imported, so that it stays small.
BOOTSTRAP = """
import socket, sys
sys.path.insert(0, sys.argv.pop())
if {is_kept}:
    from tandem_internal.keeper import keep
    keep({parent}, {descriptor})
from tandem_internal.channel import Channel
channel = Channel(socket.socket(fileno={descriptor}))
from {module} import serve
del sys.path[0]
serve(channel)
"""
END_SIGNAL = signal.SIGUSR2
"""It tells a keeper to end all that it keeps. The death of the keeper's parent sends it too."""
KEEPER_WAIT_S = 10.0
LONGEST_TIMEOUT_S = 1e6
"""A socket takes no infinite timeout."""


class Child:
    """A process, in a session of its own, that calls the module's `serve` with a `Channel`.

    A child that `is_kept` is for a user's code, and `process` is then its keeper, which ends when
    and as it does. Any other child decides for itself when to end. Only a child that `is_trusted`
    can send pickles. `timeout_s` limits each wait on the channel, `flags` are Python's, and
    the streams are those of `subprocess.Popen`.
    """

    def __init__(
        self,
        module: str,
        variables: Mapping[str, str] = os.environ,
        *,
        is_kept: bool = True,
        is_trusted: bool = False,
        timeout_s: float | None = None,
        flags: Sequence[str] = (),
        stdin: int | None = subprocess.DEVNULL,
        stdout: int | None = None,
        stderr: int | None = None,
    ) -> None:
        own_end, other_end = socket.socketpair()
        own_end.settimeout(timeout_s and min(timeout_s, LONGEST_TIMEOUT_S))
        self.channel = Channel(own_end, unpickles=is_trusted)
        with other_end:
            bootstrap = BOOTSTRAP.format(
                module=module, is_kept=is_kept, parent=os.getpid(), descriptor=other_end.fileno()
            )
            self.process = subprocess.Popen(
                # -P keeps the working directory off the path.
                [sys.executable, "-P", "-u", *flags, "-c", bootstrap, str(TANDEM_ROOT)],
                pass_fds=[other_end.fileno()],
                start_new_session=True,
                env={"OMP_NUM_THREADS": "1", **variables} if is_kept else variables,
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
            )

    def kill(self, wait_s: float = 0) -> str:
        """End a kept child with all its descendants, and return how it ended.

        Its channel is closed first, and it then has `wait_s` to end by itself.
        """
        if self.process.returncode is not None:  # Its id may belong to another process by now.
            return how_it_ended(self.process.returncode)
        self.channel.close()
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(wait_s)
        self.process.send_signal(END_SIGNAL)
        self.process.send_signal(signal.SIGCONT)
        with suppress(subprocess.TimeoutExpired):
            self.process.wait(KEEPER_WAIT_S)
        return kill_group(self.process)  # This is for a keeper that was itself killed.


def kill_group(process: subprocess.Popen[bytes]) -> str:
    """Kill a process with its process group, and return how it ended."""
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    return how_it_ended(process.wait())


def how_it_ended(status: int) -> str:
    """Return an exit code in words, such as `exit status 1` or `signal SIGSEGV`."""
    return f"signal {signal.Signals(-status).name}" if status < 0 else f"exit status {status}"
