"""Choose what the user left unset: the fastest token budgets, checkpointing, offload and engine share that fit."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from config.schema import FSDP_SECTIONS, MODEL, ROLLOUT, Config
from trainer.cluster.dispatch import BUDGET_KEYS, PASS_KEYS, UPDATE_KEYS, budget_key
from trainer.memory.estimate import SPARE_SHARE, Estimate, Hardware
from trainer.memory.shape import Shape
from trainer.memory.workload import Workload
from workers.runtime.device import GIB

SHARE = f"{ROLLOUT}.gpu_memory_utilization"
CHECKPOINTING = {
    "actor": f"{MODEL}.enable_gradient_checkpointing",
    "critic": "critic.model.enable_gradient_checkpointing",
}
UPDATE_BUDGETS = [budget_key(keys) for keys in UPDATE_KEYS.values()]
PASS_BUDGETS = [budget_key(keys) for keys in PASS_KEYS.values()]
# In the order in which they leave the device.
OFFLOADS = [
    [f"{FSDP_SECTIONS[role]}.param_offload" for role in ("ref", "reward")],
    [f"{FSDP_SECTIONS[role]}.optimizer_offload" for role in ("actor", "critic")],
    [f"{FSDP_SECTIONS[role]}.param_offload" for role in ("actor", "critic")],
]
OFFLOAD_KEYS = [key for keys in OFFLOADS for key in keys]
PLANNED = [*CHECKPOINTING.values(), *BUDGET_KEYS, *OFFLOAD_KEYS, SHARE]
BUDGETS = [1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152, 65536]
# Larger micro-batches balance worse, and pay only where repeating prompts would multiply the work by this much.
AMPLE_BUDGET, WORTH_MORE_THAN_AMPLE = 16384, 1.1
# What generation needs outside the engine's share: the weights on their way in, and communication buffers.
ENGINE_MARGIN = 3 * GIB


@dataclass(frozen=True)
class Planner:
    """Plans launches of these models, by role, on this hardware."""

    shapes: dict[str, Shape]
    hardware: Hardware
    workload: Workload = Workload()

    def estimate(self, config: Config) -> Estimate:
        return Estimate(config, self.shapes, self.hardware)

    def fastest(self, config: Config) -> Config:
        """If nothing leaves a tenth of the card spare, the settings that need least."""
        for checkpointing, budget in self._updates_by_speed(config):
            for candidate in self._with_offloads(config, checkpointing, budget):
                if self.estimate(candidate).fits() and self._leaves_the_engine_room(config, candidate):
                    return self._with_largest_passes(config, candidate)
        # A budget below the longest row would save nothing, since that row goes alone.
        longest = math.ceil(config.context_length / config.actor.fsdp_config.ulysses_sequence_parallel_size)
        *_, leanest = self._with_offloads(config, True, max(BUDGETS[0], longest))
        return leanest

    def relative_work(self, plan: Config) -> float:
        budget, checkpointing = plan.value(UPDATE_BUDGETS[0]), plan.value(CHECKPOINTING["actor"])
        return self.workload.relative_work(plan, budget, checkpointing, self.shapes["actor"].is_packable)

    def sequences_in_flight(self, config: Config) -> float:
        """On one replica."""
        replicas = self.hardware.devices / config.rollout.tensor_model_parallel_size
        return max(1, min(config.rollout.max_num_seqs, config.data.train_batch_size * config.rollout.n / replicas))

    def with_devices(self, devices: int) -> "Planner":
        return replace(self, hardware=replace(self.hardware, devices=devices))

    def _updates_by_speed(self, config: Config) -> list[tuple[bool, int]]:
        """Whether to checkpoint, and the token budget."""
        own_budget, own_checkpointing = config.value(UPDATE_BUDGETS[0]), config.value(CHECKPOINTING["actor"])
        useful = max(AMPLE_BUDGET, math.ceil(self.workload.group_tokens(config)))
        ample_work, least_work = (self.workload.relative_work(config, size, False) for size in (AMPLE_BUDGET, useful))
        if ample_work < WORTH_MORE_THAN_AMPLE * least_work:
            useful = AMPLE_BUDGET
        budgets = [budget for smaller, budget in zip([0, *BUDGETS], BUDGETS, strict=False) if smaller < useful]

        def work(choice: tuple[bool, int]) -> tuple[float, bool]:
            checkpointing = choice[0] if own_checkpointing is None else own_checkpointing
            is_packable = self.shapes["actor"].is_packable
            return self.workload.relative_work(config, own_budget or choice[1], checkpointing, is_packable), choice[0]

        return sorted(((flag, budget) for flag in (False, True) for budget in reversed(budgets)), key=work)

    def _with_offloads(self, config: Config, checkpointing: bool, budget: int) -> Iterator[Config]:
        """From the least offload to the most. Generation is most of a step, so its cache comes first."""
        passes = dict.fromkeys(CHECKPOINTING.values(), checkpointing) | dict.fromkeys(BUDGET_KEYS, budget)
        for level in range(len(OFFLOADS) + 1):
            # The worker may still offload what is left unset.
            candidate = filled(config, passes | {key: True for keys in OFFLOADS[:level] for key in keys})
            if not config.needs_engine or config.value(SHARE):
                yield candidate
                continue
            estimate = self.estimate(candidate)
            room, wanted = self._room_for_engine(candidate), estimate.engine_bytes(self.sequences_in_flight(config) / 2)
            if room >= min(wanted, 0.9 * (room + estimate.resident)) or level == len(OFFLOADS):
                yield candidate.with_values({SHARE: max(math.floor(100 * room / self.hardware.total) / 100, 0.05)})

    def _leaves_the_engine_room(self, config: Config, plan: Config) -> bool:
        """An engine that never sleeps gets only what training leaves, so training must not take nearly all."""
        if config.rollout.free_cache_engine or config.value(SHARE) or not config.needs_engine:
            return True
        wanted = self.estimate(plan).engine_bytes(self.sequences_in_flight(config) / 2)
        return self._room_for_engine(plan) >= min(wanted, self.hardware.memory / 3)

    def _room_for_engine(self, config: Config) -> float:
        """All that the resting models leave or, if the engine never sleeps, all that training leaves."""
        hardware, estimate = self.hardware, self.estimate(config)
        margin = min(ENGINE_MARGIN, SPARE_SHARE * hardware.memory)
        room = hardware.memory - hardware.taken - margin - estimate.resident
        if config.rollout.free_cache_engine:
            return room
        training = max(
            sum(parts.values()) - parts["engine"] for parts in estimate.phases().values() if "engine" in parts
        )
        return min(room, (1 - SPARE_SHARE) * hardware.memory - training)

    def _with_largest_passes(self, config: Config, plan: Config) -> Config:
        """A pass without gradients keeps no activations, so it can be far larger than an update's."""
        unset = [key for key in PASS_BUDGETS if config.value(key) is None]
        larger = (plan.with_values(dict.fromkeys(unset, budget)) for budget in reversed(BUDGETS))
        return next((candidate for candidate in larger if self.estimate(candidate).fits()), plan)


def filled(config: Config, values: dict[str, Any]) -> Config:
    """With those of the values that it leaves unset."""
    return config.with_values({key: value for key, value in values.items() if config.value(key) is None})
