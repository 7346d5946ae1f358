"""Which models a launch needs, and how each is loaded."""

from collections.abc import Iterator

from config.schema import DISTILLATION, MODEL, REWARD_MODEL, Config, ModelConfig
from rollout.models.files import model_folder
from workers.models.sharded_model import ShardedModel
from workers.runtime.device import Device


def load_roles(config: Config, device: Device, with_critic: bool) -> Iterator[tuple[str, ShardedModel]]:
    """One after the other, so that each can be offloaded before the next one loads."""

    def policy(role: str, model: ModelConfig, key: str, frozen: bool) -> tuple[str, ShardedModel]:
        folder, temperature = model_folder(model.path, key), config.rollout.temperature
        return role, ShardedModel.policy(folder, model, device, temperature, config.fsdp_of(role), frozen, seed)

    seed, trains = config.trainer.seed, not config.trainer.val_only
    yield policy("actor", config.model, f"{MODEL}.path", frozen=False)
    if trains and config.needs_reference and not config.model.uses_lora:
        yield policy("ref", config.model, f"{MODEL}.path", frozen=True)
    if trains and (distillation := config.distillation):
        yield policy("teacher", config.teacher_model, f"{DISTILLATION}.teacher_path", not distillation.teacher_follows)
    if with_critic:
        folder = model_folder(config.critic.model.path, "critic.model.path")
        yield "critic", ShardedModel.critic(folder, config.critic.model, device, config.fsdp_of("critic"), seed)
    if (reward := config.reward.reward_model).enable:
        folder = model_folder(reward.model_path, f"{REWARD_MODEL}.model_path")
        yield "reward", ShardedModel.classifier(folder, reward.model, device, config.fsdp_of("reward"))
