"""Where metrics go."""

import json
import logging
import math
from collections.abc import Callable, Mapping
from typing import Any, Protocol, Self

from config.schema import Config
from trainer.run_folder import RunFolder, shareable
from trainer.scoring import printable

log = logging.getLogger("tandem")


class Logger(Protocol):
    def log(self, step: int, metrics: dict[str, float]) -> None: ...

    def close(self) -> None: ...


class ConsoleLogger:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        pass

    def log(self, step: int, metrics: dict[str, float]) -> None:
        fields = [f"{name}:{value if isinstance(value, int) else f'{value:.6g}'}" for name, value in metrics.items()]
        print(printable(" - ".join([f"step:{step}", *fields])), flush=True)

    def close(self) -> None:
        pass


class WandbLogger:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        import wandb

        trainer = config.trainer
        self._run = wandb.init(
            project=trainer.project_name, name=trainer.experiment_name, config=shareable(config), dir=folder.path
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(metrics, step=step, commit=True)

    def close(self) -> None:
        self._run.finish()


LOGGERS: dict[str, Callable[[Config, RunFolder], Logger]] = {"console": ConsoleLogger, "wandb": WandbLogger}


class Loggers:
    def __init__(self, config: Config, folder: RunFolder) -> None:
        self._file = folder.metrics
        self._loggers = [LOGGERS[name](config, folder) for name in config.trainer.logger]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        for logger in self._loggers:
            logger.close()

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        plain = {name: value.item() if hasattr(value, "item") else value for name, value in metrics.items()}
        data = {name: value if math.isfinite(value) else None for name, value in plain.items()}
        with self._file.open("a") as file:
            file.write(json.dumps({"step": step, "data": data}) + "\n")
        for logger in self._loggers:
            logger.log(step, plain)
