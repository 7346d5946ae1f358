"""Mistakes that show only when settings are read together."""

from collections.abc import Iterator

from config.schema import ACTOR, MODEL, ROLLOUT, Config


def conflicts(config: Config) -> Iterator[str]:
    if not config.data.train_files:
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
