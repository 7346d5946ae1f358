"""Decide when a run saves, and what."""

import functools
import json
import math
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path

from config.errors import RunError, UserError, suggestion
from config.log import log
from config.schema import ACTOR_ROLE, Content, TrainerConfig
from tandem_internal.paths import MODEL_FOLDER, by_step, temporary_path
from trainer.cluster.models import Models
from trainer.storage.atomic import remove
from trainer.storage.checkpoint import CheckpointRecord, commit
from trainer.storage.run_folder import BEST, RunFolder
from trainer.storage.snapshot import Snapshot
from workers.roles import saved_contents

BEST_RECORD = "best.json"


@dataclass
class Checkpointer:
    """The driver's side of saving: checkpoints, the final model and the best model so far."""

    config: TrainerConfig
    models: Models
    folder: RunFolder
    record: CheckpointRecord
    """What each checkpoint says of the run, with the progress from which it starts."""

    def __post_init__(self) -> None:
        self._contents = saved_contents(self.models.roles) if self.config.keeps_checkpoints else {}
        step = self.record.progress.step
        self._started_step = step if self.folder.folder_at(step).exists() else 0
        self._started_at = time.monotonic()
        self._complete_step = self._started_step or None
        self._writing: int | None = None
        self._has_model = False
        """Whether the newest checkpoint holds a Hugging Face folder."""
        self.models.worker_group.before_shutdown = self._wait_for_writer

    def is_due(self, step: int) -> bool:
        if self.config.save_freq is None:
            return time.monotonic() > self._started_at + self.config.save_interval_s
        return self.config.save_freq > 0 and step % self.config.save_freq == 0

    def start(self, snapshot: Snapshot) -> None:
        """Return once the state is in host memory.

        If writing it fails, the workers warn and training goes on.
        """
        if self._contents and snapshot.step != self._started_step:
            self._write(snapshot, self._contents)
            self._started_step, self._started_at = snapshot.step, time.monotonic()

    def start_on_request(self, snapshot: Snapshot) -> None:
        """Start a checkpoint that the user's code has asked for, even if the run keeps none."""
        self._contents = saved_contents(self.models.roles)
        self.start(snapshot)

    def save(self, snapshot: Snapshot) -> bool:
        """Save and wait. Return whether this step now has a checkpoint."""
        self.start(snapshot)
        self._finish()
        return snapshot.step == self._complete_step

    def save_with_model(self, snapshot: Snapshot) -> Path:
        """Save and export.

        The checkpoint comes first, so that a model that finds no space can be exported later.
        """
        target = self.folder.model_at(snapshot.step)
        if self.save(snapshot):
            is_written = target.exists() or self._has_model or self.models.actor.export(target)
        else:
            self._write(Snapshot(snapshot.progress), {ACTOR_ROLE: ["hf_model"]})
            self._finish()
            is_written = snapshot.step == self._complete_step
        if not is_written:
            raise RunError(
                f"The model of step {snapshot.step} could not be written. Make room, and start "
                "again."
            )
        return target

    def last_sound(self) -> str:
        """Return a sentence on where a run that has diverged can go on from."""
        self._finish()
        if not self._complete_step:
            return "Nothing is saved: the run had written no checkpoint before that."
        return (
            f"The last sound checkpoint is {self.folder.folder_at(self._complete_step)}. Start "
            "again to go on from it."
        )

    def keep_if_best(self, step: int, metrics: dict[str, float]) -> None:
        """Export the model if its `trainer.best_metric` is the best, in place of the former."""
        name = self.config.best_metric
        sign = 1 if self.config.best_metric_mode == "max" else -1
        if not name or not metrics:
            return
        if name not in metrics:
            problem = f"trainer.best_metric: validation gave no {name}.{suggestion(name, metrics)}"
            if not step:
                raise UserError(problem)
            log.warning("warning: %s", problem)
            return
        folders = by_step(self.folder.path, BEST).values()
        records = {folder: json.loads((folder / BEST_RECORD).read_text()) for folder in folders}
        rivals = {
            folder: sign * record["value"]
            for folder, record in records.items()
            if record["metric"] == name
        }
        target = self.folder.path / f"{BEST}{step}"
        partial = temporary_path(target)
        is_best = sign * metrics[name] > max(rivals.values(), default=-math.inf)
        if not (step and is_best and self.models.actor.export(partial)):
            return
        try:
            (partial / BEST_RECORD).write_text(
                json.dumps({"step": step, "metric": name, "value": metrics[name]})
            )
            # An attempt that was rewound may have left one.
            shutil.rmtree(target, ignore_errors=True)
            partial.rename(target)
        except OSError as error:
            log.warning("warning: %s could not be written: %s", target, error)
            return
        for folder in rivals.keys() - {target}:
            remove(folder)

    def _finish(self) -> None:
        """Wait for the checkpoint being written.

        Rank 0 says if it succeeded, as a network file system may lag.
        """
        if self._writing is not None:
            if self.models.finish_checkpoint():
                self._complete_step = self._writing
            self._writing = None

    def _wait_for_writer(self) -> None:
        """Let the workers finish writing a checkpoint before an error or Ctrl-C kills them."""
        partial = temporary_path(self.folder.folder_at(self._writing or 0))
        if self._writing is not None and partial.exists():
            log.info(
                "The run is ending. Waiting for the checkpoint of step %d to be written.",
                self._writing,
            )
            deadline = time.monotonic() + self.config.stall_timeout_s
            while partial.exists() and time.monotonic() < deadline:
                time.sleep(0.2)

    def _write(self, snapshot: Snapshot, contents: dict[str, list[Content]]) -> None:
        folder = self.folder.folder_at(snapshot.step)
        self._finish()
        for model in self.models.values():
            model.require_sound()  # This checkpoint may push out the last sound one.
        self._has_model = "hf_model" in contents[ACTOR_ROLE]
        if self._has_model and not self.models.actor.export(temporary_path(folder) / MODEL_FOLDER):
            return
        snapshot.write(temporary_path(folder))
        shards: dict[str, list[str]] = {
            role: [part for part in ("model", "optimizer") if part in parts]
            for role, parts in contents.items()
        }
        # A lone model, written because the checkpoint failed, must not push a checkpoint out.
        limits = self.config.checkpoints_kept, self.config.max_critic_ckpt_to_keep
        keep = limits if contents is self._contents else (None, None)
        record = replace(self.record, progress=snapshot.progress, contents=shards)
        finish = functools.partial(commit, folder, record, *keep)
        self.models.worker_group.start_checkpoint(temporary_path(folder), shards, finish)
        self._writing = snapshot.step
