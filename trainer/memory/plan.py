"""Choose the fastest values that fit in memory for the settings that the user left unset.

These are expert parallelism, the token budgets, gradient checkpointing, offload and
`gpu_memory_utilization`. A plan is a `Config` with them filled in.
"""

import bisect
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from config.schema import ACTOR_ROLE, EXPERT_PARALLEL, ROLLOUT, Config
from trainer.memory.budgets import forward_budget_keys, token_budget_keys
from trainer.memory.estimate import HEADROOM, Estimate, Hardware, ModelMemory, total_bytes
from trainer.memory.shape import Shape
from trainer.memory.workload import Traffic, Workload
from workers.roles import Roles, loaded_roles, trained_roles
from workers.runtime.device import GIB

GPU_MEMORY_UTILIZATION = f"{ROLLOUT}.gpu_memory_utilization"
BUDGETS = [1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152, 65536]
# Budgets above the ample one balance worse. They pay only if repeated prompts or traffic cost this
# factor.
AMPLE_BUDGET, WORTH_MORE_THAN_AMPLE = 16384, 1.1
# Generation needs this outside `gpu_memory_utilization`, for incoming weights and communication
# buffers.
ENGINE_MARGIN = 3 * GIB


@dataclass(frozen=True)
class Planner:
    """A planner of memory settings for an algorithm's models on this hardware."""

    declare_roles: Callable[[Config], Roles]
    """It is asked again for each plan, since a role holds the settings that are planned."""
    shapes: dict[str, Shape]
    hardware: Hardware
    workload: Workload = Workload()

    def estimate(self, config: Config) -> Estimate:
        return Estimate(config, self.declare_roles(config), self.shapes, self.hardware)

    def fastest(self, config: Config) -> Config:
        """Return the fastest plan that leaves a tenth of the GPU free or, if none does, the one
        that needs least."""
        config = self._with_expert_parallel_sizes(config)
        for checkpointing, budget in self._updates_by_speed(config):
            for candidate in self._with_offloads(config, checkpointing, budget):
                if self.estimate(candidate).fits() and self._engine_has_enough(config, candidate):
                    return self._with_largest_forward_budgets(config, candidate)
        # A budget below the longest row would save nothing, since that row runs alone.
        longest = math.ceil(
            config.context_length / config.actor.fsdp_config.ulysses_sequence_parallel_size
        )
        *_, smallest = self._with_offloads(config, True, max(BUDGETS[0], longest))
        return smallest

    def relative_work(self, plan: Config) -> float:
        """Return the work of the actor's update under a plan, relative to computing each token
        once."""
        budget, checkpointing = (
            plan.actor.ppo_max_token_len_per_gpu,
            plan.model.enable_gradient_checkpointing,
        )
        assert budget and checkpointing is not None, "a plan leaves neither unset"
        is_packable = self.shapes[ACTOR_ROLE].is_packable
        return self.workload.relative_work(
            plan, budget, checkpointing, is_packable, self._traffic(plan)
        )

    def slowdown_by_traffic(self, plan: Config) -> float:
        """Return how many times as long the actor's update takes as it would if sending took no
        time."""
        unhindered = replace(self, hardware=replace(self.hardware, speed=None))
        return self.relative_work(plan) / unhindered.relative_work(plan)

    def sequences_in_flight(self, config: Config) -> float:
        """Return how many sequences one engine replica generates at a time."""
        replicas = self.engine_devices(config) / config.rollout.tensor_model_parallel_size
        return max(
            1,
            min(
                config.rollout.max_num_seqs,
                config.mode.groups_in_flight * config.rollout.n / replicas,
            ),
        )

    def engine_devices(self, config: Config) -> int:
        return config.rollout.devices if config.has_separate_engines else self.hardware.devices

    def most_sequences(self, plan: Config) -> int:
        """Return `max_num_seqs`, lowered to the recurrent states that fit. vLLM refuses to start
        with more."""
        estimate = self.estimate(plan)
        cache_bytes = estimate.cached_sequences * estimate.sequence_bytes
        states = cache_bytes // estimate.state_bytes if estimate.state_bytes else math.inf
        return int(max(1, min(plan.rollout.max_num_seqs, states)))

    def with_devices(self, devices: int) -> "Planner":
        return replace(self, hardware=replace(self.hardware, devices=devices))

    def _memory_of(self, name: str, config: Config) -> ModelMemory:
        role = self.declare_roles(config)[name]
        return ModelMemory(role, self.shapes[name], config, self.hardware)

    def _traffic(self, config: Config) -> Traffic:
        if not (speed := self.hardware.speed):
            return Traffic()
        prompt, response, _ = self.workload.group(config)
        actor = self._memory_of(ACTOR_ROLE, config)
        mini_batch_tokens = self.workload.mini_batch_tokens(config) / self.hardware.devices
        return Traffic(actor.traffic_tokens(prompt + response, speed), mini_batch_tokens)

    def _with_expert_parallel_sizes(self, config: Config) -> Config:
        """Give each mixture of experts the size at which a rank sends least.

        Its tokens stay within a node.
        """
        per_node = max(1, self.hardware.devices // config.trainer.nnodes)
        roles = self.declare_roles(config)
        for name, key in expert_parallel_keys(roles).items():
            if not self.shapes[name].experts or config.value(key):
                continue
            # A model that runs within its micro-batches is divided in the same way.
            alike = [name, *(other for other, role in roles.items() if role.runs_within == name)]
            shards = roles[name].fsdp.shard_ranks(self.hardware.devices)
            largest = math.gcd(shards, per_node, *(self.shapes[other].experts for other in alike))
            sent = {
                size: self._memory_of(name, config.with_values({key: size})).sent_bytes()
                for size in range(1, largest + 1)
                if largest % size == 0
            }
            config = config.with_values({key: min(sent, key=sent.__getitem__)})
        return config

    def _updates_by_speed(self, config: Config) -> list[tuple[bool, int]]:
        """Return the choices of (gradient checkpointing, token budget) for the update, with the
        fastest first."""
        user_budget = config.actor.ppo_max_token_len_per_gpu
        user_checkpointing = config.model.enable_gradient_checkpointing
        is_packable, traffic = self.shapes[ACTOR_ROLE].is_packable, self._traffic(config)
        hides_traffic = min(traffic.tokens, traffic.mini_batch_tokens)
        useful = math.ceil(max(AMPLE_BUDGET, self.workload.group_tokens(config), hides_traffic))
        ample_work, least_work = (
            self.workload.relative_work(config, size, False, True, traffic)
            for size in (AMPLE_BUDGET, useful)
        )
        if ample_work < WORTH_MORE_THAN_AMPLE * least_work:
            useful = AMPLE_BUDGET
        # The last is the first to reach `useful`.
        budgets = BUDGETS[: bisect.bisect_left(BUDGETS, useful) + 1]

        def work(choice: tuple[bool, int]) -> tuple[float, bool]:
            flag, budget = choice
            checkpointing = flag if user_checkpointing is None else user_checkpointing
            return self.workload.relative_work(
                config, user_budget or budget, checkpointing, is_packable, traffic
            ), flag

        return sorted(
            ((flag, budget) for flag in (False, True) for budget in reversed(budgets)), key=work
        )

    def _with_offloads(self, config: Config, checkpointing: bool, budget: int) -> Iterator[Config]:
        """Yield plans from the least offload to the most.

        Generation is most of a step, so a plan is skipped if the engine needs the memory that more
        offload frees.
        """
        roles = self.declare_roles(config)
        values = dict.fromkeys(token_budget_keys(roles), budget)
        values |= dict.fromkeys(checkpointing_keys(roles), checkpointing)
        levels = offload_levels(roles)
        for level, offloads in enumerate([[], *levels]):
            # The worker may still offload what is left unset.
            values |= dict.fromkeys(offloads, True)
            candidate = with_defaults(config, values)
            if not config.needs_engine or config.value(GPU_MEMORY_UTILIZATION):
                yield candidate
                continue
            estimate = self.estimate(candidate)
            free = self._free_for_engine(candidate)
            wanted = estimate.engine_bytes(self.sequences_in_flight(config) / 2)
            has_enough = config.has_separate_engines or free >= min(
                wanted, 0.9 * (free + estimate.resident)
            )
            if has_enough or level == len(levels):
                yield candidate.with_values(
                    {
                        GPU_MEMORY_UTILIZATION: max(
                            math.floor(100 * free / self.hardware.total) / 100, 0.05
                        )
                    }
                )

    def _engine_has_enough(self, config: Config, plan: Config) -> bool:
        """Return whether there is enough for an engine that never sleeps, which gets only what
        training leaves."""
        if (
            config.rollout.free_cache_engine
            or config.value(GPU_MEMORY_UTILIZATION)
            or not config.has_colocated_engines
        ):
            return True
        wanted = self.estimate(plan).engine_bytes(self.sequences_in_flight(config) / 2)
        return self._free_for_engine(plan) >= min(wanted, self.hardware.memory / 3)

    def _free_for_engine(self, config: Config) -> float:
        """Return the bytes that the idle models leave or, if the engine never sleeps, those that
        training leaves."""
        hardware, estimate = self.hardware, self.estimate(config)
        margin = min(ENGINE_MARGIN, HEADROOM * hardware.memory)
        if config.has_separate_engines:
            return (
                hardware.memory - hardware.taken - max(margin, estimate.bucket_bytes + margin / 2)
            )
        free = hardware.memory - hardware.taken - margin - estimate.resident
        if config.rollout.free_cache_engine:
            return free
        phases = estimate.phases().values()
        training = max(
            total_bytes(parts) - parts["engine"] for parts in phases if "engine" in parts
        )
        return min(free, (1 - HEADROOM) * hardware.memory - training)

    def _with_largest_forward_budgets(self, config: Config, plan: Config) -> Config:
        """Raise the budgets of the forward passes without gradients, which keep no activations, as
        far as they fit."""
        keys = forward_budget_keys(self.declare_roles(config))
        unset = [key for key in keys if config.value(key) is None]
        larger = (plan.with_values(dict.fromkeys(unset, budget)) for budget in reversed(BUDGETS))
        return next((candidate for candidate in larger if self.estimate(candidate).fits()), plan)


def expert_parallel_keys(roles: Roles) -> dict[str, str]:
    """Return the key of each role that has an expert-parallel size of its own."""
    return {
        name: f"{role.keys.fsdp}.{EXPERT_PARALLEL}"
        for name, role in loaded_roles(roles).items()
        if not role.runs_within
    }


def checkpointing_keys(roles: Roles) -> list[str]:
    return [role.keys.gradient_checkpointing for role in trained_roles(roles).values()]


def offload_levels(roles: Roles) -> list[list[str]]:
    """Return the keys that the planner turns on level by level, until the launch fits."""
    trained = [role.keys.fsdp for role in trained_roles(roles).values()]
    others = {role.keys.fsdp for role in loaded_roles(roles).values() if not role.training}
    return [
        [f"{section}.param_offload" for section in sorted(others)],
        [f"{section}.optimizer_offload" for section in trained],
        [f"{section}.param_offload" for section in trained],
    ]


def offload_keys(roles: Roles) -> list[str]:
    return [key for keys in offload_levels(roles) for key in keys]


def planned_keys(roles: Roles) -> list[str]:
    """Return every key that a plan for these roles may set."""
    return [
        *expert_parallel_keys(roles).values(),
        *checkpointing_keys(roles),
        *token_budget_keys(roles),
        *offload_keys(roles),
        GPU_MEMORY_UTILIZATION,
    ]


def with_defaults(config: Config, values: dict[str, Any]) -> Config:
    """Return the config with those of the values that it leaves unset."""
    return config.with_values(
        {key: value for key, value in values.items() if config.value(key) is None}
    )
