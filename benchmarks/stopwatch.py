"""A plugin that times Tandem from the inside.

Dispatch, packing and logging then do not pass for model time.
"""

import time
from typing import Any

from torch import Tensor

from benchmarks.phase_timer import phases, time_prefill_and_decode, timed
from rollout.replica import ReplicaRollout
from trainer.algorithms.starting_model import StartingLogProbs
from trainer.monitoring.logger_group import LoggerGroup
from workers import generation
from workers.models import sharded_model
from workers.optim.learner import Learner
from workers.optim.optimizer import Optimizer
from workers.runtime.device import Device

last_log = [time.perf_counter()]


def build_timed_engine(
    host: Any, settings: Any, tokenizer: Any, build: Any = generation.build_engine
) -> Any:
    """Only the worker imports vLLM, and not before it has set vLLM's environment."""
    engine = build(host, settings, tokenizer)
    if settings.name == "vllm":
        time_prefill_and_decode()
    return engine


def with_timings(device: Device, memory_metrics: Any = Device.memory_metrics) -> dict[str, float]:
    metrics = memory_metrics(device) | phases
    phases.clear()
    return metrics


def log_whole_step(
    loggers: LoggerGroup,
    step: int,
    metrics: dict[str, float],
    *others: Any,
    log: Any = LoggerGroup.log,
) -> None:
    """From one step's log line to the next."""
    now = time.perf_counter()
    whole = {"timing_s/step": now - last_log[0] - metrics.get("timing_s/testing", 0)}
    # Before step 1, the driver may have timed a phase of its own.
    log(loggers, step, metrics | whole if step > 1 else phases | metrics, *others)
    last_log[0] = now


timed(ReplicaRollout, "run", "engine_and_models")
timed(sharded_model.ShardedModel, "infer", "engine_and_models")
timed(Learner, "forward_backward", "engine_and_models")
timed(Learner, "optim_step", "engine_and_models")
timed(StartingLogProbs, "compute", "reference")
timed(sharded_model, "pack", "packing")
timed(sharded_model.ShardedModel, "forward", "forward")
timed(Tensor, "backward", "backward")
timed(Optimizer, "step", "optimizer")
generation.build_engine = build_timed_engine
Device.memory_metrics = with_timings  # type: ignore[method-assign,assignment]
LoggerGroup.log = log_whole_step  # type: ignore[method-assign,assignment]
