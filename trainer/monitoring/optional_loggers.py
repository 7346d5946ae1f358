"""The loggers whose libraries are extras: MLflow, SwanLab and Trackio."""

import itertools
import json
import math
import os
import re
import time
from pathlib import Path
from typing import Any

from config.log import log
from config.show import flattened
from trainer.monitoring.loggers import SAMPLE_COLUMNS, Logger, project_named, register_logger

RUN_ID_TAG = "tandem.run_id"


@register_logger("mlflow")
class MlflowLogger(Logger):
    """A logger for the store that MLFLOW_TRACKING_URI names.

    A resumed run goes on in the same MLflow run.
    """

    keeps_every_step, run_id_variable = True, "MLFLOW_RUN_ID"

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
        from mlflow import MlflowClient
        from mlflow.entities import Metric, Param

        self._client, self._metric = MlflowClient(), Metric
        self._id = os.environ.get(self.run_id_variable) or self._own_run(settings)
        self._client.update_run(self._id, status="RUNNING")
        # MLflow does not let a parameter change.
        known = self._client.get_run(self._id).data.params
        values = {_mlflow_name(key): str(value) for key, value in flattened(settings)}
        self._client.log_batch(
            self._id, params=[Param(key, values[key]) for key in values if key not in known]
        )

    def _own_run(self, settings: dict[str, Any]) -> str:
        """Return the id of the MLflow run that is tagged with this run's, or of a new one."""
        trainer, run_id = settings["trainer"], settings["run_id"]
        experiment = self._experiment(trainer["project_name"])
        if earlier := self._client.search_runs([experiment], f"tags.`{RUN_ID_TAG}` = '{run_id}'"):
            return earlier[0].info.run_id
        name = trainer["experiment_name"][:250]
        run = self._client.create_run(experiment, tags={RUN_ID_TAG: run_id}, run_name=name)
        return run.info.run_id

    def _experiment(self, project: str) -> str:
        """Return the id of the project's experiment.

        A deleted one keeps its name, and takes no more runs.
        """
        from mlflow.exceptions import MlflowException

        for number in itertools.count(1):
            name = project[:480] + (f"-{number}" if number > 1 else "")
            found = self._client.get_experiment_by_name(name)
            if not found or found.lifecycle_stage == "active":
                break
        project_named("mlflow", project, name)
        try:
            return found.experiment_id if found else self._client.create_experiment(name)
        except MlflowException:
            if not (found := self._client.get_experiment_by_name(name)):
                raise
            return found.experiment_id  # Another job of a sweep has just created it.

    def log(self, step: int, metrics: dict[str, float]) -> None:
        now_ms = int(1000 * time.time())
        values = [
            self._metric(_mlflow_name(name), value, now_ms, step)
            for name, value in _finite(metrics).items()
        ]
        self._client.log_batch(self._id, values)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        rows = [{name: sample[name] for name in SAMPLE_COLUMNS} for sample in samples]
        self._client.log_text(
            self._id, json.dumps(rows, indent=1), f"val_generations/step_{step}.json"
        )

    def close(self) -> None:
        self._client.set_terminated(self._id, "FAILED" if self.has_failed else "FINISHED")


def _mlflow_name(name: str) -> str:
    """Return a name without the characters that MLflow refuses.

    `@` is written as verl writes it.
    """
    parts = re.sub(r"[^\w./ -]", "_", name.replace("@", "_at_")).split("/")
    return "/".join(part if part.strip(".") else "_" for part in parts)[:250]


def _finite(metrics: dict[str, float]) -> dict[str, float]:
    return {name: value for name, value in metrics.items() if math.isfinite(value)}


@register_logger("swanlab")
class SwanlabLogger(Logger):
    """A logger for SwanLab, which logs offline into the run folder if it cannot log online."""

    keeps_every_step, run_id_variable = True, "SWANLAB_RUN_ID"

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        import swanlab

        trainer, self._text = settings["trainer"], swanlab.Text
        named = os.environ.get("SWANLAB_MODE")
        mode = named or ("online" if swanlab.Settings().api_key else "offline")
        if mode == "offline" and "SWANLAB_MODE" not in os.environ:
            log.warning(
                "swanlab has no API key, so it logs offline, under %s. `swanlab sync` uploads "
                "that.",
                folder,
            )
        project = trainer["project_name"]
        self._run = swanlab.init(
            project=project_named(
                "swanlab", project, re.sub(r"[^0-9a-zA-Z_+.-]", "_", project)[:100]
            ),
            name=trainer["experiment_name"][:512],
            group=(trainer["group_name"] or "")[:512] or None,
            config=settings,
            id=os.environ.get(self.run_id_variable) or settings["run_id"],
            resume="allow" if mode in ("online", "cloud") else None,
            log_dir=os.environ.get("SWANLAB_LOG_DIR") or str(folder / "swanlog"),
            mode=mode,
            on_online_error="offline",
            # Its record of the runtime would hold the command line, with any secret in it.
            settings=swanlab.Settings(
                interactive=False, terminal={"proxy_type": "none"}, probe={"runtime": False}
            ),
        )

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(_finite(metrics), step=step)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        texts = [
            "\n".join(f"{name}: {sample[name]}" for name in SAMPLE_COLUMNS) for sample in samples
        ]
        self._run.log({"val/generations": list(map(self._text, texts))}, step=step)

    def close(self) -> None:
        self._run.finish("crashed" if self.has_failed else "success")


@register_logger("trackio")
class TrackioLogger(Logger):
    """A logger for Trackio's local database, which `trackio show` displays."""

    keeps_every_step = True

    def __init__(self, settings: dict[str, Any], folder: Path) -> None:
        import trackio

        trainer, self._table = settings["trainer"], trackio.Table
        self._run = trackio.init(
            project=_trackio_project(trainer["project_name"]),
            # A run is resumed by its name.
            name=f"{trainer['experiment_name']}-{settings['run_id']}",
            group=trainer["group_name"],
            config=settings,
            resume="allow",
            embed=False,
            capture_console=False,
        )
        # It may hold a secret. The config is stored with the first metrics.
        self._run.config.pop("_Command", None)

    def log(self, step: int, metrics: dict[str, float]) -> None:
        self._run.log(_finite(metrics), step=step)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        rows = [[sample[name] for name in SAMPLE_COLUMNS] for sample in samples]
        self._run.log({"val/generations": self._table(list(SAMPLE_COLUMNS), rows)}, step=step)

    def close(self) -> None:
        self._run.finish()


def _trackio_project(name: str) -> str:
    """Return a name that fits a file's, and is none of those that Trackio keeps for itself."""
    from trackio.sqlite_storage import SQLiteStorage

    accepted = name.encode(errors="replace")[:200].decode(errors="ignore")
    try:
        SQLiteStorage.validate_project_name(accepted)
    except ValueError:
        accepted = f"tandem-{accepted}-runs"
    return project_named("trackio", name, accepted)


OPTIONAL_LOGGERS = (MlflowLogger, SwanlabLogger, TrackioLogger)
"""Each is registered under the name of its library, which is also that of its extra."""
