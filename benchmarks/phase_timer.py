"""Time a step's phases from inside a trainer's process, in the same way for Tandem and TRL."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch

from trainer.monitoring.meter import Meter

phases = Meter()
"""The seconds of each phase so far. Whoever logs a step takes them out."""


def timed(owner: Any, name: str, phase: str) -> None:
    """Count the time in a function or method towards a phase."""
    function: Callable[..., Any] = getattr(owner, name)

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        with phases.time(phase):
            result = function(*args, **kwargs)
            if torch.cuda.is_initialized():
                torch.cuda.current_stream().synchronize()
            return result

    setattr(owner, name, call)


def time_prefill_and_decode() -> None:
    """Time vLLM's steps.

    One that both prefills and decodes is divided by the tokens of each kind.
    """
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.engine.core_client import InprocClient

    step, schedule, prefill_share = InprocClient.get_output, Scheduler.schedule, 0.0

    def counting_schedule(*args: Any, **kwargs: Any) -> Any:
        nonlocal prefill_share
        scheduled = schedule(*args, **kwargs)
        tokens = scheduled.num_scheduled_tokens.values()
        prefill_share = sum(count for count in tokens if count > 1) / max(1, sum(tokens))
        return scheduled

    def timed_step(client: Any) -> Any:
        start = time.perf_counter()
        outputs = step(client)
        seconds = time.perf_counter() - start
        phases.add("timing_s/prefill", seconds * prefill_share)
        phases.add("timing_s/decode", seconds * (1 - prefill_share))
        return outputs

    Scheduler.schedule, InprocClient.get_output = counting_schedule, timed_step
