"""Choose what the user left unset: the fastest token budget, recomputation, offload and engine share that fit."""

import logging
import math
from collections.abc import Iterator
from typing import Any

from config.errors import first_line
from config.schema import ACTOR, FSDP_SECTIONS, MODEL, ROLLOUT, ULYSSES, Config
from trainer.dispatch import BUDGET_KEYS
from trainer.memory.estimate import RESERVE, Estimate, Hardware
from trainer.memory.shape import Shape, shapes_of
from workers.device import GIB

log = logging.getLogger("tandem")
Shapes = dict[str, Shape]
SHARE = f"{ROLLOUT}.gpu_memory_utilization"
RECOMPUTE = [f"{model}.enable_gradient_checkpointing" for model in (MODEL, "critic.model")]
# In the order in which they leave the device.
OFFLOADS = [
    [f"{FSDP_SECTIONS[role]}.param_offload" for role in ("ref", "reward")],
    [f"{FSDP_SECTIONS[role]}.optimizer_offload" for role in ("actor", "critic")],
    [f"{FSDP_SECTIONS[role]}.param_offload" for role in ("actor", "critic")],
]
PLANNED = [*RECOMPUTE, *BUDGET_KEYS, *(key for keys in OFFLOADS for key in keys), SHARE]
# Recomputing costs a third more work. Passes under 4,096 tokens are taken to cost more than that.
PASSES = [(False, 16384), (False, 8192), (False, 4096), *((True, 2**power) for power in range(14, 9, -1))]
LARGEST_SHARE = 0.85


def fastest(config: Config, shapes: Shapes, hardware: Hardware) -> Config:
    """If nothing fits, the settings that come closest."""
    for recompute, budget in PASSES:
        passes = dict.fromkeys(RECOMPUTE, recompute) | dict.fromkeys(BUDGET_KEYS, budget)
        for level in range(len(OFFLOADS) + 1):
            # The engine's keeper may still offload what is left unset.
            candidate = _filled(config, passes | {key: True for keys in OFFLOADS[:level] for key in keys})
            estimate = Estimate(candidate, shapes, hardware)
            room = min(hardware.memory - RESERVE - estimate.resident, LARGEST_SHARE * hardware.memory)
            engine = estimate.engine_bytes(_sequences(config, hardware) / 2) * config.needs_engine
            wanted = min(engine, LARGEST_SHARE * hardware.memory)
            share = min(math.floor(100 * room / hardware.memory), math.ceil(100 * wanted / hardware.memory)) / 100
            candidate = _filled(candidate, {SHARE: max(share, 0.05)})
            # Generation is most of a step, so its cache comes before keeping a model on the device.
            is_roomy = room >= 0.8 * wanted or level == len(OFFLOADS) or config.value(SHARE)
            if is_roomy and Estimate(candidate, shapes, hardware).fits:
                return candidate
    return candidate


def report(config: Config, shapes: Shapes, hardware: Hardware) -> Iterator[str]:
    plan = fastest(config, shapes, hardware)
    estimate = Estimate(plan, shapes, hardware)
    yield f"An estimate for {hardware.devices} device(s) of {hardware.memory / GIB:g} GiB, in GiB:"
    per_node = hardware.devices // config.trainer.nnodes
    host = {name: size * per_node for name, size in estimate.host_bytes().items()}
    for phase, parts in (estimate.phases() | {"host, per node": host}).items():
        listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size >= 0.05 * GIB)
        yield f"  {phase:16}{sum(parts.values()) / GIB:7.1f}   {listed}"
    if chosen := _differences(config, plan, shapes):
        yield f"Chosen: {chosen}"
    yield from advice(config, shapes, hardware)


def advice(config: Config, shapes: Shapes, hardware: Hardware) -> Iterator[str]:
    unset = config.with_values(dict.fromkeys(PLANNED))
    own, free = fastest(config, shapes, hardware), fastest(unset, shapes, hardware)
    fits, could_fit = (Estimate(plan, shapes, hardware).fits for plan in (own, free))
    overrides = _differences(own, free, shapes, only=[key for key in PLANNED if config.value(key) is not None])
    if fits and could_fit and _slowness(free) < _slowness(own):
        yield f"These should also fit, and run faster: {overrides}"
    elif not fits and could_fit:
        yield f"The launch is unlikely to fit. These should: {overrides}"
    elif not fits:
        ways = (
            "; or ".join(_ways_out(unset, shapes, hardware))
            or "a smaller model, or several of these at once: more GPUs, LoRA, sequence parallelism, shorter responses"
        )
        yield f"The launch is unlikely to fit, whatever the budget and offload. What should: {ways}."


