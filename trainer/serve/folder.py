"""Give one server a folder to itself."""

import fcntl
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from config.errors import UserError
from trainer.storage.shared_outputs import LOCK


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Create the folder for its owner alone, and keep other servers and runs out of it."""
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(folder / LOCK, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    except OSError as error:
        raise UserError(
            f"{folder} cannot be written ({error.strerror}). Set another trainer.default_local_dir."
        ) from None
    with os.fdopen(descriptor, "r+") as lock:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(
                f"{folder} is in use by {lock.read() or 'another job'}. Give this server a "
                "trainer.default_local_dir of its own."
            ) from None
        except OSError as error:
            raise UserError(
                f"{folder} cannot be locked ({error.strerror}), so two servers could delete each "
                "other's files. Put trainer.default_local_dir on another file system."
            ) from None
        lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=lock, flush=True)
        # A server that was killed leaves its session's folder for snapshots, which is empty.
        for leftover in folder.glob("snapshots-*"):
            with suppress(OSError):
                leftover.rmdir()
        yield
