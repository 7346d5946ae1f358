"""What a run keeps on disk. Only old checkpoints are ever deleted: what a new start replaces is set aside."""

import fcntl
import itertools
import json
import logging
import math
import os
import shutil
import socket
from contextlib import suppress
from pathlib import Path
from typing import Self

from config.errors import UserError
from config.schema import Config
from config.show import shareable
from trainer.checkpoint import LATEST, MODEL_FOLDER, step_folders, write_whole

log = logging.getLogger("tandem")
FORMAT = 1
BEST = "best_step_"


class RunFolder:
    """Locked against other jobs for as long as it is entered."""

    def __init__(self, config: Config) -> None:
        self._config = config
        self.checkpoints = Path(config.trainer.default_local_dir).expanduser().absolute()
        # A validation of a training run's checkpoint must leave that run's files alone.
        is_guest = config.trainer.val_only and step_folders(self.checkpoints)
        self.path = self.checkpoints / "val_only" if is_guest else self.checkpoints
        self.logs = self.path / "logs"
        self.traces = self.path / "profile"
        self.metrics = self.path / "metrics.jsonl"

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
        return self.path / f"global_step_{step}"

    def model_at(self, step: int) -> Path:
        return self.folder_at(step) / MODEL_FOLDER

    def has_logged(self, step: int) -> bool:
        return step in map(_step_of, self._metric_lines())

    def rewind(self, step: int | None, run_id: str) -> None:
        """Sets aside all that came after `step`. None is all there is."""
        for leftover in self.path.glob(".*.partial"):
            shutil.rmtree(leftover, ignore_errors=True)
        last = -1 if step is None else step
        later = [folder for number, folder in step_folders(self.path).items() if number > last]
        later += step_folders(self.path, BEST).values() if step is None else ()
        lines = self._metric_lines()
        kept = list(itertools.takewhile(lambda line: _step_of(line) <= last, lines))
        if later or kept != lines:
            attempt = next(path for n in itertools.count(1) if not (path := self.path / f"attempt_{n}").exists())
            attempt.mkdir()
            (attempt / self.metrics.name).write_text("".join(lines[len(kept) :]))
            for path in (*later, *self.path.glob("run.json")):
                path.rename(attempt / path.name)
            write_whole(self.metrics, "".join(kept))
            log.info("What the run folder held %s is now in %s", f"after step {step}" if step else "before", attempt)
        if self.folder_at(last).exists():
            write_whole(self.path / LATEST, str(last))
        else:
            (self.path / LATEST).unlink(missing_ok=True)
        record = {"format": FORMAT, "run_id": run_id, "config": shareable(self._config)}
        write_whole(self.path / "run.json", json.dumps(record, indent=2) + "\n")

    def _metric_lines(self) -> list[str]:
        return self.metrics.read_text(errors="replace").splitlines(keepends=True) if self.metrics.is_file() else []


def _step_of(line: str) -> float:
    """A line that was cut off counts as later than any."""
    with suppress(ValueError, KeyError, TypeError):
        if line.endswith("\n"):
            return json.loads(line)["step"]
    return math.inf
