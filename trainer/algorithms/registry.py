"""Find a run's algorithm by its name. A built-in one is the module of that name in this folder."""

import importlib
from typing import TYPE_CHECKING

from config.schema import Config
from tandem_internal.registry import Registry

# A launch's `algorithm.name` is checked before torch is imported.
if TYPE_CHECKING:
    from trainer.algorithms.base import Algorithm
    from workers.roles import Roles

ALGORITHMS: Registry["type[Algorithm]"] = Registry()
register_algorithm = ALGORITHMS.register


def algorithm_class(config: Config) -> "type[Algorithm]":
    """Return the run's algorithm.

    By default, and so for PPO and GRPO, that is `policy_gradient`.
    """
    if config.algorithm_name not in ALGORITHMS:
        importlib.import_module(f"{__package__}.{config.algorithm_name}")
    return ALGORITHMS[config.algorithm_name]


def roles_of(config: Config) -> "Roles":
    return algorithm_class(config).roles_of_run(config)
