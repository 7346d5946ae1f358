"""Find settings that need less memory than those that have just run out of it.

None of them changes the gradient.
"""

from collections.abc import Container
from typing import Any

from config.schema import ROLLOUT, Config
from rollout.engines.settings import DEFAULT_GPU_MEMORY_UTILIZATION
from single_controller.base.errors import WorkerError
from trainer.memory.advice import as_overrides
from trainer.memory.budgets import PlannedPass, token_budget_key
from trainer.memory.plan import GPU_MEMORY_UTILIZATION
from workers.roles import Roles, loaded_roles

MODEL_PHASES = ("forward", "forward_backward", "optim_step")
ENGINE_PHASES = ("start_engine", "sync_weights", "generate")
UTILIZATION_STEP, LOWEST_UTILIZATION, FEWEST_BATCHED_TOKENS = 0.1, 0.1, 512


class OutOfMemoryError(WorkerError):
    """A failed allocation, with the config that ran into it and any changes that need less."""

    def __init__(
        self, error: WorkerError, config: Config, roles: Roles, last: PlannedPass | None
    ) -> None:
        self.config = config
        self.changes = _leaner_settings(error.phase, config, roles, last)
        if self.changes:
            advice = f"These settings need less memory: {as_overrides(self.changes)}"
        else:
            advice = (
                "No setting is left that needs less memory and trains the same: one sequence or "
                "the model itself is too large, or another job holds the memory. `python -m "
                "trainer.doctor --gpu-memory GIB` says what would fit."
            )
        super().__init__(f"{error}\n{advice}", error.rank, error.phase, error.fault)


def _leaner_settings(
    phase: str, config: Config, roles: Roles, last: PlannedPass | None
) -> dict[str, Any]:
    if last and phase in MODEL_PHASES:
        leaner = _leaner_update if last.is_update else _leaner_forward
        return leaner(last, config, roles)
    if phase in ENGINE_PHASES and config.needs_engine:
        meets_models = config.has_colocated_engines and phase != "start_engine"
        return _smaller_engine(phase, config) | _offloads(config, roles if meets_models else {})
    if phase in ("send_weights", "load_models", "load_checkpoint"):
        return _offloads(config, roles, engine=phase != "send_weights")
    return {}


def _leaner_forward(last: PlannedPass, config: Config, roles: Roles) -> dict[str, Any]:
    role = roles[last.model]
    loaded = roles[role.shares_weights_of or last.model]
    offloads = _offloads(config, roles, [f"{loaded.keys.fsdp}.param_offload"], engine=True)
    return _smaller_budget(role.keys.forward, config, last) | offloads


def _leaner_update(last: PlannedPass, config: Config, roles: Roles) -> dict[str, Any]:
    keys = roles[last.model].keys
    checkpointing = config.value(keys.gradient_checkpointing)
    if checkpointing is False or (checkpointing is None and config.trainer.device != "cuda"):
        return {keys.gradient_checkpointing: True}
    guests = [role.keys for role in roles.values() if role.runs_within == last.model]
    in_use = [f"{running.fsdp}.param_offload" for running in (keys, *guests)]
    offloads = _offloads(config, roles, [*in_use, f"{keys.fsdp}.optimizer_offload"], engine=True)
    return _smaller_budget(keys.update, config, last) | offloads


def _smaller_budget(prefix: str, config: Config, last: PlannedPass) -> dict[str, Any]:
    """Halve what was really used.

    That does not help where the largest micro-batch was a single row.
    """
    key = token_budget_key(prefix)
    used = min(config.value(key) or last.largest, last.largest)
    return {key: max(1, used // 2)} if last.largest > last.longest_row else {}


def _offloads(
    config: Config, roles: Roles, in_use: Container[str] = (), engine: bool = False
) -> dict[str, Any]:
    """Offload all that is idle on the GPU in this phase.

    With `engine`, that includes an engine that stays awake.
    """
    if config.trainer.device != "cuda":
        return {}
    on_device = [role for role in loaded_roles(roles).values() if not role.fsdp.offload_policy]
    keys = [f"{role.keys.fsdp}.param_offload" for role in on_device]
    keys += [f"{role.keys.fsdp}.optimizer_offload" for role in on_device if role.training]
    if engine and config.has_colocated_engines:
        keys.append(f"{ROLLOUT}.free_cache_engine")
    return {key: True for key in keys if key not in in_use and not config.value(key)}


def _smaller_engine(phase: str, config: Config) -> dict[str, Any]:
    rollout, changes = config.rollout, dict[str, Any]()
    current = rollout.gpu_memory_utilization or DEFAULT_GPU_MEMORY_UTILIZATION
    utilization = round(current - UTILIZATION_STEP, 2)
    if config.trainer.device == "cuda" and utilization >= LOWEST_UTILIZATION:
        changes[GPU_MEMORY_UTILIZATION] = utilization
    if phase == "sync_weights":
        return changes
    if (
        in_flight := min(
            rollout.max_num_seqs, config.mode.groups_in_flight * config.widest.rollout.n
        )
    ) > 1:
        changes[f"{ROLLOUT}.max_num_seqs"] = in_flight // 2
    if changes and rollout.max_num_batched_tokens >= 2 * FEWEST_BATCHED_TOKENS:
        changes[f"{ROLLOUT}.max_num_batched_tokens"] = rollout.max_num_batched_tokens // 2
    return changes