def planned(config: Config, hardware: Hardware) -> Config:
    """For a launch, which an estimate never stops."""
    try:
        shapes = shapes_of(config)
        plan, remarks = fastest(config, shapes, hardware), list(advice(config, shapes, hardware))
    except Exception as error:  # An architecture may lack what the estimate reads.
        log.warning("warning: Memory cannot be planned for this model (%s), so defaults apply.", first_line(error))
        return config
    if chosen := _differences(config, plan, shapes):
        log.info("Planned for %.0f GiB a device: %s", hardware.memory / GIB, chosen)
    for remark in remarks:
        log.warning("note: %s", remark)
    return plan


def _filled(config: Config, values: dict[str, Any]) -> Config:
    return config.with_values({key: value for key, value in values.items() if config.value(key) is None})


def _sequences(config: Config, hardware: Hardware) -> float:
    """In flight on a replica."""
    replicas = hardware.devices / config.rollout.tensor_model_parallel_size
    return max(2, min(config.rollout.max_num_seqs, config.data.train_batch_size * config.rollout.n / replicas))


def _slowness(config: Config) -> tuple[int, int]:
    recompute, budget = config.value(RECOMPUTE[0]), config.value(BUDGET_KEYS[0])
    rank = next(
        (number for number, fast in enumerate(PASSES) if fast[0] == recompute and fast[1] <= budget), len(PASSES)
    )
    return rank, sum(bool(config.value(key)) for keys in OFFLOADS for key in keys if key in config.given)


def _differences(before: Config, after: Config, shapes: Shapes, only: list[str] = PLANNED) -> str:
    """As overrides, without those of models that the launch lacks, and those that follow the actor's."""
    absent = [prefix for role, prefix in (("critic", "critic."), ("reward", "reward.")) if role not in shapes]
    absent += [FSDP_SECTIONS["ref"]] * ("teacher" not in shapes and ("ref" not in shapes or after.model.uses_lora))
    absent += [SHARE] * (not after.needs_engine)
    keys = [
        key for key in only if (key not in BUDGET_KEYS[1:] or key in before.given) and not key.startswith(tuple(absent))
    ]
    return " ".join(
        f"{key}={str(after.value(key) or False).lower()}" for key in keys if before.value(key) != after.value(key)
    )


def _ways_out(config: Config, shapes: Shapes, hardware: Hardware) -> Iterator[str]:
    """Of each kind of change, the smallest that fits."""
    devices, heads, trained = (
        hardware.devices,
        shapes["actor"].heads,
        [role for role in ("actor", "critic") if role in shapes],
    )
    limit = "data.max_length" if config.supervised else "data.max_response_length"
    splits = [size for size in (2, 4, 8) if devices % size == heads % size == 0]
    models = {"actor": MODEL, "critic": "critic.model"}
    lora, bf16 = (
        {f"{models[role]}.lora_rank": 32 for role in trained},
        {f"{FSDP_SECTIONS[role]}.model_dtype": "bf16" for role in trained},
    )
    kinds: list[list[dict[str, Any]]] = [
        [{f"{FSDP_SECTIONS[role]}.{ULYSSES}": size for role in shapes if role != "teacher"} for size in splits],
        [{f"{ROLLOUT}.tensor_model_parallel_size": size} for size in splits],
        [{limit: max(config.value(limit) // factor, 2)} for factor in (2, 4, 8)],
        [bf16],
        [lora],
        [{f"{ACTOR}.fsdp_config.offload_policy": True}],
    ]

    def fits(values: dict[str, Any], count: int) -> bool:
        larger = Hardware(count, hardware.memory, hardware.number)
        return Estimate(fastest(config.with_values(values), shapes, larger), shapes, larger).fits

    yield from [f"{devices * factor} GPUs" for factor in (2, 4, 8) if fits({}, devices * factor)][:1]
    for kind in kinds:
        if values := next((values for values in kind if fits(values, devices)), None):
            yield " ".join(f"{key}={str(value).lower()}" for key, value in values.items())
