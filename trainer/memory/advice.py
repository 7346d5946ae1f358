"""Tell the user what the memory plan chose, and which settings would fit or run faster."""

from collections.abc import Iterator
from typing import Any

from config.schema import ACTOR, FSDP_SECTIONS, MODEL, ROLLOUT, ULYSSES, Config
from trainer.memory.estimate import HEADROOM
from trainer.memory.plan import (
    FORWARD_BUDGETS,
    GPU_MEMORY_UTILIZATION,
    OFFLOAD_KEYS,
    PLANNED_KEYS,
    UPDATE_BUDGETS,
    Planner,
)
from workers.runtime.device import GIB

TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
# Settings that save less of an update's work than this are not worth a remark.
NOTABLE_SAVING = 0.05
# The time that traffic takes is a rough estimate, so a smaller factor than this is not reported.
NOTABLE_SLOWDOWN = 1.5
LAST_RESORT = (
    "a smaller model, or several of these at once: more GPUs, LoRA, sequence parallelism, shorter "
    "responses"
)


def report(planner: Planner, config: Config) -> Iterator[str]:
    """Yield the lines of the doctor's memory report: the estimate by phase, the chosen settings,
    and advice."""
    plan, hardware = planner.fastest(config), planner.hardware
    estimate = planner.estimate(plan)
    others = (
        f" that train and {config.rollout.devices} that generate, each"
        if config.has_separate_engines
        else ""
    )
    yield (
        f"An estimate for {hardware.devices} device(s){others} of {hardware.memory / GIB:g} GiB, "
        "in GiB:"
    )
    per_node = hardware.devices // config.trainer.nnodes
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
    """Return a sentence that compares the size of an engine's KV cache with what a step asks of
    it."""
    cached = planner.estimate(plan).cached_sequences
    count = f"{cached:.1f}" if cached < 10 else f"{cached:,.0f}"
    return (
        f"An engine's KV cache holds {count} sequences of the full {plan.context_length:,} tokens, "
        f"and a step gives it up to {planner.sequences_in_flight(plan):,.0f} at a time."
    )


def advice(planner: Planner, config: Config) -> Iterator[str]:
    """Yield suggestions if the launch is unlikely to fit, or if other values than the user's would
    run faster."""
    unset = config.with_values(dict.fromkeys(PLANNED_KEYS))
    plan, best_plan = planner.fastest(config), planner.fastest(unset)
    fits, could_fit = planner.estimate(plan).fits(), planner.estimate(best_plan).fits()
    user_keys = [key for key in PLANNED_KEYS if config.value(key) is not None]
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
    if (fits or is_tight) and config.needs_engine:
        yield from _tensor_parallel_advice(planner, config, plan)
    if fits or is_tight:
        yield from _traffic_advice(planner, config, plan)


def differences(
    planner: Planner, before: Config, after: Config, only: list[str] = PLANNED_KEYS
) -> str:
    """Return the overrides that turn `before` into `after`, among the keys in `only`.

    It leaves out the keys of models that the launch lacks, and unset budgets that would only repeat
    the actor's.
    """
    shapes = planner.shapes
    absent = [f"{role}." for role in ("critic", "reward") if role not in shapes]
    if "teacher" not in shapes and ("ref" not in shapes or after.model.uses_lora):
        absent.append(FSDP_SECTIONS["ref"])
    if not after.needs_engine:
        absent.append(GPU_MEMORY_UTILIZATION)
    other_forward_budgets = FORWARD_BUDGETS if after.supervised else FORWARD_BUDGETS[1:]
    repeated = {*UPDATE_BUDGETS[1:], *other_forward_budgets} - before.given.keys()
    keys = [key for key in only if key not in repeated and not key.startswith(tuple(absent))]
    return as_overrides(
        {key: after.value(key) or False for key in keys if before.value(key) != after.value(key)}
    )


def as_overrides(values: dict[str, Any]) -> str:
    """Format the values as `key=value` overrides for a launch command."""
    return " ".join(f"{key}={str(value).lower()}" for key, value in values.items())


def _is_faster(planner: Planner, plan: Config, other: Config) -> bool:
    def offloads(config: Config) -> int:
        return sum(1 for key in OFFLOAD_KEYS if key in config.given and config.value(key))

    ratio = planner.relative_work(plan) / planner.relative_work(other)
    return ratio < 1 - NOTABLE_SAVING or (ratio <= 1 and offloads(plan) < offloads(other))


