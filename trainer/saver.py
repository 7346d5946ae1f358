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
from config.show import shareable
from trainer.checkpoint import MODEL_FOLDER, Progress, Record, commit, partial_of, remove, step_folders
from trainer.run_folder import BEST, RunFolder
from trainer.worker_group import Workers

log = logging.getLogger("tandem")
BEST_RECORD = "best.json"


class Saver:
    def __init__(
        self, config: Config, workers: Workers, folder: RunFolder, run_id: str, fingerprints: dict[str, str], step: int
    ) -> None:
        """`step` is the one that the run starts after."""
        self._config = config
        self._workers = workers
        self._folder = folder
        self._record = functools.partial(Record, run_id, fingerprints=fingerprints, config=shareable(config))
        self._contents = config.saved_contents(list(fingerprints))
        self._started_step = step if folder.folder_at(step).exists() else 0
        self._started_at = time.monotonic()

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
        self._workers.finish_checkpoint()
        return self._folder.folder_at(progress.step).exists()

    def save_with_model(self, progress: Progress) -> Path:
        """The checkpoint comes first, so that the model can be exported later if there is no room for it now."""
        target = self._folder.model_at(progress.step)
        if not self.save(progress):
            self._write(progress, {"actor": ["hf_model"]})
            self._workers.finish_checkpoint()
        elif not target.exists():
            self._workers.export_actor(target)
        if not target.exists():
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
        earlier = step_folders(self._folder.path, BEST)
        records = [json.loads((folder / BEST_RECORD).read_text()) for folder in earlier.values()]
        best = max((sign * record["value"] for record in records if record["metric"] == name), default=-math.inf)
        target = self._folder.path / f"{BEST}{step}"
        if step and sign * metrics[name] > best and self._workers.export_actor(partial := partial_of(target)):
            (partial / BEST_RECORD).write_text(json.dumps({"step": step, "metric": name, "value": metrics[name]}))
            if step in earlier:  # Of an attempt that was rewound.
                shutil.rmtree(earlier.pop(step))
            partial.rename(target)
            for folder in earlier.values():
                remove(folder)

    def _write(self, progress: Progress, contents: dict[str, list[Content]]) -> None:
        trainer, folder = self._config.trainer, self._folder.folder_at(progress.step)
        self._workers.finish_checkpoint()
        if "hf_model" in contents["actor"] and not self._workers.export_actor(partial_of(folder) / MODEL_FOLDER):
            return
        shards: dict[str, list[str]] = {role: [part for part in ("model", "optimizer") if part in parts] for role, parts in contents.items()}
        # A lone model, written because the checkpoint failed, must not push a checkpoint out.
        keep = (
            (trainer.checkpoints_kept, trainer.max_critic_ckpt_to_keep) if contents is self._contents else (None, None)
        )
        finish = functools.partial(commit, folder, self._record(progress, contents=shards), *keep)
        self._workers.start_checkpoint(partial_of(folder), shards, finish)
