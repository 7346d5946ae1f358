"""A checkpoint on disk. It is written under another name, and gets its own only once it is whole."""

import dataclasses
import json
import os
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from config.system.paths import MODEL_FOLDER, by_step, temporary_path

FORMAT = 1
RECORD = "checkpoint.json"
LATEST = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Backlog:
    """The groups that partial rollouts have begun and not yet trained on."""

    draws: list[int] = field(default_factory=list)
    ages: list[int] = field(default_factory=list)
    """In steps."""
    responses: str = ""


@dataclass(frozen=True)
class Progress:
    """The driver's state after a step. Schedules and random numbers follow from it."""

    step: int = 0
    prompts_drawn: int = 0
    kl_coefficient: float | None = None
    metrics: dict[str, float] = field(default_factory=dict)
    """Of that step, in case the run stopped before it logged them."""
    backlog: Backlog = field(default_factory=Backlog)


@dataclass(frozen=True)
class Record:
    run_id: str
    progress: Progress
    fingerprints: dict[str, str]
    """Of each role's starting model."""
    contents: dict[str, list[str]]
    """By role: model and optimizer, as far as they were saved."""
    config: dict[str, Any]
    files: dict[str, int] = field(default_factory=dict)
    """Their sizes."""
    format: int = FORMAT


class DamagedError(Exception):
    pass


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    record: Record

    @staticmethod
    def open(folder: Path, roles: list[str]) -> "Checkpoint":
        """Raises DamagedError unless all files of these roles have their full size."""
        reject_verl_checkpoint(folder)
        try:
            stored = json.loads((folder / RECORD).read_bytes())
            if stored["format"] > FORMAT:
                raise UserError(f"{folder} has format {stored['format']}, from a newer Tandem. Upgrade to open it.")
            progress = stored["progress"] | {"backlog": Backlog(**stored["progress"].get("backlog", {}))}
            record = Record(**stored | {"progress": Progress(**progress)})
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedError(f"{folder / RECORD} cannot be read ({first_line(error)})") from None
        for name, size in record.files.items():
            if name.partition("/")[0] not in roles:
                continue
            if not (file := folder / name).is_file():
                raise DamagedError(f"{file} is missing")
            if (found := file.stat().st_size) != size:
                raise DamagedError(f"{file} has {found:,} of its {size:,} bytes")
        return Checkpoint(folder, record)

    def holds_weights_of(self, role: str) -> bool:
        return "model" in self.record.contents.get(role, ())


def reject_verl_checkpoint(folder: Path) -> None:
    if any(folder.glob("*/model_world_size_*_rank_*.pt")):
        raise UserError(
            f"{folder} is a checkpoint of verl's, whose shards Tandem cannot resume from. Merge it with `python -m "
            f"verl.model_merger merge --backend fsdp --local_dir {folder}/actor --target_dir MODEL`, and start from "
            "actor_rollout_ref.model.path=MODEL in a new trainer.default_local_dir. The optimizer then starts anew."
        )


def commit(folder: Path, record: Record, keep: int | None, keep_critics: int | None, shards: dict[Path, int]) -> None:
    """Runs on the first rank. `shards` has the sizes of all ranks' files, which a network file system may show late."""
    partial = temporary_path(folder)
    others = [file for file in partial.rglob("*") if file.is_file() and file not in shards]
    # The Hugging Face folder is the user's to move or change, and resuming does not read it.
    sizes = {file: file.stat().st_size for file in others if partial / MODEL_FOLDER not in file.parents} | shards
    files = {str(file.relative_to(partial)): size for file, size in sizes.items()}
    write_atomically(
        partial / RECORD, json.dumps(dataclasses.asdict(dataclasses.replace(record, files=files)), indent=1)
    )
    for path in (*others, *{file.parent for file in (*others, *shards)}):
        _sync(path)
    partial.rename(folder)
    write_atomically(folder.with_name(LATEST), str(record.progress.step))
    folders = list(by_step(folder.parent).values())
    for old in folders[keep:] if keep else ():
        remove(old)
    for old in folders[keep_critics:] if keep_critics else ():
        shutil.rmtree(old / "critic", ignore_errors=True)


def write_atomically(file: Path, text: str) -> None:
    temporary_path(file).write_text(text, encoding="utf-8", errors="backslashreplace")
    _sync(temporary_path(file))
    temporary_path(file).replace(file)
    _sync(file.parent)


def remove(folder: Path) -> None:
    """Renamed first, so that no half of it is left under its name."""
    shutil.rmtree(folder.rename(temporary_path(folder)), ignore_errors=True)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        if not path.is_dir():  # Some file systems cannot sync a folder.
            raise
    finally:
        os.close(descriptor)
