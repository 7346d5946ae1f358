"""Remove a process's workspaces when it has ended, however it ends.

They lie in one locked folder, whose name also begins those of their containers and volumes. If a
cleaner is killed too, as with a whole job, the next one on that node finds the folder unlocked.
"""

import fcntl
import hashlib
import os
import secrets
import signal
import socket
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path

from tandem_internal.channel import Channel
from tandem_internal.child import Child
from tandem_internal.keeper import become_cleaner
from tandem_internal.machine import STOP_SIGNALS

ENGINES = ("docker", "podman")
COMMAND_TIMEOUT_S, CLOSE_WAIT_S, START_WAIT_S = 100.0, 5.0, 60.0
TRIES, RETRY_WAIT_S = 5, 0.5


class Cleaner:
    """A new `folder`, with the process that will remove it."""

    def __init__(self) -> None:
        # Nodes may share a temporary folder, and they do not see each other's locks.
        node = hashlib.blake2b(socket.gethostname().encode(), digest_size=3).hexdigest()
        prefix = f"tandem-workspaces-{node}-"
        # It gets its name once it is locked, so that no other cleaner takes it for abandoned.
        unnamed = Path(tempfile.mkdtemp(prefix=f".{prefix}")).resolve()
        self._lock = os.open(unnamed, os.O_RDONLY)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self.folder = unnamed.rename(unnamed.with_name(prefix + secrets.token_hex(6)))
        self._child = Child(
            __name__,
            is_kept=False,
            timeout_s=START_WAIT_S,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        self._child.channel.send_json([str(self.folder), prefix])
        self._child.channel.receive()

    def expect_containers(self, engine: str) -> None:
        """Have the cleaner also remove what this program has named after the folder."""
        if engine in ENGINES:
            (self.folder / engine).touch()

    def close(self) -> None:
        self._child.channel.close()
        with suppress(subprocess.TimeoutExpired):  # It then finishes by itself.
            self._child.process.wait(CLOSE_WAIT_S)
        os.close(self._lock)


def serve(channel: Channel) -> None:
    """Remove what earlier runs have left, and the given folder once its owner has gone."""
    become_cleaner()
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    name, prefix = channel.receive()
    with suppress(ConnectionError):
        channel.send_json(None)
        for folder in Path(name).parent.glob(f"{prefix}*"):
            _remove_if_abandoned(folder)
        channel.receive()
    _remove_all(Path(name))


def _remove_if_abandoned(folder: Path) -> None:
    with suppress(OSError):
        lock = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
        try:
            if os.fstat(lock).st_uid == os.getuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_all(folder)
        finally:
            os.close(lock)


def _remove_all(folder: Path) -> None:
    for engine in (engine for engine in ENGINES if (folder / engine).exists()):
        named = f"--filter=name={folder.name}"
        if containers := _run(engine, "ps", "--all", "--quiet", named).split():
            _run(engine, "rm", "--force", "--volumes", *containers)
        if volumes := _run(engine, "volume", "ls", "--quiet", named).split():
            _run(engine, "volume", "rm", "--force", *volumes)
    remove_folder(folder)


def remove_folder(folder: Path) -> None:
    """Remove a folder, however deep it is and whatever its permissions are."""
    for earlier_tries in range(TRIES):
        if earlier_tries:
            time.sleep(RETRY_WAIT_S * (earlier_tries - 1))  # Its processes may still be dying.
            _run("chmod", "-R", "u+rwx", str(folder))
        _run("rm", "-rf", str(folder))
        if not folder.exists():
            return


def _run(*command: str) -> str:
    with suppress(OSError, subprocess.TimeoutExpired):
        return subprocess.run(
            command, capture_output=True, text=True, errors="replace", timeout=COMMAND_TIMEOUT_S
        ).stdout
    return ""
