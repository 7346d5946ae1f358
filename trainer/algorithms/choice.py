"""Find the algorithm that a config asks for."""

from dataclasses import replace

from config.schema import Config
from trainer.algorithms.base import Algorithm
from trainer.algorithms.policy_gradient import PolicyGradient
from trainer.algorithms.sdpo import Sdpo
from trainer.algorithms.sft import Sft
from workers.roles import Roles


def algorithm_class(config: Config) -> type[Algorithm]:
    if config.supervised:
        return Sft
    return Sdpo if config.distillation else PolicyGradient


def roles_of(config: Config) -> Roles:
    """Return the models that the config's algorithm declares."""
    roles = algorithm_class(config).roles(config)
    return {name: replace(role, has_images=config.has_images) for name, role in roles.items()}
