"""Choose the fastest values that fit in memory for the settings that the user left unset.

These are expert parallelism, the token budgets, gradient checkpointing, offload and
`gpu_memory_utilization`. A plan is a `Config` with them filled in.
"""

import bisect
import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

from config.schema import ACTOR, ACTOR_ROLE, EXPERT_PARALLEL, ROLLOUT, Config
from trainer.memory.budgets import token_budget_key
from trainer.memory.estimate import (
    HEADROOM,
    Estimate,
    Hardware,
    has_awake_engine,
    total_bytes,
)
from trainer.memory.shape import Shape
from trainer.memory.workload import Traffic, Workload, sequence_ranks
from workers.roles import Roles, loaded_roles, trained_roles
from workers.runtime.device import GIB

GPU_MEMORY_UTILIZATION = f"{ROLLOUT}.gpu_memory_utilization"
TOKEN_BUDGETS = [1024, 2048, 3072, 4096, 6144, 8192, 12288, 16384, 24576, 32768, 49152, 65536]
# Token budgets above the ample one balance worse. They pay only if repeated prompts or traffic cost
# this factor.
AMPLE_TOKENS, WORTH_MORE_THAN_AMPLE = 16384, 1.1
# Generation needs this outside `gpu_memory_utilization`, for incoming weights and communication
# buffers.
ENGINE_MARGIN = 3 * GIB


class PlannedKeys:
    """The keys that a plan for these roles may set. In each list, the actor's comes first."""

    def __init__(self, roles: Roles) -> None:
        trained = [role.keys for role in trained_roles(roles).values()]
        others = {role.keys.fsdp for role in loaded_roles(roles).values() if not role.training}
        self.expert_parallel = {
            name: f"{role.keys.fsdp}.{EXPERT_PARALLEL}"
            for name, role in loaded_roles(roles).items()
            if not role.runs_within
        }
        self.checkpointing = [keys.gradient_checkpointing for keys in trained]
        self.update_budgets = [token_budget_key(keys.update) for keys in trained]
        self.forward_budgets = [
            token_budget_key(role.keys.forward) for role in roles.values() if not role.runs_within
        ]
        self.token_budgets = self.update_budgets + self.forward_budgets
        self.offload_levels = [
            [f"{section}.param_offload" for section in sorted(others)],
            [f"{keys.fsdp}.optimizer_offload" for keys in trained],
            [f"{keys.fsdp}.param_offload" for keys in trained],
        ]
        """The planner turns these on level by level, until the launch fits."""
        self.offloads = [key for level in self.offload_levels for key in level]
        self.every = [
            *self.expert_parallel.values(),
            *self.checkpointing,
            *self.token_budgets,
            *self.offloads,
            GPU_MEMORY_UTILIZATION,
        ]


