"""Find a run's algorithm by its name. A built-in one is the module of that name in this folder."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from config.schema import Config

# A launch's `algorithm.name` is checked before torch is imported.
if TYPE_CHECKING:
    from trainer.algorithms.base import Algorithm
    from workers.roles import Roles

AlgorithmClass = TypeVar("AlgorithmClass", bound="type[Algorithm]")
ALGORITHMS: dict[str, "type[Algorithm]"] = {}


def register_algorithm(name: str) -> Callable[[AlgorithmClass], AlgorithmClass]:
    """Return a decorator that registers a subclass of `Algorithm` under this name."""

    def register(algorithm: AlgorithmClass) -> AlgorithmClass:
        ALGORITHMS[name] = algorithm
        return algorithm

    return register


def plugin_algorithms() -> list[str]:
    """Return the names that `algorithm.name` takes. Other keys choose a built-in algorithm."""
    return [name for name, one in ALGORITHMS.items() if not one.__module__.startswith(__package__)]


def algorithm_class(config: Config) -> "type[Algorithm]":
    if config.algorithm_name not in ALGORITHMS:
        importlib.import_module(f"{__package__}.{config.algorithm_name}")
    return ALGORITHMS[config.algorithm_name]


def roles_of(config: Config) -> "Roles":
    """Return the models that a run loads."""
    return algorithm_class(config).roles_of_run(config)
