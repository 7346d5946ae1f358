"""What a file named in `trainer.plugins` imports to extend Tandem, and how it is loaded."""

import importlib
from functools import cache
from pathlib import Path
from typing import Any

from config.plugin_settings import activate, claim_new_settings, register_settings
from config.schema import Config
from config.schema.fields import setting
from config.user_code import import_file, user_imports_first
from rollout.chat.tool_calls import ToolCall, register_tool_parser
from rollout.models.specs import ModelSpec, register_model_spec
from trainer.algorithms.advantages import register_estimator
from trainer.algorithms.columns import register_column
from trainer.algorithms.registry import register_algorithm
from trainer.monitoring import optional_loggers  # noqa: F401  (They are registered first, so a plugin can replace one.)
from trainer.monitoring.callbacks import register_callback
from trainer.monitoring.loggers import Logger, register_logger
from workers.losses.policy import register_policy_loss

__all__ = [
    "Logger",
    "ModelSpec",
    "ToolCall",
    "register_algorithm",
    "register_callback",
    "register_column",
    "register_estimator",
    "register_logger",
    "register_model_spec",
    "register_policy_loss",
    "register_settings",
    "register_tool_parser",
    "setting",
]
# These need torch, which a mistake in the overrides should not have to wait for.
IMPORTED_ON_USE = {
    "OnlineAlgorithm": "trainer.algorithms.base",
    "Totals": "workers.losses.aggregation",
    "supervised_loss": "workers.losses.objectives",
}


def __getattr__(name: str) -> Any:
    if name not in IMPORTED_ON_USE:
        raise AttributeError(f"trainer.plugins has no {name}.")
    return getattr(importlib.import_module(IMPORTED_ON_USE[name]), name)


def load_plugins(files: list[str], settings: dict[str, Any]) -> dict[str, Any]:
    """Import the plugins and give them their settings. Return those, with the defaults."""
    paths = [Path(file).expanduser().absolute() for file in files]
    for path in paths:
        import_plugin(path)
    return activate(settings, paths)


def with_plugins(config: Config) -> Config:
    """Load a job's plugins. Return its config with all their settings, so that those are stored."""
    return config.with_values({"plugins": load_plugins(config.trainer.plugins, config.plugins)})


@cache
def import_plugin(file: Path) -> None:
    with user_imports_first(file):
        import_file(file, "trainer.plugins")
    claim_new_settings(file)
