"""Find mistakes that show only when several settings are read together."""

import math
from collections.abc import Iterator

from config.checks import centering, distillation, environments, library_tasks, rewards, teachers
from config.checks.servers import server_problems
from config.checks.workspace import workspace_conflicts
from config.errors import UserError
from config.schema import (
    ACTOR,
    EXPERT_PARALLEL,
    FSDP_SECTIONS,
    JUDGE,
    MODE,
    MODEL,
    REWARD_MODEL,
    ROLLOUT,
    ULYSSES,
    Config,
)
from config.schema.rejection import rejection_rules


def conflicts(config: Config) -> Iterator[str]:
    """Yield each required setting that is missing, and each combination that cannot work."""
    yield from environments.in_each_environment(config, _conflicts_of_one)
    yield from environments.conflicts(config)


def _conflicts_of_one(config: Config) -> Iterator[str]:
    yield from environments.idle_problems(config)
    trainer, replays = config.trainer, bool(config.trainer.replay_episodes)
    if replays and trainer.val_only:
        yield (
            "trainer.replay_episodes trains without an engine, and trainer.val_only needs one. Set "
            "one of them."
        )
    needs_no_training_rows = replays or not (config.trains or config.data.val_fraction)
    if not (config.data.train_files or needs_no_training_rows):
        yield (
            "data.train_files is not set. Name a training file, or build one with `python -m "
            "trainer.prepare`."
        )
    if not config.model.path:
        yield (
            f"{'model' if config.supervised else MODEL}.path is not set. Name a model on the hub, "
            "or its folder."
        )
    if config.reward.reward_model.enable and not config.reward.reward_model.model_path:
        yield (
            f"{REWARD_MODEL}.model_path is not set. Name a sequence classifier on the hub, or its "
            "folder. With a url, only its tokenizer and its config are read."
        )
    if config.reward.reward_model.enable:
        yield from server_problems(REWARD_MODEL, config.reward.reward_model)
    yield from rewards.conflicts(config)
    yield from distillation.conflicts(config)
    yield from teachers.conflicts(config)
    yield from centering.conflicts(config)
    yield from _agent_conflicts(config)
    yield from workspace_conflicts(config)
    yield from library_tasks.conflicts(config)
    yield from _weight_conflicts(config)
    if (config.data.min_pixels or 0) > (config.data.max_pixels or math.inf):
        yield "data.min_pixels is above data.max_pixels. Lower it."
    batch_size = config.data.train_batch_size
    if config.preference.reads_labels and batch_size < 2:
        yield (
            "KTO estimates its KL by giving each prompt another's reply. Set "
            "data.train_batch_size to 2 or more."
        )
    for role, update in ((ACTOR, config.actor), ("critic", config.critic)):
        key = f"{role}.ppo_mini_batch_size"
        if key in config.given and (update.ppo_mini_batch_size or 0) > batch_size:
            yield (
                f"{key} is {update.ppo_mini_batch_size} prompts (global), more than the "
                f"{batch_size} prompts (global) of data.train_batch_size. Lower the first or raise "
                "the second."
            )
        if len(update.optim.betas) != 2:
            yield f"{role}.optim.betas must be two numbers, such as [0.9,0.999]."
    yield from worker_conflicts(config)
    if not config.supervised and config.context_length <= config.data.max_prompt_length:
        yield (
            f"{ROLLOUT}.max_model_len is {config.context_length} tokens, which leaves no tokens "
            f"for a response after the {config.data.max_prompt_length} tokens of "
            "data.max_prompt_length. Raise it."
        )
    if config.data.val_fraction and config.data.val_files:
        yield "data.val_fraction and data.val_files both give validation rows. Set one of them."
    validates = config.validates or config.membership.any_validates
    if trainer.val_only and not validates:
        yield "There is nothing to validate on. Set data.val_files or data.val_fraction."
    is_drawn = config.membership.share.fraction > 0
    if (section := config.algorithm.filter_key) and config.rollout.n < 2 and is_drawn:
        yield f"{section} compares a prompt's responses. Set {ROLLOUT}.n to 2 or more sequences."
    limits = config.reward.reward_kwargs
    overlong = limits.overlong_buffer_cfg
    if overlong.enable and not 0 < overlong.len <= limits.max_resp_len:
        yield (
            f"overlong_buffer_cfg.len is {overlong.len} tokens. It must be from "
            f"1 to the {limits.max_resp_len} tokens of max_resp_len."
        )
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield (
            "trainer.resume_mode=resume_path needs trainer.resume_from_path, a folder named "
            "global_step_<N>."
        )
    if trainer.best_metric and (trainer.test_freq <= 0 or not validates):
        yield (
            "trainer.best_metric needs validation. Set trainer.test_freq, and data.val_files or "
            "data.val_fraction."
        )
    profiler = config.global_profiler
    if profiler.steps and profiler.tool not in (None, "torch"):
        yield (
            f"global_profiler.tool asks for {profiler.tool}, which Tandem does not offer. Use "
            "torch."
        )
    try:
        rejection_rules(config.correction)
    except UserError as error:
        yield from error.problems


