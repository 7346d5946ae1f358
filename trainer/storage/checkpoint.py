"""Checkpoints on disk.

Each is written under a temporary name, and renamed only once it is complete.
"""

import dataclasses
import shutil
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from config.errors import UserError, first_line
from tandem_internal.paths import MODEL_FOLDER, by_step, temporary_path
from trainer.storage.atomic import remove, sync, write_atomically
from trainer.storage.upgrade import read_record, record_text

RECORD = "checkpoint.json"
LATEST = "latest_checkpointed_iteration.txt"


@dataclass(frozen=True)
class Backlog:
    """The groups that have been started and that no step has trained on yet."""

    draws: list[int] = field(default_factory=list)
    """The group ids. Like every field here, its name is a key in checkpoint.json."""
    ages: list[int] = field(default_factory=list)
    """For each group, how many steps ago it was started."""
    responses: str = ""
    """The tokens generated so far, as a NumPy archive in base64, unless buffer.npz has them."""
    rows: list[int] = field(default_factory=list)
    """For each group, its index in the training split."""
    prompts: list[str] = field(default_factory=list)
    """For each group, its row's identity and a digest of its tokens. It is empty if unknown."""
    versions: list[int] = field(default_factory=list)
    """The version of the weights in each step since the oldest group was started."""
    sizes: list[int] = field(default_factory=list)
    """For each group, how many responses it is to have so far, which the rollout budget raises."""


@dataclass(frozen=True)
class Progress:
    """The driver's state after a step.

    Learning-rate schedules and random numbers are derived from it.
    """

    step: int = 0
    prompts_drawn: int = 0
    algorithm_state: dict[str, Any] = field(default_factory=dict)
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of that step, in case the run stopped before it logged them."""
    backlog: Backlog = field(default_factory=Backlog)
    weight_version: int = 0
    sampler_state: str = ""
    """The state of the user's sampler, as a pickle of plain data in base64."""
    mixture_draws: list[int] = field(default_factory=list)
    """How many rows each data set of a mixture has given."""
    first_id: int = 0
    """The id of the first group. Each of several environments has a range of its own."""
    environments: dict[str, "Progress"] = field(default_factory=dict)
    """The place of each environment that the run has had, by its name."""

    @staticmethod
    def of(stored: dict[str, Any]) -> "Progress":
        places = {name: Progress.of(own) for name, own in stored.get("environments", {}).items()}
        nested: dict[str, Any] = {"backlog": Backlog(**stored["backlog"]), "environments": places}
        return Progress(**stored | nested)


@dataclass(frozen=True)
class CheckpointRecord:
    """The content of checkpoint.json: all that a checkpoint holds besides its tensors."""

    run_id: str
    progress: Progress
    fingerprints: dict[str, str]
    """The fingerprint of each role's starting model."""
    contents: dict[str, list[str]]
    """For each role, which of "model" and "optimizer" were saved."""
    config: dict[str, Any]
    inputs: dict[str, str] = field(default_factory=dict)
    """A digest of each input that the config only points to, such as the data."""
    held_out: str = ""
    """The identities of the rows that `data.val_fraction` has held out."""
    files: dict[str, int] = field(default_factory=dict)
    """The size in bytes of each file, by its path within the checkpoint."""
    held_out_by_environment: dict[str, str] = field(default_factory=dict)


class DamagedCheckpointError(Exception):
    """A checkpoint's record cannot be read, or one of its files is missing or cut short."""


@dataclass(frozen=True)
class Checkpoint:
    """A `global_step_<N>` folder, with its record."""

    folder: Path
    record: CheckpointRecord

    @staticmethod
    def open(folder: Path, roles: list[str]) -> "Checkpoint":
        """Read a checkpoint's record, and raise unless all files of these roles are complete."""
        if any(folder.glob("*/model_world_size_*_rank_*.pt")):
            raise UserError(
                f"{folder} is a verl checkpoint, which Tandem cannot resume from. Merge it with "
                f"`python -m verl.model_merger merge --backend fsdp --local_dir {folder}/actor "
                "--target_dir MODEL`, and start from actor_rollout_ref.model.path=MODEL in a new "
                "trainer.default_local_dir. The optimizer then starts fresh."
            )
        try:
            stored = read_record("checkpoint", folder / RECORD)
            stored["progress"] = Progress.of(stored["progress"])
            record = CheckpointRecord(**stored)
            _require_paths_inside(record)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise DamagedCheckpointError(
                f"{folder / RECORD} cannot be read ({first_line(error)})"
            ) from None
        for name, size in record.files.items():
            if name.partition("/")[0] not in roles:
                continue
            if not (file := folder / name).is_file():
                raise DamagedCheckpointError(f"{file} is missing")
            if (actual_size := file.stat().st_size) != size:
                raise DamagedCheckpointError(f"{file} has {actual_size:,} of its {size:,} bytes")
        return Checkpoint(folder, record)

    def holds_weights_of(self, role: str) -> bool:
        return "model" in self.record.contents.get(role, ())


def _require_paths_inside(record: CheckpointRecord) -> None:
    """Raise ValueError if a value that becomes part of a path could lead out of the run folder."""
    if not isinstance(record.progress.step, int):
        raise ValueError("its step is not a number")
    for name in (record.run_id, *record.files, *record.contents, *record.progress.environments):
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"{name} is outside its folder")


def commit(
    folder: Path,
    record: CheckpointRecord,
    keep: int | None,
    keep_critics: int | None,
    shards: dict[Path, int],
) -> None:
    """Complete a checkpoint, and keep only the newest `keep`, and `keep_critics` of their critics.

    This runs on rank 0. `shards` gives the sizes of all ranks' files, since a network file system
    may show them late.
    """
    partial = temporary_path(folder)
    other_files = [file for file in partial.rglob("*") if file.is_file() and file not in shards]
    # The Hugging Face folder is the user's to move or change, and resuming does not read it.
    needed = [file for file in other_files if partial / MODEL_FOLDER not in file.parents]
    sizes = {file: file.stat().st_size for file in needed} | shards
    files = {str(file.relative_to(partial)): size for file, size in sizes.items()}
    fields = dataclasses.asdict(record) | {"files": files}
    write_atomically(partial / RECORD, record_text("checkpoint", fields, indent=1))
    # The name says that the folder is complete, so all its content must reach the disk first.
    for path in (*other_files, *{file.parent for file in (*other_files, *shards)}):
        sync(path)
    partial.rename(folder)
    write_atomically(folder.with_name(LATEST), str(record.progress.step))
    # Older checkpoints go last, so that a crash at any point leaves one to resume from.
    folders = list(by_step(folder.parent).values())
    if keep:
        for old in folders[keep:]:
            remove(old)
    if keep_critics:
        for old in folders[keep_critics:]:
            shutil.rmtree(old / "critic", ignore_errors=True)