def _parallel_sizes(planner: Planner, devices: int) -> list[int]:
    """Return the tensor- or sequence-parallel sizes that divide both the devices and the attention
    heads."""
    return [
        size for size in (2, 4, 8) if devices % size == planner.shapes["actor"].heads % size == 0
    ]


def _tensor_parallel_advice(planner: Planner, config: Config, plan: Config) -> Iterator[str]:
    """Suggest more tensor parallelism if it frees much memory for the KV cache.

    It costs communication per layer.
    """
    nodes = config.rollout.nnodes if config.has_separate_engines else config.trainer.nnodes
    kv_heads, per_node = planner.shapes["actor"].kv_heads, planner.engine_devices(config) // nodes

    def cached_fraction(candidate: Config) -> float:
        """Return the cached fraction of the sequences in flight.

        Half is enough, as most end far below the limit.
        """
        return min(
            0.5,
            planner.estimate(candidate).cached_sequences / planner.sequences_in_flight(candidate),
        )

    plans = [
        planner.fastest(config.with_values({TENSOR_PARALLEL: size}))
        for size in _parallel_sizes(planner, planner.engine_devices(config))
        if config.value(TENSOR_PARALLEL) < size <= per_node
        and (kv_heads % size == 0 or size % kv_heads == 0)
    ]
    best_fraction = max(map(cached_fraction, plans), default=0)
    if config.rollout.name != "hf" and best_fraction > 1.5 * cached_fraction(plan):
        best = next(
            candidate for candidate in plans if cached_fraction(candidate) >= 0.9 * best_fraction
        )
        yield (
            "The engine's KV cache is too small for a step, so generation will be slow. With "
            f"{TENSOR_PARALLEL}={best.value(TENSOR_PARALLEL)} it holds "
            f"{planner.estimate(best).cached_sequences:,.0f} of "
            f"{planner.sequences_in_flight(best):,.0f} sequences."
        )


def _traffic_advice(planner: Planner, config: Config, plan: Config) -> Iterator[str]:
    """Say so if the update will mostly wait for weights and gradients, and what would send less."""
    if (slowdown := planner.slowdown_by_traffic(plan)) < NOTABLE_SLOWDOWN:
        return
    devices = planner.hardware.devices
    per_node = devices // config.trainer.nnodes
    within_a_node = {f"{FSDP_SECTIONS['actor']}.fsdp_size": per_node}
    spans_nodes = config.fsdp_of("actor").shard_ranks(devices) > per_node
    if spans_nodes and planner.estimate(planner.fastest(config.with_values(within_a_node))).fits():
        fix = f"This keeps the traffic within a node, and should fit: {as_overrides(within_a_node)}"
    else:
        fix = "Larger micro-batches and mini-batches send less for each token, and so does LoRA."
    yield (
        f"Sending weights and gradients makes the update about {slowdown:.1f} times as long. {fix}"
    )


def _changes_that_fit(planner: Planner, config: Config, headroom: float) -> Iterator[str]:
    """Yield, for each kind of change, the smallest one that makes the launch fit."""
    shapes, devices = planner.shapes, planner.hardware.devices
    length_key = "data.max_length" if config.supervised else "data.max_response_length"
    trained = {"actor": MODEL, "critic": "critic.model"} if "critic" in shapes else {"actor": MODEL}
    ulysses_sizes = (
        _parallel_sizes(planner, devices)
        if all(shape.is_packable for shape in shapes.values())
        else []
    )
    sharded = [FSDP_SECTIONS[role] for role in shapes if role != "teacher"]
    kinds: list[list[dict[str, Any]]] = [
        [{f"{section}.{ULYSSES}": size for section in sharded} for size in ulysses_sizes],
        [
            {TENSOR_PARALLEL: size}
            for size in _parallel_sizes(planner, planner.engine_devices(config))
        ],
        [{length_key: max(config.value(length_key) // factor, 2)} for factor in (2, 4, 8)],
        [{f"{FSDP_SECTIONS[role]}.model_dtype": "bf16" for role in trained}],
        [{f"{section}.lora_rank": 32 for section in trained.values()}],
        [{f"{ACTOR}.fsdp_config.offload_policy": True}],
    ]

    def fits(values: dict[str, Any], count: int) -> bool:
        other = planner.with_devices(count)
        return other.estimate(other.fastest(config.with_values(values))).fits(headroom)

    if factor := next((factor for factor in (2, 4, 8) if fits({}, devices * factor)), None):
        yield f"{devices * factor} GPUs"
    for kind in kinds:
        if values := next((values for values in kind if fits(values, devices)), None):
            yield as_overrides(values)
