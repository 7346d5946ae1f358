"""What a run keeps on disk."""

import itertools
import json
import shutil
from pathlib import Path

from config.errors import UserError
from config.schema import Config
from config.show import shareable

FORMAT = 1


class RunFolder:
    def __init__(self, config: Config) -> None:
        self.path = Path(config.trainer.default_local_dir).expanduser().absolute()
        self.logs = self.path / "logs"
        self.traces = self.path / "profile"
        self.metrics = self.path / "metrics.jsonl"
        if earlier := sorted(self.path.glob("global_step_*/actor/huggingface")):
            raise UserError(
                f"{self.path} already holds the model of another run, in {earlier[-1].parents[1].name}. "
                "Give this run a trainer.default_local_dir or trainer.experiment_name of its own."
            )
        try:
            self.logs.mkdir(parents=True, exist_ok=True)
            self._set_aside_earlier_attempt()
            record = {"format": FORMAT, "config": shareable(config)}
            (self.path / "run.json").write_text(json.dumps(record, indent=2) + "\n")
        except OSError as error:
            raise UserError(f"trainer.default_local_dir: cannot write to {self.path} ({error.strerror}).") from None

    def model_at(self, step: int) -> Path:
        return self.path / f"global_step_{step}" / "actor" / "huggingface"

    def keep_newest_models(self, count: int) -> None:
        folders = sorted(
            self.path.glob("global_step_*/actor"), key=lambda path: int(path.parent.name.rpartition("_")[2])
        )
        for folder in folders[:-count]:
            shutil.rmtree(folder.parent)

    def _set_aside_earlier_attempt(self) -> None:
        if self.metrics.is_file() and self.metrics.stat().st_size:
            attempt = next(path for n in itertools.count(1) if not (path := self.path / f"attempt_{n}").exists())
            attempt.mkdir()
            for file in (self.metrics, *self.path.glob("run.json")):
                file.rename(attempt / file.name)