def worker_conflicts(config: Config) -> Iterator[str]:
    """Yield what is wrong with the way that the models and the engines lie on the devices."""
    yield from _expert_conflicts(config)
    yield from _four_bit_conflicts(config)
    if config.trainer.launcher == "local":
        yield from _local_conflicts(config)
    elif devices := config.trainer.n_gpus_per_node:
        yield from layout_problems(config, devices * config.trainer.nnodes)
    yield from _mode_conflicts(config)


def layout_problems(config: Config, devices: int) -> Iterator[str]:
    """Yield each parallel size that the user set and that does not divide the devices."""
    keys = [] if config.has_separate_engines else [f"{ROLLOUT}.tensor_model_parallel_size"]
    for section in FSDP_SECTIONS:
        keys += [f"{section}.{ULYSSES}", f"{section}.fsdp_size"]
    for key in keys:
        size = config.value(key)
        shards_over_all = key.endswith("fsdp_size") and not 0 < size < devices
        if key in config.given and not shards_over_all and devices % size:
            yield (
                f"{config.given[key]}={size} does not divide the {devices} devices of "
                "trainer.n_gpus_per_node x trainer.nnodes. Choose a divisor."
            )
    for section in FSDP_SECTIONS:
        fsdp, key = config.value(section), f"{section}.{EXPERT_PARALLEL}"
        if (shards := fsdp.shard_ranks(devices)) % fsdp.expert_ranks:
            is_reported = (
                key not in config.given and shards == config.actor.fsdp_config.shard_ranks(devices)
            )
            if not is_reported:
                yield (
                    f"{config.given.get(key, key)}={fsdp.expert_ranks} does not divide the "
                    f"{shards} device(s) that share one copy of the model. Choose a divisor."
                )


def _expert_conflicts(config: Config) -> Iterator[str]:
    """Check the settings for mixtures of experts, as far as that needs no model."""
    rollout, mode = config.rollout, config.actor.router_replay.mode
    if rollout.expert_parallel_size not in (1, rollout.tensor_model_parallel_size):
        yield (
            f"{ROLLOUT}.expert_parallel_size={rollout.expert_parallel_size} must be 1 or the size "
            "of a replica, among whose devices vLLM divides the experts. Set "
            f"{ROLLOUT}.tensor_model_parallel_size to the same."
        )
    if mode == "R2" and config.correction.bypass_mode:
        yield (
            "router_replay.mode=R2 takes the experts from the old log-probs, which bypass mode "
            "skips. Use R3."
        )


def _four_bit_conflicts(config: Config) -> Iterator[str]:
    for section in () if config.trainer.val_only else (MODEL, "critic.model"):
        model, key = config.value(section), f"{section}.load_in_4bit"
        if model.load_in_4bit and not model.uses_lora:
            written = config.given.get(key, key)
            rank = written.replace("load_in_4bit", "lora_rank")
            yield (
                f"{written}=true freezes the weights, so only an adapter can learn. Set {rank}=16, "
                "or remove the key."
            )


