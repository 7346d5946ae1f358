"""Run `program.py` within limits.

This file is started as a script, and uses the standard library alone.
"""

import ctypes
import json
import math
import os
import resource
import signal
import struct
import sys
from contextlib import suppress
from pathlib import Path

CLONE_NEWUSER = 0x10000000
CLONE_NEWPID = 0x20000000
CLONE_NEWNET = 0x40000000
CLONE_NEWIPC = 0x08000000
PR_SET_PDEATHSIG, PR_SET_NO_NEW_PRIVS = 1, 38
LANDLOCK_CREATE_RULESET, LANDLOCK_ADD_RULE, LANDLOCK_RESTRICT_SELF = 444, 445, 446
EXECUTE, WRITE_FILE, READ_FILE, READ_FOLDER, TRUNCATE = 1, 2, 4, 8, 1 << 14
NOBODY = 65534
libc = ctypes.CDLL(None)


def main(limits: dict, readable: list[str] | None, arguments: list[str]) -> None:
    """Enter new namespaces if the machine allows it, apply the limits, and become the program.

    `limits` holds the fields of `CodeConfig`. If there are `readable` paths, the program can open
    little else.
    """
    if os.getuid() == 0:
        with suppress(OSError):  # A container may know no other user.
            _give_up_root()
    is_isolated = libc.unshare(CLONE_NEWUSER | CLONE_NEWPID | CLONE_NEWNET | CLONE_NEWIPC) == 0
    # Landlock demands this of a process without privileges.
    libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
    # The limit also counts the two waiting parents in a user namespace, and all of the user's
    # threads outside one.
    processes = limits["max_processes"] + (2 if is_isolated else _count_user_threads())
    # The first child is the namespace's init: when it ends, so does all that the program has
    # started.
    for _ in range(2 if is_isolated else 0):
        libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        if child := os.fork():
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            os._exit(status if status >= 0 else 128 - status)
    libc.prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
    for kind, limit in (
        (resource.RLIMIT_AS, limits["memory_mb"] * 2**20),
        (resource.RLIMIT_FSIZE, limits["max_output_bytes"]),
        (resource.RLIMIT_NPROC, processes),
        (resource.RLIMIT_CPU, math.ceil(limits["timeout_s"]) + 1),
        (resource.RLIMIT_CORE, 0),
    ):
        ceiling = resource.getrlimit(kind)[1]
        allowed = limit if ceiling == resource.RLIM_INFINITY else min(limit, ceiling)
        resource.setrlimit(kind, (allowed, allowed))
    # This comes last, since counting the user's threads has to read /proc.
    if readable is not None and sys.platform == "linux":
        _confine(readable)
    options = "-I", "-X", "utf8", "-X", "int_max_str_digits=0"
    os.execv(sys.executable, [sys.executable, *options, "program.py", *arguments])


def _confine(readable: list[str]) -> None:
    """Allow only reading these paths and using the working folder, if the kernel has Landlock.

    Landlock also keeps a program from the memory and the environment of other processes.
    """
    version = libc.syscall(LANDLOCK_CREATE_RULESET, None, ctypes.c_size_t(0), 1)
    if version < 1:
        return
    # The second and the third version have each added one right.
    everything = (1 << 12 + min(version, 3)) - 1
    ruleset = libc.syscall(
        LANDLOCK_CREATE_RULESET, struct.pack("Q", everything), ctypes.c_size_t(8), 0
    )
    rights = dict.fromkeys(readable, EXECUTE | READ_FILE | READ_FOLDER)
    streams = (f"/proc/self/fd/{number}" for number in range(3))  # A program may open /dev/stdin.
    rights |= dict.fromkeys((".", "/dev/shm", "/dev/null", "/dev/zero", *streams), everything)
    for path, allowed in rights.items():
        with suppress(OSError):
            if not Path(path).is_dir():
                allowed &= EXECUTE | WRITE_FILE | READ_FILE | TRUNCATE
            rule = struct.pack("=Qi", allowed, os.open(path, os.O_PATH))
            libc.syscall(LANDLOCK_ADD_RULE, ruleset, 1, rule, 0)
    libc.syscall(LANDLOCK_RESTRICT_SELF, ruleset, 0)


def _give_up_root() -> None:
    """Become the user nobody, since no limit on processes binds root.

    Where only root may read the interpreter, just the real user changes, so the program keeps
    access to root's files.
    """
    python = Path(sys.executable)
    folders = [python.parent, python.resolve().parent, Path(os.__file__).parent, Path.cwd().parent]
    levels = (level for folder in folders for level in (folder, *folder.parents))
    if all(level.stat().st_mode & 0o001 for level in levels):
        # The user changes last, since the other three calls need root.
        os.chown(".", NOBODY, NOBODY)
        os.setgroups([])
        os.setgid(NOBODY)
        os.setuid(NOBODY)
    else:
        os.setresuid(NOBODY, 0, 0)


def _count_user_threads() -> int:
    threads = 0
    for process in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if process.stat().st_uid == os.getuid():
                threads += len(list((process / "task").iterdir()))
    return threads


if __name__ == "__main__":
    main(json.loads(sys.argv[1]), json.loads(sys.argv[2]), sys.argv[3:])
