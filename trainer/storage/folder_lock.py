"""Keep a second job out of the folder that a run or an evaluation writes to."""

import fcntl
import os
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import TextIO

from config.errors import UserError
from config.log import log
from trainer.storage.shared_outputs import LOCK


def lock_folder(folder: Path, alternative: str) -> TextIO:
    """Lock a folder until the returned file is closed, or the process ends.

    `alternative` says what a second job can do instead of waiting.
    """
    file = folder / LOCK
    refuse_links([file])
    lock = file.open("a+")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        lock.close()
        holder = file.read_text() or "another job"
        raise UserError(f"{folder} is in use by {holder}. Wait for it, or {alternative}.") from None
    except OSError as error:
        log.warning(
            "warning: %s cannot be locked (%s). Start no second job in it.", folder, error.strerror
        )
    lock.truncate(0)
    print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=lock, flush=True)
    return lock


def refuse_links(files: Iterable[Path]) -> None:
    """Raise if a file that is written in place is a link, as in someone else's folder."""
    for file in files:
        if file.is_symlink() and not file.is_dir():
            raise UserError(
                f"{file} is a link, and the run would write to {file.resolve()}. Replace it with a "
                "copy."
            )
