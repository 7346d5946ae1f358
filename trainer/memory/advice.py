"""Tell the user what the plan chose, and what would fit or run faster."""

from collections.abc import Iterator
from typing import Any

from config.schema import ACTOR, FSDP_SECTIONS, MODEL, ROLLOUT, ULYSSES, Config
from trainer.memory.estimate import SPARE_SHARE
from trainer.memory.plan import OFFLOAD_KEYS, PASS_BUDGETS, PLANNED, SHARE, UPDATE_BUDGETS, Planner
from workers.runtime.device import GIB

TENSOR_PARALLEL = f"{ROLLOUT}.tensor_model_parallel_size"
# Settings that save less of an update's work than this are not worth a remark.
NOTABLE_SAVING = 0.05


def report(planner: Planner, config: Config) -> Iterator[str]:
    plan, hardware = planner.fastest(config), planner.hardware
    estimate = planner.estimate(plan)
    yield f"An estimate for {hardware.devices} device(s) of {hardware.memory / GIB:g} GiB, in GiB:"
    per_node = hardware.devices // config.trainer.nnodes
    host = {name: size * per_node for name, size in estimate.host_bytes().items()}
    for phase, parts in (estimate.phases() | {"host, per node": host}).items():
        listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB)
        yield f"  {phase:16}{sum(parts.values()) / GIB:7.1f}   {listed}"
    if chosen := differences(planner, config, plan):
        yield f"Chosen: {chosen}"
    if config.needs_engine:
        yield cache_summary(planner, plan)
    yield from advice(planner, config)


def cache_summary(planner: Planner, plan: Config) -> str:
    held = planner.estimate(plan).cached_sequences
    return (
        f"An engine's cache holds {held:,.{int(held < 10)}f} sequences of the full {plan.context_length:,} tokens, "
        f"and a step gives it up to {planner.sequences_in_flight(plan):,.0f} at a time."
    )


def advice(planner: Planner, config: Config) -> Iterator[str]:
    unset = config.with_values(dict.fromkeys(PLANNED))
    own, free = planner.fastest(config), planner.fastest(unset)
    fits, could_fit = (planner.estimate(plan).fits() for plan in (own, free))
    overrides = differences(planner, own, free, only=[key for key in PLANNED if config.value(key) is not None])
    is_tight = not fits and planner.estimate(own).fits(spare_share=0)
    verdict = "leaves less than a tenth of the card spare" if is_tight else "is unlikely to fit"
    if fits and could_fit and _is_faster(planner, free, own):
        yield f"These should also fit, and run faster: {overrides}"
    elif not fits and could_fit:
        yield f"The launch {verdict}. These should fit: {overrides}"
    elif not fits:
        ways = (
            "; or ".join(_ways_out(planner, unset, SPARE_SHARE if is_tight else 0))
            or "a smaller model, or several of these at once: more GPUs, LoRA, sequence parallelism, shorter responses"
        )
        yield f"The launch {verdict}, whatever the budget and offload. What should fit: {ways}."
    if (fits or is_tight) and config.needs_engine:
        yield from _tensor_parallelism(planner, config, own)


def differences(planner: Planner, before: Config, after: Config, only: list[str] = PLANNED) -> str:
    """As overrides, without those of models that the launch lacks, and those that equal the actor's."""
    shapes = planner.shapes
    absent = [f"{role}." for role in ("critic", "reward") if role not in shapes]
    if "teacher" not in shapes and ("ref" not in shapes or after.model.uses_lora):
        absent.append(FSDP_SECTIONS["ref"])
    if not after.needs_engine:
        absent.append(SHARE)
    repeated = {*UPDATE_BUDGETS[1:], *PASS_BUDGETS[0 if after.supervised else 1 :]} - before.given.keys()
    keys = [key for key in only if key not in repeated and not key.startswith(tuple(absent))]
    return as_overrides({key: after.value(key) or False for key in keys if before.value(key) != after.value(key)})


def as_overrides(values: dict[str, Any]) -> str:
    return " ".join(f"{key}={str(value).lower()}" for key, value in values.items())


def _is_faster(planner: Planner, plan: Config, other: Config) -> bool:
    def offloads(config: Config) -> int:
        return sum(bool(config.value(key)) for key in OFFLOAD_KEYS if key in config.given)

    ratio = planner.relative_work(plan) / planner.relative_work(other)
    return ratio < 1 - NOTABLE_SAVING or (ratio <= 1 and offloads(plan) < offloads(other))


def _splits(planner: Planner) -> list[int]:
    return [size for size in (2, 4, 8) if planner.hardware.devices % size == planner.shapes["actor"].heads % size == 0]


def _tensor_parallelism(planner: Planner, config: Config, plan: Config) -> Iterator[str]:
    """Splitting the engine's weights frees memory for the cache, at the price of communication in each layer."""
    key_heads, per_node = planner.shapes["actor"].key_heads, planner.hardware.devices // config.trainer.nnodes

    def share_held(candidate: Config) -> float:
        """Of the sequences in flight. Most responses are far below the limit, so a half is enough."""
        return min(0.5, planner.estimate(candidate).cached_sequences / planner.sequences_in_flight(candidate))

    plans = [
        planner.fastest(config.with_values({TENSOR_PARALLEL: size}))
        for size in _splits(planner)
        if config.value(TENSOR_PARALLEL) < size <= per_node and 0 in (key_heads % size, size % key_heads)
    ]
    most = max(map(share_held, plans), default=0)
    if config.rollout.name != "hf" and most > 1.5 * share_held(plan):
        best = next(one for one in plans if share_held(one) >= 0.9 * most)
        yield (
            f"The engine's cache is too small for a step, so generation will be slow. With "
            f"{TENSOR_PARALLEL}={best.value(TENSOR_PARALLEL)} it holds {planner.estimate(best).cached_sequences:,.0f} "
            f"of {planner.sequences_in_flight(best):,.0f} sequences."
        )


def _ways_out(planner: Planner, config: Config, spare_share: float) -> Iterator[str]:
    """Of each kind of change, the smallest that fits."""
    shapes, devices = planner.shapes, planner.hardware.devices
    trained = [role for role in ("actor", "critic") if role in shapes]
    limit = "data.max_length" if config.supervised else "data.max_response_length"
    models = {"actor": MODEL, "critic": "critic.model"}
    sequence_splits = _splits(planner) if all(shape.is_packable for shape in shapes.values()) else []
    sharded = [FSDP_SECTIONS[role] for role in shapes if role != "teacher"]
    kinds: list[list[dict[str, Any]]] = [
        [{f"{section}.{ULYSSES}": size for section in sharded} for size in sequence_splits],
        [{TENSOR_PARALLEL: size} for size in _splits(planner)],
        [{limit: max(config.value(limit) // factor, 2)} for factor in (2, 4, 8)],
        [{f"{FSDP_SECTIONS[role]}.model_dtype": "bf16" for role in trained}],
        [{f"{models[role]}.lora_rank": 32 for role in trained}],
        [{f"{ACTOR}.fsdp_config.offload_policy": True}],
    ]

    def fits(values: dict[str, Any], count: int) -> bool:
        other = planner.with_devices(count)
        return other.estimate(other.fastest(config.with_values(values))).fits(spare_share)

    if factor := next((factor for factor in (2, 4, 8) if fits({}, devices * factor)), None):
        yield f"{devices * factor} GPUs"
    for kind in kinds:
        if values := next((values for values in kind if fits(values, devices)), None):
            yield as_overrides(values)
