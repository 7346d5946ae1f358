"""What a file named in `trainer.plugins` imports, to add an estimator, a loss, a logger, a tool parser or a model."""

from functools import cache
from pathlib import Path

from config.system.user_code import import_file, user_imports_first
from rollout.agents.tool_calls import ToolCall, register_tool_parser
from rollout.models.specs import ModelSpec, register_model_spec
from trainer.algorithms.advantages import register_estimator
from trainer.monitoring.loggers import Logger, register_logger
from workers.losses.policy import register_policy_loss

__all__ = [
    "Logger",
    "ModelSpec",
    "ToolCall",
    "register_estimator",
    "register_logger",
    "register_model_spec",
    "register_policy_loss",
    "register_tool_parser",
]


def load_plugins(files: list[str]) -> None:
    for file in files:
        _load(Path(file).expanduser().absolute())


@cache
def _load(file: Path) -> None:
    with user_imports_first(file):
        import_file(file, "trainer.plugins")