@dataclass(frozen=True)
class Planner:
    """A planner of memory settings for an algorithm's models on this hardware."""

    declare_roles: Callable[[Config], Roles]
    """It is asked again for each plan, since a role holds the settings that are planned."""
    shapes: dict[str, Shape]
    hardware: Hardware
    workload: Workload = Workload()

    def keys(self, config: Config) -> PlannedKeys:
        return PlannedKeys(self.declare_roles(config))

    def estimate(self, config: Config) -> Estimate:
        return Estimate(config, self.declare_roles(config), self.shapes, self.hardware)

    def fastest(self, config: Config) -> Config:
        """Return the fastest plan that leaves a tenth of the GPU free, or else the leanest."""
        config = self._with_expert_parallel_sizes(config)
        for checkpointing, budget in self._updates_by_speed(config):
            for candidate in self._with_offloads(config, checkpointing, budget):
                estimate = self.estimate(candidate)
                if estimate.fits() and self._engine_has_enough(config, estimate):
                    return self._with_largest_forward_budgets(config, candidate)
        # A budget below the longest row would save nothing, since that row runs alone.
        longest = math.ceil(config.context_length / sequence_ranks(config))
        *_, smallest = self._with_offloads(config, True, max(TOKEN_BUDGETS[0], longest))
        return smallest

    def relative_work(self, plan: Config) -> float:
        """Return the work of the actor's update, relative to computing each token once."""
        budget = plan.value(f"{ACTOR}.ppo_max_token_len_per_gpu")
        checkpointing = bool(plan.model.enable_gradient_checkpointing)
        return self.workload.relative_work(
            plan, budget, checkpointing, self.shapes[ACTOR_ROLE].is_packable, self._traffic(plan)
        )

    def sequences_in_flight(self, config: Config) -> float:
        """Return how many sequences one engine replica generates at a time."""
        replicas = self.engine_devices(config) / config.rollout.tensor_model_parallel_size
        sequences = config.mode.groups_in_flight * config.widest.rollout.n / replicas
        return max(1, min(config.rollout.max_num_seqs, sequences))

    def engine_devices(self, config: Config) -> int:
        return config.rollout.devices if config.has_separate_engines else self.hardware.devices

    def most_sequences(self, plan: Config) -> int:
        """Return `max_num_seqs`, lowered to the recurrent states that fit, as vLLM demands."""
        estimate = self.estimate(plan)
        cache_bytes = estimate.cached_sequences * estimate.sequence_bytes
        states = cache_bytes // estimate.state_bytes if estimate.state_bytes else math.inf
        return int(max(1, min(plan.rollout.max_num_seqs, states)))

    def with_hardware(self, **changes: Any) -> "Planner":
        return replace(self, hardware=replace(self.hardware, **changes))

    def _traffic(self, config: Config) -> Traffic:
        if not (speed := self.hardware.speed):
            return Traffic()
        prompt, response, _ = self.workload.group(config)
        actor = self.estimate(config).models[ACTOR_ROLE]
        mini_batch_tokens = self.workload.mini_batch_tokens(config) / self.hardware.devices
        return Traffic(actor.traffic_tokens(prompt + response, speed), mini_batch_tokens)

    def _with_expert_parallel_sizes(self, config: Config) -> Config:
        """Give each mixture of experts the size at which a rank sends least.

        Its tokens stay within a node.
        """
        per_node = max(1, self.hardware.devices // config.trainer.nnodes)
        roles = self.declare_roles(config)
        for name, key in PlannedKeys(roles).expert_parallel.items():
            if not self.shapes[name].experts or config.value(key):
                continue
            # A model that runs within its micro-batches is divided in the same way.
            alike = [name, *(other for other, role in roles.items() if role.runs_within == name)]
            shards = roles[name].fsdp.shard_ranks(self.hardware.devices)
            largest = math.gcd(shards, per_node, *(self.shapes[other].experts for other in alike))
            sent = {
                size: self.estimate(config.with_values({key: size})).models[name].sent_bytes()
                for size in range(1, largest + 1)
                if largest % size == 0
            }
            config = config.with_values({key: min(sent, key=sent.__getitem__)})
        return config

    def _updates_by_speed(self, config: Config) -> list[tuple[bool, int]]:
        """Return the update's choices of (gradient checkpointing, token budget), fastest first."""
        is_packable = self.shapes[ACTOR_ROLE].is_packable
        traffic = self._traffic(config)
        hides_traffic = min(traffic.tokens, traffic.mini_batch_tokens)
        useful = math.ceil(max(AMPLE_TOKENS, self.workload.group_tokens(config), hides_traffic))
        ample_work, least_work = (
            self.workload.relative_work(config, size, False, True, traffic)
            for size in (AMPLE_TOKENS, useful)
        )
        if ample_work < WORTH_MORE_THAN_AMPLE * least_work:
            useful = AMPLE_TOKENS
        # The last is the first to reach `useful`.
        budgets = TOKEN_BUDGETS[: bisect.bisect_left(TOKEN_BUDGETS, useful) + 1]

        def work(choice: tuple[bool, int]) -> float:
            """Return the work with this choice, as far as the user's own values leave it open."""
            budget = config.actor.ppo_max_token_len_per_gpu or choice[1]
            given = config.model.enable_gradient_checkpointing
            checkpointing = choice[0] if given is None else given
            return self.workload.relative_work(config, budget, checkpointing, is_packable, traffic)

        # Among equals, the first has no gradient checkpointing and the largest token budget.
        return sorted(itertools.product((False, True), reversed(budgets)), key=work)

    def _with_offloads(self, config: Config, checkpointing: bool, budget: int) -> Iterator[Config]:
        """Yield plans from the least offload to the most.

        Generation is most of a step, so a plan is skipped if the engine needs the memory that more
        offload frees.
        """
        keys = self.keys(config)
        values = dict.fromkeys(keys.token_budgets, budget)
        values |= dict.fromkeys(keys.checkpointing, checkpointing)
        for level, offloads in enumerate([[], *keys.offload_levels]):
            # The worker may still offload what is left unset.
            values |= dict.fromkeys(offloads, True)
            candidate = with_defaults(config, values)
            if not config.needs_engine or config.value(GPU_MEMORY_UTILIZATION):
                yield candidate
                continue
            estimate = self.estimate(candidate)
            free = self._free_for_engine(config, estimate)
            wanted = min(self._wanted_by_engine(config, estimate), 0.9 * (free + estimate.resident))
            if config.has_separate_engines or free >= wanted or level == len(keys.offload_levels):
                fraction = math.floor(100 * free / self.hardware.total) / 100
                yield candidate.with_values({GPU_MEMORY_UTILIZATION: max(fraction, 0.05)})

    def _engine_has_enough(self, config: Config, estimate: Estimate) -> bool:
        """Return whether training leaves enough for an engine that never sleeps."""
        if not has_awake_engine(config) or config.value(GPU_MEMORY_UTILIZATION):
            return True
        wanted = min(self._wanted_by_engine(config, estimate), self.hardware.memory / 3)
        return self._free_for_engine(config, estimate) >= wanted

    def _wanted_by_engine(self, config: Config, estimate: Estimate) -> float:
        """Return its memory with half the sequences at full length, as most end far below that."""
        return estimate.engine_bytes(self.sequences_in_flight(config) / 2)

    def _free_for_engine(self, config: Config, estimate: Estimate) -> float:
        """Return what the idle models leave or, if the engine never sleeps, what training does."""
        available = self.hardware.memory - self.hardware.taken
        margin = min(ENGINE_MARGIN, HEADROOM * self.hardware.memory)
        if config.has_separate_engines:
            return available - max(margin, estimate.bucket_bytes + margin / 2)
        free = available - margin - estimate.resident
        if config.rollout.free_cache_engine:
            return free
        phases = [parts for parts in estimate.phases().values() if "engine" in parts]
        training = max(total_bytes(parts) - parts["engine"] for parts in phases)
        return min(free, (1 - HEADROOM) * self.hardware.memory - training)

    def _with_largest_forward_budgets(self, config: Config, plan: Config) -> Config:
        """Raise the forward passes' token budgets as far as they fit, as they keep nothing."""
        unset = [key for key in self.keys(config).forward_budgets if config.value(key) is None]
        larger = (
            plan.with_values(dict.fromkeys(unset, budget)) for budget in reversed(TOKEN_BUDGETS)
        )
        return next((candidate for candidate in larger if self.estimate(candidate).fits()), plan)


def with_defaults(config: Config, values: dict[str, Any]) -> Config:
    """Return the config with those of the values that it leaves unset."""
    return config.with_values({key: values[key] for key in values if config.value(key) is None})
