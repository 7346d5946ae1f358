"""The layout of a run's folder.

Whatever a new start would replace is moved aside, and never deleted.
"""

import dataclasses
import json
import math
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from config.errors import UserError
from config.log import log
from config.schema import Config, TrainerConfig
from config.show import without_secrets
from tandem_internal.paths import MODEL_FOLDER, by_step
from trainer.storage.atomic import write_atomically
from trainer.storage.checkpoint import LATEST
from trainer.storage.folder_lock import lock_folder, refuse_links
from trainer.storage.frames import move_tail, surplus_from
from trainer.storage.provenance import PROVENANCE
from trainer.storage.shared_outputs import Owner, new_attempt_folder, own_dump_folder, own_folder
from trainer.storage.upgrade import read_record, record_text

BEST = "best_step_"
RECORD, METRICS, WARNINGS = "run.json", "metrics.jsonl", "warnings.json"
NEVER_SOLVED = "never_solved.json"
GROUP_LOG = "groups.bin"
STEP_FILES = {"samples": ".json.gz", "validation_samples": ".json.gz", "episodes": ".npz"}
"""The subfolders that hold files named step_<N>, each with the suffix of its files."""


def step_files(run_folder: Path, kind: str) -> dict[int, Path]:
    """Return a run's files of one kind by step, the newest first."""
    # Earlier releases did not compress their samples.
    return by_step(run_folder / kind, "step_", STEP_FILES[kind].replace(".gz", "(?:.gz)?"))


def step_file(run_folder: Path, kind: str, step: int) -> Path:
    return run_folder / kind / f"step_{step}{STEP_FILES[kind]}"


@dataclass(frozen=True)
class Course:
    """What run.json says of how a run came to its steps."""

    forked_at: int = 0
    """The step of another run's checkpoint from which it has begun."""
    rewinds: int = 0
    """How often it has gone back behind a step that it had logged."""
    furthest_step: int = -1
    """The latest step that it had logged before any of those."""


