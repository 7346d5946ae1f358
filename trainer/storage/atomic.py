"""Replace and delete files so that a crash leaves either the old state or the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tandem_internal.paths import temporary_path


@contextmanager
def replacing(file: Path) -> Iterator[Path]:
    """Give a path to write to, which takes the file's place unless the block raises."""
    partial = temporary_path(file)
    partial.unlink(missing_ok=True)  # In someone else's folder, it may be a link.
    try:
        yield partial
        partial.replace(file)
    finally:
        partial.unlink(missing_ok=True)


def write_atomically(file: Path, text: str) -> None:
    """Replace a file's text, and wait until it is on the disk."""
    with replacing(file) as partial:
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")
        sync(partial)  # Otherwise the new name could reach the disk before the text.
    sync(file.parent)


def remove(folder: Path) -> None:
    """Delete a folder. It is renamed first, so that a crash leaves no half of it under its name."""
    shutil.rmtree(folder.rename(temporary_path(folder)), ignore_errors=True)


def sync(path: Path) -> None:
    """Wait until a file, or the list of a folder's entries, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
