"""The layout of a run's folder. Whatever a new start would replace is moved aside, and never deleted."""

import fcntl
import itertools
import json
import math
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

from config.errors import UserError
from config.log import log
from config.schema import Config
from config.show import without_secrets
from config.system.paths import MODEL_FOLDER, by_step
from trainer.storage.checkpoint import LATEST, write_atomically

FORMAT = 1
BEST = "best_step_"
RECORD, METRICS, WARNINGS = "run.json", "metrics.jsonl", "warnings.json"
NEVER_SOLVED = "never_solved.json"
STEP_FILES = {"samples": ".json", "episodes": ".npz"}
"""The subfolders that hold files named step_<N>, each with the suffix of its files."""


def step_files(run_folder: Path, kind: str) -> dict[int, Path]:
    """Return the "samples" or "episodes" files of a run by step, the newest first."""
    return by_step(run_folder / kind, "step_", STEP_FILES[kind])


class RunFolder:
    """The paths of a run's files. As a context manager, it locks the folder against other jobs."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.checkpoints = config.trainer.run_folder
        self.path = self.checkpoints
        # Replay and validation reuse the launch command of a training run, and must leave its files alone.
        if config.trainer.replay_episodes:
            self.path /= "replay"
        elif config.trainer.val_only and by_step(self.checkpoints):
            self.path /= "val_only"
        self.logs = self.path / "logs"
        self.traces = self.path / "profile"
        self.metrics = self.path / METRICS
        self.logged_step = 0

    def __enter__(self) -> Self:
        self.logs.mkdir(parents=True, exist_ok=True)
        self._lock = (self.path / ".lock").open("a+")
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._lock.close()
            raise UserError(
                f"{self.path} is in use by {(self.path / '.lock').read_text() or 'another job'}. Wait for it, or give "
                "this run a trainer.default_local_dir or trainer.experiment_name of its own."
            ) from None
        except OSError as error:
            log.warning("warning: %s cannot be locked (%s). Start no second job in it.", self.path, error.strerror)
        self._lock.truncate(0)
        print(f"process {os.getpid()} on {socket.gethostname()}", end="", file=self._lock, flush=True)
        return self

    def __exit__(self, *error: object) -> None:
        self._lock.close()

    def folder_at(self, step: int) -> Path:
        """Return the folder of a step's checkpoint."""
        return self.path / f"global_step_{step}"

    def model_at(self, step: int) -> Path:
        """Return the folder of a step's Hugging Face model."""
        return self.folder_at(step) / MODEL_FOLDER

    def step_file(self, kind: str, step: int) -> Path:
        """Return the path of a step's "samples" or "episodes" file."""
        return self.path / kind / f"step_{step}{STEP_FILES[kind]}"

    def has_logged(self, step: int) -> bool:
        """Return whether metrics.jsonl has a complete line for this step."""
        return step in map(_step_of, self._metric_lines())

    def rewind(self, step: int | None, run_id: str, with_best: bool = False) -> None:
        """Move all that came after `step`, or everything if it is None, to `attempt_<K>/`, and write run.json.

        The best model of a later step stays unless `with_best` is set, since it is still the best after a crash.
        """
        for leftover in self.path.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        self.logged_step = step or 0
        last = -1 if step is None else step
        try:
            self._set_aside(last, ["global_step_", BEST] if with_best or step is None else ["global_step_"])
            if self.folder_at(last).exists():
                write_atomically(self.path / LATEST, str(last))
            else:
                (self.path / LATEST).unlink(missing_ok=True)
            record = {"format": FORMAT, "run_id": run_id, "slurm_job": os.environ.get("SLURM_JOB_ID")}
            text = json.dumps(record | {"config": without_secrets(self._config)}, indent=2)
            write_atomically(self.path / RECORD, text)
        except OSError as error:
            raise UserError(f"{self.path} cannot be written ({error.strerror}). Free space, and try again.") from None

    def _set_aside(self, last: int, prefixes: list[str]) -> None:
        later = [folder for prefix in prefixes for step, folder in by_step(self.path, prefix).items() if step > last]
        later += [file for kind in STEP_FILES for step, file in step_files(self.path, kind).items() if step > last]
        lines = self._metric_lines()
        later_lines = [line for line in lines if _step_of(line) > last]
        if not (later or later_lines):
            return
        candidates = (self.path / f"attempt_{number}" for number in itertools.count(1))
        attempt = next(path for path in candidates if not path.exists())
        attempt.mkdir()
        (attempt / self.metrics.name).write_text("".join(later_lines))
        for path in (*later, *self.path.glob(RECORD), *self.path.glob(NEVER_SOLVED)):
            target = attempt / path.relative_to(self.path)
            target.parent.mkdir(exist_ok=True)
            path.rename(target)
        for path in self.path.glob(WARNINGS):
            shutil.copy(path, attempt)
        write_atomically(self.metrics, "".join(line for line in lines if _step_of(line) <= last))
        log.info("What the run folder held %s is now in %s", f"after step {last}" if last > 0 else "before", attempt)

    def _metric_lines(self) -> list[str]:
        return self.metrics.read_text(errors="replace").splitlines(keepends=True) if self.metrics.is_file() else []


def _step_of(line: str) -> float:
    """Return the step of a line of metrics.jsonl. A truncated line counts as later than any step."""
    with suppress(ValueError, KeyError, TypeError):
        if line.endswith("\n"):
            return json.loads(line)["step"]
    return math.inf
