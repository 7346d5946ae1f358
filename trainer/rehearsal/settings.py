"""Make a config small enough for a rehearsal.

Each function returns the values to change, by key.
"""

import math
from pathlib import Path
from typing import Any

from config.schema import (
    ACTOR,
    ACTOR_ROLE,
    EXPERT_PARALLEL,
    FSDP_SECTIONS,
    REWARD_MODEL,
    ROLLOUT,
    ULYSSES,
    Config,
)
from config.schema.environments import WEIGHT, is_own_key, key_in
from rollout.models.tiny_model import TINY_EXPERTS
from trainer.algorithms.registry import algorithm_class
from trainer.cluster.engine_choice import needs_bf16_on_a_cpu
from trainer.episodes.environment import reward_role_names
from trainer.memory.plan import PlannedKeys
from trainer.rehearsal.hardware import RehearsalHardware
from trainer.storage.job_paths import OUTPUTS
from workers.roles import Role, Roles, trained_roles

PROMPTS, RESPONSE_TOKENS, STEPS = 4, 8, 2
OFFLINE_LOGGERS = ("wandb", "tensorboard", "file")
# It changes a random model so much that an engine with stale weights stands out.
LEARNING_RATE = 0.01


def stand_in(role: Role, folder: Path) -> dict[str, Any]:
    """Put the tiny model in `folder` in the role's place."""
    if not role.keys.model:
        return {role.keys.path: str(folder)}
    values: dict[str, Any] = {"path": str(folder), "override_config": {}}
    if role.model.uses_lora:  # Its layers and shapes were checked against the real model.
        values |= {
            "lora_adapter_path": None,
            "lora_rank": 4,
            "target_modules": "all-linear",
            "exclude_modules": [],
        }
        if names := role.model.target_parameters:  # The tiny model lacks most blocks.
            values["target_parameters"] = sorted({name.rpartition(".")[2] for name in names})
    return {f"{role.keys.model}.{key}": value for key, value in values.items()}


def _precision(config: Config, roles: Roles, hardware: RehearsalHardware) -> str:
    """Return the launch's precision, or the best one of a CPU that stands in for its GPUs."""
    precision = config.trainer.precision
    if hardware.device == config.trainer.device:
        return precision
    # Loss scaling is worth rehearsing, however slow fp16 is on a CPU.
    needs_bf16 = hardware.engine != "hf" and needs_bf16_on_a_cpu(roles[ACTOR_ROLE].architecture())
    return "fp16" if precision == "fp16" and not needs_bf16 else "auto"


