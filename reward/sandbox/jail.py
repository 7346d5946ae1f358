"""Run `program.py` within limits. This file is started as a script, and uses the standard library alone."""

import ctypes
import json
import os
import resource
import signal
import sys
from contextlib import suppress
from pathlib import Path

CLONE_NEWUSER, CLONE_NEWPID, CLONE_NEWNET, CLONE_NEWIPC = 0x10000000, 0x20000000, 0x40000000, 0x08000000
PR_SET_PDEATHSIG, PR_SET_NO_NEW_PRIVS = 1, 38
NOBODY = 65534
libc = ctypes.CDLL(None)


def main(limits: dict[str, int]) -> None:
    if os.getuid() == 0:
        with suppress(OSError):  # A container may know no other user.
            _give_up_root()
    is_isolated = libc.unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC) == 0
    libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # Outside a user namespace, the limit counts all of the user's threads. Inside, it counts the two that wait.
    processes = limits["processes"] + (2 if is_isolated else _own_threads())
    # The first child is the namespace's init: when it ends, so does all that the program has started.
    for _ in range(2 if is_isolated else 0):
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os._exit(status if status >= 0 else 128 - status)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for kind, limit in (
        (resource.RLIMIT_AS, limits["memory"]),
        (resource.RLIMIT_FSIZE, limits["output"]),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_CPU, limits["seconds"]),
        (resource.RLIMIT_CORE, 0),
    ):
        ceiling = resource.getrlimit(kind)[1]
        resource.setrlimit(kind, (limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling),) * 2)
    os.execv(sys.executable, [sys.executable, "-I", "-X", "utf8", "program.py"])


def _give_up_root() -> None:
    """No limit on processes binds root. Where root alone may read the interpreter, it keeps root's files."""
    folders = [
        Path(sys.executable).parent,
        Path(sys.executable).resolve().parent,
        Path(os.__file__).parent,
        Path.cwd().parent,
    ]
    if all(level.stat().st_mode & 0o001 for folder in folders for level in (folder, *folder.parents)):
        os.chown(".", NOBODY, NOBODY)
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    else:
        os.setresuid(NOBODY, 0, 0)


def _own_threads() -> int:
    threads = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            threads += len(list((process / "task").iterdir())) * (process.stat().st_uid == os.getuid())
    return threads


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
