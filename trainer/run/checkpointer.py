"""When a run saves, and what."""

import functools
import json
import logging
import math
import shutil
import time
from pathlib import Path

from config.errors import RunError, UserError, suggestion
from config.schema import Config, Content
from config.show import without_secrets
from config.system.paths import MODEL_FOLDER, by_step, temporary_path
from trainer.cluster.workers import Workers
from trainer.storage.checkpoint import Progress, Record, commit, remove
from trainer.storage.run_folder import BEST, RunFolder

log = logging.getLogger("tandem")
BEST_RECORD = "best.json"


class Checkpointer:
    def __init__(
        self, config: Config, workers: Workers, folder: RunFolder, run_id: str, fingerprints: dict[str, str], step: int
    ) -> None:
        """`step` is the one that the run starts after."""
        self._config = config
        self._workers = workers
        self._folder = folder
        self._record = functools.partial(Record, run_id, fingerprints=fingerprints, config=without_secrets(config))
        self._contents = config.saved_contents(list(fingerprints))
        self._started_step = step if folder.folder_at(step).exists() else 0
        self._started_at = time.monotonic()
        self._whole_step = self._started_step or None
        self._writing: int | None = None
        self._has_model = False
        """Whether the last that was started holds a Hugging Face folder."""
        workers.group.before_shutdown = self._wait_for_writer

    def is_due(self, step: int) -> bool:
        trainer = self._config.trainer
        if trainer.save_freq is None:
            return time.monotonic() > self._started_at + trainer.save_interval_s
        return trainer.save_freq > 0 and step % trainer.save_freq == 0

    def start(self, progress: Progress) -> None:
        """Returns once the state is in host memory. If writing it fails, the workers warn and training goes on."""
        if self._contents and progress.step != self._started_step:
            self._started_step, self._started_at = progress.step, time.monotonic()
            self._write(progress, self._contents)

    def save(self, progress: Progress) -> bool:
        """Returns whether this step now has a checkpoint."""
        self.start(progress)
        self._finish()
        return progress.step == self._whole_step

    def save_with_model(self, progress: Progress) -> Path:
        """The checkpoint comes first, so that the model can be exported later if there is no room for it now."""
        target = self._folder.model_at(progress.step)
        if self.save(progress):
            is_written = target.exists() or self._has_model or self._workers.export_actor(target)
        else:
            self._write(progress, {"actor": ["hf_model"]})
            self._finish()
            is_written = progress.step == self._whole_step
        if not is_written:
            raise RunError(f"The model of step {progress.step} could not be written. Make room, and start again.")
        return target

    def keep_if_best(self, step: int, metrics: dict[str, float]) -> None:
        name, sign = self._config.trainer.best_metric, 1 if self._config.trainer.best_metric_mode == "max" else -1
        if not name or not metrics:
            return
        if name not in metrics:
            problem = f"trainer.best_metric: validation gave no {name}.{suggestion(name, metrics)}"
            if not step:
                raise UserError(problem)
            log.warning("warning: %s", problem)
            return
        folders = by_step(self._folder.path, BEST).values()
        records = {folder: json.loads((folder / BEST_RECORD).read_text()) for folder in folders}
        rivals = {folder: sign * record["value"] for folder, record in records.items() if record["metric"] == name}
        target = self._folder.path / f"{BEST}{step}"
        is_best = step and sign * metrics[name] > max(rivals.values(), default=-math.inf)
        if not is_best or not self._workers.export_actor(partial := temporary_path(target)):
            return
        try:
            (partial / BEST_RECORD).write_text(json.dumps({"step": step, "metric": name, "value": metrics[name]}))
            shutil.rmtree(target, ignore_errors=True)  # Of an attempt that was rewound.
            partial.rename(target)
        except OSError as error:
            log.warning("warning: %s could not be written: %s", target, error)
            return
        for folder in rivals.keys() - {target}:
            remove(folder)

    def _finish(self) -> None:
        """The first rank says whether it succeeded, since a network file system may show that late."""
        if self._writing is not None:
            if self._workers.finish_checkpoint():
                self._whole_step = self._writing
            self._writing = None

    def _wait_for_writer(self) -> None:
        """Before the workers are killed for an error or Ctrl-C. They write on threads that need no call."""
        if self._writing is not None and (partial := temporary_path(self._folder.folder_at(self._writing))).exists():
            log.info("The run is ending. Waiting for the checkpoint of step %d to be written.", self._writing)
            deadline = time.monotonic() + self._config.trainer.stall_timeout_s
            while partial.exists() and time.monotonic() < deadline:
                time.sleep(0.2)

    def _write(self, progress: Progress, contents: dict[str, list[Content]]) -> None:
        trainer, folder = self._config.trainer, self._folder.folder_at(progress.step)
        self._finish()
        self._has_model = "hf_model" in contents["actor"]
        if self._has_model and not self._workers.export_actor(temporary_path(folder) / MODEL_FOLDER):
            return
        shards: dict[str, list[str]] = {
            role: [part for part in ("model", "optimizer") if part in parts] for role, parts in contents.items()
        }
        # A lone model, written because the checkpoint failed, must not push a checkpoint out.
        keep = (
            (trainer.checkpoints_kept, trainer.max_critic_ckpt_to_keep) if contents is self._contents else (None, None)
        )
        finish = functools.partial(commit, folder, self._record(progress, contents=shards), *keep)
        self._workers.start_checkpoint(temporary_path(folder), shards, finish)
        self._writing = progress.step
