"""Tell the user what the memory plan chose, and which settings would fit or run faster."""

import math
from collections.abc import Iterator
from typing import Any

from config.schema import ACTOR, ACTOR_ROLE, ROLLOUT, ULYSSES, Config
from trainer.memory.estimate import HEADROOM
from trainer.memory.plan import GPU_MEMORY_UTILIZATION, Planner
from trainer.memory.shape import SUGGESTED_LORA_RANK
from workers.roles import loaded_roles, trained_roles
from workers.runtime.device import GIB

TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
# Settings that save less of an update's work than this are not worth a remark.
NOTABLE_SAVING = 0.05
# The time that traffic takes is a rough estimate, so a smaller factor than this is not reported.
NOTABLE_SLOWDOWN = 1.5
LAST_RESORT = (
    "a smaller model, or several of these at once: more GPUs, LoRA or QLoRA, sequence "
    "parallelism, shorter responses"
)


def report(planner: Planner, config: Config) -> Iterator[str]:
    """Yield the doctor's memory report: the estimate by phase, the chosen settings, and advice."""
    plan = planner.fastest(config)
    estimate = planner.estimate(plan)
    devices = f"{planner.hardware.devices} device(s)"
    if config.has_separate_engines:
        devices += f" that train and {config.rollout.devices} that generate, each"
    yield f"An estimate for {devices} of {planner.hardware.memory / GIB:g} GiB, in GiB:"
    per_node = planner.hardware.devices // config.trainer.nnodes
    host = {name: size * per_node for name, size in estimate.host_bytes().items()}
    for phase, parts in (estimate.phases() | {"host, per node": host}).items():
        listed = ", ".join(
            f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB
        )
        yield f"  {phase:16}{sum(parts.values()) / GIB:7.1f}   {listed}"
    if chosen := differences(planner, config, plan):
        yield f"Chosen: {chosen}"
    if config.needs_engine:
        yield cache_summary(planner, plan)
    yield from advice(planner, config)


def cache_summary(planner: Planner, plan: Config) -> str:
    """Return a sentence that compares an engine's KV cache with what a step asks of it."""
    cached = planner.estimate(plan).cached_sequences
    count = f"{cached:.1f}" if cached < 10 else f"{cached:,.0f}"
    return (
        f"An engine's KV cache holds {count} sequences of the full {plan.context_length:,} tokens, "
        f"and a step gives it up to {planner.sequences_in_flight(plan):,.0f} at a time."
    )


def advice(planner: Planner, config: Config) -> Iterator[str]:
    """Yield suggestions if the launch is unlikely to fit, or if other values would run faster."""
    keys = planner.keys(config).every
    unset = config.with_values(dict.fromkeys(keys))
    plan, best_plan = planner.fastest(config), planner.fastest(unset)
    fits, could_fit = planner.estimate(plan).fits(), planner.estimate(best_plan).fits()
    user_keys = [key for key in keys if config.value(key) is not None]
    overrides = differences(planner, plan, best_plan, only=user_keys)
    is_tight = not fits and planner.estimate(plan).fits(headroom=0)
    verdict = "leaves less than a tenth of the GPU free" if is_tight else "is unlikely to fit"
    if fits and could_fit and _is_faster(planner, best_plan, plan):
        yield f"These should also fit, and run faster: {overrides}"
    elif not fits and could_fit:
        yield f"The launch {verdict}. These should fit: {overrides}"
    elif not fits:
        changes = "; or ".join(_changes_that_fit(planner, unset, HEADROOM if is_tight else 0))
        yield (
            f"The launch {verdict}, whatever the budget and offload. What should fit: "
            f"{changes or LAST_RESORT}."
        )
    if fits or is_tight:
        yield from _tensor_parallel_advice(planner, config, plan)
        yield from _traffic_advice(planner, config, plan)


def differences(
    planner: Planner, before: Config, after: Config, only: list[str] | None = None
) -> str:
    """Return the overrides that turn `before` into `after`, among the keys in `only`.

    It leaves out unset token budgets that would only repeat the actor's.
    """
    keys = planner.keys(before)
    forward = keys.forward_budgets if after.supervised else keys.forward_budgets[1:]
    hidden = {*keys.update_budgets[1:], *forward} - before.given.keys()
    if not after.needs_engine:
        hidden.add(GPU_MEMORY_UTILIZATION)
    shown = [key for key in (keys.every if only is None else only) if key not in hidden]
    return as_overrides(
        {key: after.value(key) or False for key in shown if before.value(key) != after.value(key)}
    )