class RunFolder:
    """The paths of a run's files. As a context manager, it locks the folder against other jobs."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.checkpoints = config.trainer.run_folder
        self.path = self.checkpoints
        # Replay and validation reuse the launch command of a training run, and must leave its files
        # alone.
        if config.trainer.replay_episodes:
            self.path /= "replay"
        elif config.trainer.val_only and by_step(self.checkpoints):
            self.path /= "val_only"
        self.logs = self.path / "logs"
        self.traces = self.path / "profile"
        self.metrics = self.path / METRICS
        self.logged_step = 0
        self.kept_step = -1
        """The last step that the latest `rewind` has kept."""
        self.course = Course()
        self.has_lost_steps = False
        """Whether that rewind has taken back steps that this very run has sent to its loggers."""
        self._dump_folders: dict[str, Any] = {}

    def __enter__(self) -> Self:
        self.logs.mkdir(parents=True, exist_ok=True)
        refuse_links([self.metrics, self.path / GROUP_LOG, *self.logs.iterdir()])
        self._lock = lock_folder(
            self.path,
            "give this run a trainer.default_local_dir or trainer.experiment_name of its own",
        )
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    @property
    def trainer_config(self) -> TrainerConfig:
        """The `trainer` section, with the folders that `rewind` has chosen for the dumps."""
        return dataclasses.replace(self._config.trainer, **self._dump_folders)

    def folder_at(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self.path / f"global_step_{step}"

    def model_at(self, step: int) -> Path:
        """Return the folder of a step's Hugging Face model."""
        return self.folder_at(step) / MODEL_FOLDER

    def step_file(self, kind: str, step: int) -> Path:
        """Return the path of a step's file of one of the kinds in `STEP_FILES`."""
        return step_file(self.path, kind, step)

    def has_logged(self, step: int) -> bool:
        """Return whether metrics.jsonl has a complete line for this step."""
        return step in map(step_of, self._metric_lines())

    def rewind(
        self, step: int | None, run_id: str, with_best: bool = False, forked_at: int | None = None
    ) -> None:
        """Move what came after `step`, or all if it is None, to `attempt_<K>/`, and write run.json.

        The best model of a later step stays unless `with_best` is set, since it is still the best
        after a crash.
        """
        last = -1 if step is None else step
        prefixes = ["global_step_", BEST] if with_best or step is None else ["global_step_"]
        try:
            self._remove_leftovers()
            # The course is read from the files that are then set aside.
            self._note_course(last, run_id, forked_at)
            self.logged_step = step or 0
            self.kept_step = last
            self._set_aside(last, prefixes)
            if self.folder_at(last).exists():
                write_atomically(self.path / LATEST, str(last))
            else:
                (self.path / LATEST).unlink(missing_ok=True)
            record = {
                "run_id": run_id,
                "slurm_job": os.environ.get("SLURM_JOB_ID"),
                "course": vars(self.course),
                "config": without_secrets(self._config),
            }
            write_atomically(self.path / RECORD, record_text("run", record, indent=2))
        except OSError as error:
            raise UserError(
                f"{self.path} cannot be written ({error.strerror}). Free space, and try again."
            ) from None
        self._choose_dump_folders(Owner(run_id, self.path), last)
        self._choose_trace_folder(Owner(run_id, self.path))

    def _remove_leftovers(self) -> None:
        for folder in (self.path, *(self.path / kind for kind in STEP_FILES)):
            for leftover in folder.glob(".*.partial"):
                shutil.rmtree(leftover, ignore_errors=True)
                with suppress(OSError):
                    leftover.unlink()

    def _note_course(self, last: int, run_id: str, forked_at: int | None) -> None:
        course, lost = Course(), []
        with suppress(OSError, ValueError, KeyError, TypeError, AttributeError, UserError):
            record = read_record("run", self.path / RECORD)
            if record["run_id"] == run_id:
                # A full disk may have kept the latest steps out of the file, but not out of the
                # loggers.
                logged = [*map(step_of, self._metric_lines()), self.logged_step or -1]
                course = Course(**{name: int(value) for name, value in record["course"].items()})
                lost = [int(step) for step in logged if last < step < math.inf]
        self.has_lost_steps = bool(lost)
        self.course = Course(
            course.forked_at if forked_at is None else forked_at,
            course.rewinds + bool(lost),
            max([course.furthest_step, *lost]),
        )

    def _choose_dump_folders(self, run: Owner, last: int) -> None:
        trainer = self._config.trainer
        chosen: list[Path] = []
        training_keys = [] if trainer.val_only else ["rollout_data_dir"]
        for key in (*training_keys, "validation_data_dir"):
            if (name := getattr(trainer, key)) and not trainer.replay_episodes:
                named = Path(name).expanduser().resolve()
                if named in chosen:  # Both kinds of dump are named after their step.
                    named = Path(self._dump_folders["rollout_data_dir"], "validation")
                chosen.append(named)
                self._dump_folders[key] = str(own_dump_folder(named, run, last))

    def _choose_trace_folder(self, run: Owner) -> None:
        profiler = self._config.global_profiler
        if profiler.steps and profiler.save_path:
            named = Path(profiler.save_path).expanduser().absolute()
            try:
                self.traces = own_folder(named, run, is_empty=not any(named.glob("step_*_rank_*")))
            except OSError as error:
                raise UserError(
                    f"global_profiler.save_path: {named} cannot be written ({error.strerror}). "
                    "Name another folder."
                ) from None

    def _set_aside(self, last: int, prefixes: list[str]) -> None:
        later = [
            folder
            for prefix in prefixes
            for step, folder in by_step(self.path, prefix).items()
            if step > last
        ]
        later += [
            file
            for kind in STEP_FILES
            for step, file in step_files(self.path, kind).items()
            if step > last
        ]
        lines = self._metric_lines()
        later_lines = [line for line in lines if step_of(line) > last]
        later_groups = surplus_from(self.path / GROUP_LOG, last)
        if not (later or later_lines) and later_groups is None:
            return
        attempt = new_attempt_folder(self.path)
        (attempt / self.metrics.name).write_text("".join(later_lines))
        if later_groups is not None:
            move_tail(self.path / GROUP_LOG, later_groups, attempt / GROUP_LOG)
        for path in (*later, *self.path.glob(RECORD), *self.path.glob(NEVER_SOLVED)):
            target = attempt / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        for path in (*self.path.glob(WARNINGS), *self.path.glob(PROVENANCE)):
            shutil.copy(path, attempt)
        write_atomically(self.metrics, "".join(line for line in lines if step_of(line) <= last))
        log.info(
            "What the run folder held %s is now in %s",
            f"after step {last}" if last > 0 else "before",
            attempt,
        )

    def _metric_lines(self) -> list[str]:
        text = self.metrics.read_text(errors="replace") if self.metrics.is_file() else ""
        return text.splitlines(keepends=True)


def step_of(line: str) -> float:
    """Return the step of a line of metrics.jsonl.

    A truncated line counts as later than any step.
    """
    with suppress(ValueError, KeyError, TypeError):
        if line.endswith("\n"):
            return json.loads(line)["step"]
    return math.inf