def _mode_conflicts(config: Config) -> Iterator[str]:
    rollout, size = config.rollout, config.rollout.tensor_model_parallel_size
    per_node = rollout.n_gpus_per_node or 1
    if config.trainer.v1.trainer_mode != "separate_async":
        if rollout.nnodes:
            key = config.given[f"{ROLLOUT}.nnodes"]
            yield (
                f"{key} asks for devices that only generate. Set {MODE}=separate_async, or remove "
                "it."
            )
    elif config.trainer.launcher == "local":
        yield (
            f"{MODE}=separate_async needs a process for each side, and trainer.launcher=local has "
            "only the driver's. Use colocate_async, or trainer.launcher=ray."
        )
    elif not rollout.nnodes:
        yield (
            f"{MODE}=separate_async needs devices that only generate. Set {ROLLOUT}.nnodes to 1 or "
            "more."
        )
    elif config.trainer.device == "cuda" and not config.trainer.n_gpus_per_node:
        yield (
            f"{MODE}=separate_async divides the GPUs, so the trainer cannot take all that it "
            f"finds. Set trainer.n_gpus_per_node and {ROLLOUT}.n_gpus_per_node."
        )
    elif rollout.devices % size or (per_node % size and size % per_node):
        yield (
            f"{ROLLOUT}.tensor_model_parallel_size={size} does not divide the {rollout.devices} "
            f"device(s) of {ROLLOUT}.n_gpus_per_node x {ROLLOUT}.nnodes into replicas within a "
            "node or of whole nodes. Choose a divisor."
        )


def _local_conflicts(config: Config) -> Iterator[str]:
    counts = ["trainer.nnodes", "trainer.n_gpus_per_node", f"{ROLLOUT}.tensor_model_parallel_size"]
    counts += [
        f"{section}.{name}" for section in FSDP_SECTIONS for name in (ULYSSES, EXPERT_PARALLEL)
    ]
    for key in counts:
        if key in config.given and (config.value(key) or 1) > 1:
            yield (
                f"{config.given[key]}={config.value(key)} needs several devices, and each device "
                "needs a process of its own. trainer.launcher=local has only the driver's. Set it "
                "to 1, or use trainer.launcher=ray."
            )


def _weight_conflicts(config: Config) -> Iterator[str]:
    """Check the weights of data sets and of rewards, and what excludes them."""
    data, reward = config.data, config.reward
    weighted = {
        "data.train_weights": "data.train_files",
        "reward.weights": "reward.functions",
        f"{JUDGE}.rubric_weights": f"{JUDGE}.rubric",
    }
    for key, listed in weighted.items():
        weights, count = config.value(key), len(config.value(listed))
        if weights and len(weights) != count:
            yield (
                f"{key} has {len(weights)} weight(s) for the {count} entries of {listed}. Give one "
                "for each."
            )
        if not all(map(math.isfinite, weights)):
            yield f"{key} must be finite."
    if data.train_weights and (data.sampler.class_path or data.custom_cls.path):
        yield (
            "data.train_weights cannot apply beside data.sampler or data.custom_cls. Let your "
            "class mix the rows."
        )
    if data.sampler.class_path and not data.sampler.class_name:
        yield "data.sampler.class_name is not set. Name the class in data.sampler.class_path."
    if reward.functions and reward.custom_reward_function.path:
        yield (
            "custom_reward_function.path and reward.functions both name rewards. List them all in "
            "reward.functions."
        )
    for entry in reward.functions:
        if not entry.rpartition(":")[0]:
            yield f"reward.functions: {entry} names no function. Write it as {entry}:name."


def _agent_conflicts(config: Config) -> Iterator[str]:
    rollout, agent, key = config.rollout, config.rollout.agent, f"{ROLLOUT}.agent"
    if rollout.has_agents and not (rollout.has_tools or agent.is_custom):
        yield (
            f"The tool loop has no tools. Set {ROLLOUT}.multi_turn.function_tool_path or "
            ".tool_config_path."
        )
    if rollout.has_agents and rollout.ignore_eos:
        yield f"With {ROLLOUT}.ignore_eos=true, the model's first turn never ends. Turn it off."
    chosen = [name for name in ("command", "path", "openenv_url") if getattr(agent, name)]
    if len(chosen) > 1:
        yield f"{key}.{' and .'.join(chosen)} each name an agent. Set one of them."
    elif chosen and not agent.path and rollout.has_tools:
        yield f"{key}.{chosen[0]} brings its own tools. Remove those of {ROLLOUT}.multi_turn."