def as_overrides(values: dict[str, Any]) -> str:
    """Format the values as `key=value` overrides for a launch command."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in values.items())


def _is_faster(planner: Planner, plan: Config, other: Config) -> bool:

    def offloads(config: Config) -> int:
        return sum(
            1 for key in planner.keys(plan).offloads if key in config.given and config.value(key)
        )

    ratio = planner.relative_work(plan) / planner.relative_work(other)
    return ratio < 1 - NOTABLE_SAVING or (ratio <= 1 and offloads(plan) < offloads(other))


def _parallel_sizes(planner: Planner, devices: int) -> list[int]:
    """Return the tensor- or sequence-parallel sizes that divide the devices and the heads."""
    common = math.gcd(devices, planner.shapes[ACTOR_ROLE].heads)
    return [size for size in (2, 4, 8) if common % size == 0]


def _tensor_parallel_advice(planner: Planner, config: Config, plan: Config) -> Iterator[str]:
    """Suggest more tensor parallelism if it frees much memory for the KV cache.

    It costs communication per layer.
    """
    if not config.needs_engine or config.rollout.name == "hf":
        return
    nodes = config.rollout.nnodes if config.has_separate_engines else config.trainer.nnodes
    per_node = planner.engine_devices(config) // nodes
    kv_heads = planner.shapes[ACTOR_ROLE].kv_heads

    def cached_fraction(candidate: Config) -> float:
        """Return the cached fraction of the sequences in flight.

        Half is enough, as most end far below the limit.
        """
        cached = planner.estimate(candidate).cached_sequences
        return min(0.5, cached / planner.sequences_in_flight(candidate))

    plans = [
        planner.fastest(config.with_values({TENSOR_PARALLEL: size}))
        for size in _parallel_sizes(planner, planner.engine_devices(config))
        if config.value(TENSOR_PARALLEL) < size <= per_node
        and (kv_heads % size == 0 or size % kv_heads == 0)
    ]
    best_fraction = max(map(cached_fraction, plans), default=0)
    if best_fraction > 1.5 * cached_fraction(plan):
        best = next(one for one in plans if cached_fraction(one) >= 0.9 * best_fraction)
        yield (
            "The engine's KV cache is too small for a step, so generation will be slow. With "
            f"{TENSOR_PARALLEL}={best.value(TENSOR_PARALLEL)} it holds "
            f"{planner.estimate(best).cached_sequences:,.0f} of "
            f"{planner.sequences_in_flight(best):,.0f} sequences."
        )


def _traffic_advice(planner: Planner, config: Config, plan: Config) -> Iterator[str]:
    """Say so if the update will mostly wait for weights and gradients, and what would send less."""
    slowdown = planner.relative_work(plan) / planner.with_hardware(speed=None).relative_work(plan)
    if slowdown < NOTABLE_SLOWDOWN:
        return
    per_node = planner.hardware.devices // config.trainer.nnodes
    within_a_node = {f"{ACTOR}.fsdp_config.fsdp_size": per_node}
    spans_nodes = config.actor.fsdp_config.shard_ranks(planner.hardware.devices) > per_node
    if spans_nodes and planner.estimate(planner.fastest(config.with_values(within_a_node))).fits():
        fix = f"This keeps the traffic within a node, and should fit: {as_overrides(within_a_node)}"
    else:
        fix = "Larger micro-batches and mini-batches send less for each token, and so does LoRA."
    yield (
        f"Sending weights and gradients makes the update about {slowdown:.1f} times as long. {fix}"
    )


def _changes_that_fit(planner: Planner, config: Config, headroom: float) -> Iterator[str]:
    """Yield, for each kind of change, the smallest one that makes the launch fit."""
    devices = planner.hardware.devices
    length_key = "data.max_length" if config.supervised else "data.max_response_length"
    roles = loaded_roles(planner.declare_roles(config))
    trained = [role.keys for role in trained_roles(roles).values()]
    is_packable = all(shape.is_packable for shape in planner.shapes.values())
    ulysses_sizes = _parallel_sizes(planner, devices) if is_packable else []
    engine_sizes = _parallel_sizes(planner, planner.engine_devices(config))
    sharded = [role.keys.fsdp for role in roles.values() if not role.runs_within]
    lora = {
        f"{role.keys.model}.lora_rank": SUGGESTED_LORA_RANK
        for role in trained_roles(roles).values()
        if not role.model.uses_lora
    }
    qlora = lora | {f"{keys.model}.load_in_4bit": True for keys in trained}
    kinds: list[list[dict[str, Any]]] = [
        [{f"{section}.{ULYSSES}": size for section in sharded} for size in ulysses_sizes],
        [{TENSOR_PARALLEL: size} for size in engine_sizes],
        [{length_key: max(config.value(length_key) // factor, 2)} for factor in (2, 4, 8)],
        [{f"{keys.fsdp}.model_dtype": "bf16" for keys in trained}],
        [lora, qlora],
        [{f"{roles[ACTOR_ROLE].keys.fsdp}.offload_policy": True}],
    ]

    def fits(values: dict[str, Any], count: int) -> bool:
        other = planner.with_hardware(devices=count)
        return other.estimate(other.fastest(config.with_values(values))).fits(headroom)

    if factor := next((factor for factor in (2, 4, 8) if fits({}, devices * factor)), None):
        yield f"{devices * factor} GPUs"
    for kind in kinds:
        if values := next((values for values in kind if fits(values, devices)), None):
            yield as_overrides(values)
