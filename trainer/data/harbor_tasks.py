"""Give a row for each of Harbor's task folders."""

import hashlib
import os
from pathlib import Path

from rollout.environments.workspaces.harbor import (
    FOLDER_FIELD,
    SOURCE,
    TASK_FILE,
    read_instruction,
)
from trainer.data.examples import verl_row
from trainer.data.rows import LocatedRow

REWARD_FILES = (TASK_FILE, "environment/**/*", "tests/**/*")
MOST_HASHED_BYTES = 2**20
"""Of a larger file, only the start and the size are read."""


def task_file(folder: Path) -> list[Path]:
    """Return this folder's task.toml, if it is a task."""
    return [folder / TASK_FILE] if (folder / TASK_FILE).is_file() else []


def task_files(folder: Path) -> list[Path]:
    """Return the task.toml of this folder if it is a task, or else those of the tasks in it."""
    if own := task_file(folder):
        return own
    # Harbor downloads each task into a folder of its own, one level deeper.
    return sorted(folder.glob(f"*/{TASK_FILE}")) or sorted(folder.glob(f"*/*/{TASK_FILE}"))


def task_row(file: Path) -> LocatedRow:
    folder = file.parent.resolve()
    fields = {FOLDER_FIELD: str(folder), "digest": folder_digest(folder, REWARD_FILES)}
    return str(file.parent), verl_row(SOURCE, read_instruction(folder), None, **fields)


def folder_digest(folder: Path, patterns: tuple[str, ...] = ("**/*",)) -> str:
    """Return a digest of these files of a folder, so that a resumed run notices a change."""
    digest = hashlib.blake2b(digest_size=8)
    files = [file for pattern in patterns for file in folder.glob(pattern)]
    for file in sorted(filter(Path.is_file, files)):
        digest.update(os.fsencode(f"{file.relative_to(folder)} {file.stat().st_size}"))
        with file.open("rb") as content:
            digest.update(content.read(MOST_HASHED_BYTES))
    return digest.hexdigest()
