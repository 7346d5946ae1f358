"""Mistakes that show only when settings are read together."""

from collections.abc import Iterator

from config.errors import UserError
from config.rejection import rejection_rules
from config.schema import ACTOR, MODEL, ROLLOUT, Config


def conflicts(config: Config) -> Iterator[str]:
    if not config.data.train_files and not (config.trainer.val_only and config.data.val_files):
        yield "data.train_files is not set. Name a training file; `python -m trainer.prepare` makes some."
    if not config.model.path:
        yield f"{MODEL}.path is not set. Name a model on the hub, or its folder."
    batch = config.data.train_batch_size
    for role, update in ((ACTOR, config.actor), ("critic", config.critic)):
        key = f"{role}.ppo_mini_batch_size"
        if key in config.given and (update.ppo_mini_batch_size or 0) > batch:
            yield (
                f"{key} is {update.ppo_mini_batch_size} prompts (global), more than the {batch} prompts "
                "(global) of data.train_batch_size. Lower the first or raise the second."
            )
        if len(update.optim.betas) != 2:
            yield f"{role}.optim.betas must be two numbers, such as [0.9,0.999]."
    devices, parallel = config.trainer.n_gpus_per_node, config.rollout.tensor_model_parallel_size
    if devices and devices * config.trainer.nnodes % parallel:
        yield (
            f"{ROLLOUT}.tensor_model_parallel_size={parallel} does not divide the {devices * config.trainer.nnodes} "
            "devices of trainer.n_gpus_per_node x trainer.nnodes. Choose a divisor."
        )
    if config.context_length <= config.data.max_prompt_length:
        yield (
            f"{ROLLOUT}.max_model_len is {config.context_length} tokens, which leaves no room for a response after "
            f"the {config.data.max_prompt_length} tokens of data.max_prompt_length. Raise it."
        )
    if config.data.val_fraction and config.data.val_files:
        yield "data.val_fraction and data.val_files both give validation rows. Set one of them."
    if config.trainer.val_only and not (config.data.val_files or config.data.val_fraction):
        yield "trainer.val_only has nothing to validate on. Set data.val_files or data.val_fraction."
    if config.algorithm.filter_groups.enable and config.rollout.n < 2:
        yield f"algorithm.filter_groups compares a prompt's responses. Set {ROLLOUT}.n to 2 or more sequences."
    limits = config.reward.reward_kwargs
    if limits.overlong_buffer_cfg.enable and not 0 < limits.overlong_buffer_cfg.len <= limits.max_resp_len:
        yield (
            f"overlong_buffer_cfg.len is {limits.overlong_buffer_cfg.len} tokens. It must be from 1 to the "
            f"{limits.max_resp_len} tokens of max_resp_len."
        )
    trainer = config.trainer
    if trainer.resume_mode == "resume_path" and not trainer.resume_from_path:
        yield "trainer.resume_mode=resume_path needs trainer.resume_from_path, a folder named global_step_<N>."
    if trainer.best_metric and (trainer.test_freq <= 0 or not (config.data.val_files or config.data.val_fraction)):
        yield "trainer.best_metric needs validation. Set trainer.test_freq, and data.val_files or data.val_fraction."
    profiler = config.global_profiler
    if profiler.steps and profiler.tool not in (None, "torch"):
        yield f"global_profiler.tool asks for {profiler.tool}, which Tandem does not offer. Use torch."
    try:
        rejection_rules(config.correction)
    except UserError as error:
        yield from error.problems
