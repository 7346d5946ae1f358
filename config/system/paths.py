"""What the driver and the workers both need to know of places on disk."""

import os
import re
import tempfile
from pathlib import Path

MODEL_FOLDER = Path("actor", "huggingface")
"""In a checkpoint."""
# A Unix socket's path holds 107 bytes, and Ray adds about 70 to its temporary folder.
LONGEST_TEMP_FOLDER = 20


def is_writable(folder: Path) -> bool:
    """Whether it, or the nearest of its parents that exists, takes a new file. Permission bits can mislead."""
    try:
        tempfile.TemporaryFile(dir=nearest_existing(folder)).close()
    except OSError:
        return False
    return True


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def short_temp_folder() -> str:
    """A new folder for Ray's files."""
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    return tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= LONGEST_TEMP_FOLDER else "/tmp")


def temporary_path(target: Path) -> Path:
    """Where a file or folder is written until it is whole."""
    return target.with_name(f".{target.name}.partial")


def by_step(folder: Path, prefix: str = "global_step_", suffix: str = "") -> dict[int, Path]:
    """The entries that are named after a step, the newest first."""
    matches = ((re.fullmatch(rf"{prefix}(\d+){suffix}", path.name), path) for path in folder.glob(f"{prefix}*"))
    return dict(sorted(((int(match[1]), path) for match, path in matches if match), reverse=True))