def smaller(config: Config, roles: Roles, hardware: RehearsalHardware) -> dict[str, Any]:
    """Shrink the batches, lengths and parallelism to what the hardware at hand runs quickly."""
    trainer = config.trainer
    caps = {
        "data.train_batch_size": PROMPTS,
        "data.gen_batch_size": PROMPTS,
        "data.max_response_length": RESPONSE_TOKENS,
        "data.train_max_samples": 256,
        "data.val_max_samples": PROMPTS,
        f"{ROLLOUT}.n": 4,
        f"{ROLLOUT}.val_kwargs.n": 2,
        "reward.num_workers": 1,
    }
    changes: dict[str, Any] = {
        key: config.value(key) if 0 < (config.value(key) or 0) < cap else cap
        for key, cap in caps.items()
    }
    if config.data.train_weights:  # A small data set might lose all of its rows.
        del changes["data.train_max_samples"]
    if config.rollout.agent.is_custom:  # An agent's own prompt may need all of the context.
        changes["data.max_prompt_length"] = max(
            config.data.max_prompt_length, config.context_length - RESPONSE_TOKENS
        )
    changes["trainer.critic_warmup"] = min(trainer.critic_warmup, 1)
    for role in trained_roles(roles).values():
        changes[f"{role.keys.update}_mini_batch_size"] = PROMPTS // 2
        changes[f"{role.keys.update}_epochs"] = min(config.value(f"{role.keys.update}_epochs"), 2)
    changes |= dict.fromkeys(PlannedKeys(roles).token_budgets)
    if config.reward.reward_kwargs.overlong_buffer_cfg.enable:
        changes["reward.reward_kwargs.max_resp_len"] = RESPONSE_TOKENS
        changes["reward.reward_kwargs.overlong_buffer_cfg.len"] = RESPONSE_TOKENS // 2
    for section in FSDP_SECTIONS:
        for key in (f"{section}.{ULYSSES}", f"{section}.fsdp_size"):
            size = config.value(key)
            changes[key] = math.gcd(size, hardware.workers) if size > 0 else size
        if size := config.value(f"{section}.{EXPERT_PARALLEL}"):
            shards = max(changes[f"{section}.fsdp_size"], 0) or hardware.workers
            changes[f"{section}.{EXPERT_PARALLEL}"] = math.gcd(size, shards, TINY_EXPERTS)
    engine_devices = 1 if hardware.engine == "hf" else hardware.generating or hardware.workers
    parallel = math.gcd(config.rollout.tensor_model_parallel_size, engine_devices)
    expert_ranks = 1 if TINY_EXPERTS % parallel else config.rollout.expert_parallel_size
    if hardware.generating:
        changes |= {f"{ROLLOUT}.nnodes": 1, f"{ROLLOUT}.n_gpus_per_node": hardware.generating}
    changes |= algorithm_class(config).rehearsal_settings
    return changes | {
        "trainer.device": hardware.device,
        "trainer.nnodes": hardware.nodes,
        "trainer.n_gpus_per_node": hardware.workers_per_node,
        "trainer.precision": _precision(config, roles, hardware),
        "trainer.total_training_steps": STEPS,
        f"{ROLLOUT}.name": hardware.engine,
        f"{ROLLOUT}.tensor_model_parallel_size": parallel,
        f"{ROLLOUT}.{EXPERT_PARALLEL}": min(parallel, expert_ranks),
        f"{ROLLOUT}.quantization": None,  # A tiny model's matrices are smaller than a block of fp8.
        f"{ACTOR}.optim.lr": LEARNING_RATE,
        f"{ACTOR}.optim.lr_warmup_steps": 0 if config.actor.optim.lr_warmup_steps > 0 else -1,
        f"{ACTOR}.optim.lr_warmup_steps_ratio": 0.0,
        # A random model's rewards are all equal. It would fill no batch, and no row would get a
        # backward pass.
        "algorithm.filter_groups.enable": False,
        "algorithm.rollout_budget.enable": False,
        f"{ACTOR}.entropy_coeff": config.actor.entropy_coeff
        or (0.0 if config.supervised else 0.001),
    }


def smaller_environments(
    config: Config, roles: Roles, hardware: RehearsalHardware, folder: Path
) -> dict[str, Any]:
    """Shrink what each environment sets for itself, and name its tiny reward model in `folder`."""
    changes: dict[str, Any] = {}
    for name in config.environments:
        own = smaller(config.by_environment[name], roles, hardware)
        if role := reward_role_names(config).get(name):
            own[f"{REWARD_MODEL}.model_path"] = str(folder / role)
        changes |= {key_in(name, key): value for key, value in own.items() if is_own_key(key)}
    # Each is to have a turn in every step, whatever its weight.
    trained = [name for name in config.environments if config.by_environment[name].trains]
    changes |= {key_in(name, WEIGHT): 1.0 for name in trained}
    return changes | ({"data.train_batch_size": len(trained)} if len(trained) > PROMPTS else {})


def redirected(config: Config, roles: Roles, folder: Path) -> dict[str, Any]:
    """Write nothing outside the folder, and read nothing from an earlier run."""
    return {key: str(folder / key) for key in OUTPUTS if config.value(key)} | {
        "trainer.default_local_dir": str(folder / "run"),
        "trainer.logger": [name for name in config.trainer.logger if name in OFFLINE_LOGGERS],
        "trainer.total_epochs": STEPS + 1,
        "trainer.test_freq": STEPS,
        "trainer.save_freq": STEPS,
        "trainer.resume_mode": "auto",
        "trainer.resume_from_path": None,
        "trainer.replay_episodes": [],
        "trainer.max_restarts": 0,
        **{
            f"{role.keys.training}.checkpoint.{key}_contents": ["model", "optimizer"]
            for role in trained_roles(roles).values()
            for key in ("save", "load")
        },
    }
