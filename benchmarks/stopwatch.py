"""A plugin that times Tandem from the inside, so that dispatch, packing and logging do not pass for model time."""

import functools
import time
from collections.abc import Callable
from typing import Any

from rollout.replica import ReplicaRollout
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from workers import training
from workers.models import sharded_model
from workers.optim.learner import Learner
from workers.runtime.device import Device

inside, last_log = Meter(), [time.perf_counter()]


def timed(owner: Any, name: str, phase: str) -> None:
    function: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with inside.time(phase):
            return function(*args, **kwargs)

    setattr(owner, name, call)


def with_timings(device: Device, memory_metrics: Any = Device.memory_metrics) -> dict[str, float]:
    metrics = memory_metrics(device) | inside
    inside.clear()
    return metrics


def log_whole_step(loggers: LoggerGroup, step: int, metrics: dict[str, float], log: Any = LoggerGroup.log) -> None:
    """From one step's log line to the next."""
    now = time.perf_counter()
    log(
        loggers,
        step,
        metrics | ({"timing_s/step": now - last_log[0] - metrics.get("timing_s/testing", 0)} if step > 1 else {}),
    )
    last_log[0] = now


timed(ReplicaRollout, "run", "engine_and_models")
timed(training.TrainingWorker, "_infer", "engine_and_models")
timed(Learner, "update", "engine_and_models")
timed(sharded_model, "pack", "packing")
Device.memory_metrics = with_timings  # type: ignore[method-assign,assignment]
LoggerGroup.log = log_whole_step  # type: ignore[method-assign,assignment]
