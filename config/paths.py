"""What the driver and the workers both need to know about a place to write."""

import tempfile
from pathlib import Path


def is_writable(folder: Path) -> bool:
    """Whether it, or the nearest of its parents that exists, takes a new file. Permission bits can mislead."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError:
        return False
    return True


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def partial_of(target: Path) -> Path:
    """Where a file or folder is written until it is whole."""
    return target.with_name(f".{target.name}.partial")
