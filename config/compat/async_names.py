"""Translate the keys of verl's asynchronous steps, and of its fully asynchronous trainer."""

from collections.abc import Iterable, Iterator
from typing import Any

from config.schema import ACTOR, MODE

BATCH, MINI_BATCH = "data.train_batch_size", f"{ACTOR}.ppo_mini_batch_size"
SYNC_STEP = "trainer.v1.separate_async.parameter_sync_step"
AHEAD = "trainer.v1.separate_async.num_warmup_batches"
STALENESS = "async_training.staleness_threshold"
TRIGGER = "async_training.trigger_parameter_sync_step"
REQUIRED_BATCHES = "async_training.require_batches"
TOTAL_PROMPTS = "rollout.total_rollout_steps"
HYBRID_ENGINE = "actor_rollout_ref.hybrid_engine"
ASYNC_KEYS = [HYBRID_ENGINE, SYNC_STEP, STALENESS, TRIGGER, REQUIRED_BATCHES, TOTAL_PROMPTS]
VERL_MINI_BATCH, VERL_TRIGGER = 256, 4


def is_fully_async(keys: Iterable[str]) -> bool:
    """Return whether any of these keys belongs to verl's fully asynchronous trainer."""
    return any(key.startswith("async_training.") for key in keys)


def translate_async(
    written: dict[str, Any], values: dict[str, Any], given: dict[str, str]
) -> Iterator[str]:
    """Convert the values of `ASYNC_KEYS` into `values`, and yield any problems."""
    shares_devices = str(written.pop(HYBRID_ENGINE, True)).lower() not in ("false", "0")
    if values[MODE] != "separate_async":
        if not shares_devices:
            yield (
                f"{HYBRID_ENGINE}=false asks for devices that only generate. Set "
                f"{MODE}=separate_async, or remove it."
            )
        return
    from config.schema.validation import convert  # It imports pydantic, which --help is spared.

    numbers = {}
    for key, value in written.items():
        kind, least = (float | None, 0) if key == STALENESS else (int | None, 1)
        try:
            numbers[key] = convert(value, kind, least)
        except ValueError as expected:
            yield f"{given[key]} must be {expected}, not {value!r}."
    if is_fully_async(given):
        yield from _size_step(numbers, values, given)
    elif mini_batches := numbers.get(SYNC_STEP):
        yield from _size_mini_batch(mini_batches, values)
    if prompts := numbers.get(TOTAL_PROMPTS):
        steps = max(1, prompts // values[BATCH])
        values["trainer.total_training_steps"] = min(
            steps, values["trainer.total_training_steps"] or steps
        )


def _size_step(
    numbers: dict[str, Any], values: dict[str, Any], given: dict[str, str]
) -> Iterator[str]:
    """Make a step of all that verl trains on between two weight transfers."""
    mini_batches = (numbers.get(TRIGGER) or VERL_TRIGGER) * (numbers.get(REQUIRED_BATCHES) or 1)
    prompts = mini_batches * (values[MINI_BATCH] or VERL_MINI_BATCH)
    if BATCH in given and values[BATCH] != prompts:
        yield (
            f"{BATCH} is {values[BATCH]}, but {TRIGGER} x {REQUIRED_BATCHES} x {MINI_BATCH} make a "
            f"step of {prompts} prompts. Set it to 0."
        )
    values[BATCH] = prompts
    # A step trains only once its whole batch is there, so with less than one more batch the engines
    # would idle.
    translated: dict[str, float] = {AHEAD: max(1.0, numbers.get(STALENESS) or 0)}
    if numbers.get(STALENESS) == 0:  # This asks for no stale sample at all.
        translated = {AHEAD: 0.0, "trainer.v1.sampler.max_off_policy_threshold": 1}
    values |= {key: value for key, value in translated.items() if key not in given}


def _size_mini_batch(mini_batches: int, values: dict[str, Any]) -> Iterator[str]:
    """Make a step of the mini-batches between two transfers, as weights are sent once a step."""
    prompts = values[MINI_BATCH] or values[BATCH] // mini_batches
    if prompts * mini_batches != values[BATCH]:
        yield (
            f"{SYNC_STEP} x {MINI_BATCH} must equal {BATCH}, but {mini_batches} x {prompts} is not "
            f"{values[BATCH]}. Remove the first: weights are sent after each step."
        )
        return
    values[MINI_BATCH] = prompts
    values["critic.ppo_mini_batch_size"] = values["critic.ppo_mini_batch_size"] or prompts
