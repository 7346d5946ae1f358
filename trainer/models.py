"""The models that a launch line names."""

from pathlib import Path
from typing import Any, NamedTuple

from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from config.schema import DISTILLATION, MODEL, REWARD_MODEL, Config, ModelConfig
from rollout.models.files import model_folder
from trainer.algorithms.advantages import ESTIMATORS


class NamedModel(NamedTuple):
    key: str
    """Of its path."""
    settings: ModelConfig
    kind: Any
    """The auto class that builds it."""

    def folder(self, weights: bool = True) -> Path:
        return model_folder(self.settings.path, self.key, weights=weights)


def trained_models(config: Config) -> dict[str, NamedModel]:
    models = {
        "actor": NamedModel("model.path" if config.supervised else f"{MODEL}.path", config.model, AutoModelForCausalLM)
    }
    if not config.trainer.val_only and ESTIMATORS[config.algorithm.adv_estimator].needs_critic:
        models["critic"] = NamedModel("critic.model.path", config.critic.model, AutoModel)
    return models


def frozen_models(config: Config) -> dict[str, NamedModel]:
    """Those that are not copies of the actor."""
    models = {}
    if config.distillation and config.distillation.teacher_path:
        models["teacher"] = NamedModel(f"{DISTILLATION}.teacher_path", config.teacher_model, AutoModelForCausalLM)
    if (reward := config.reward.reward_model).enable:
        models["reward"] = NamedModel(f"{REWARD_MODEL}.model_path", reward.model, AutoModelForSequenceClassification)
    return models


def all_models(config: Config) -> dict[str, NamedModel]:
    return trained_models(config) | frozen_models(config)
