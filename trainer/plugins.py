"""What a file named in `trainer.plugins` imports, to add an estimator, a loss, a logger or a parser of tool calls."""

from functools import cache
from pathlib import Path

from config.user_code import import_file, neighbours_first
from rollout.tool_calls import ToolCall, register_tool_parser
from trainer.advantages import register_estimator
from trainer.loggers import Logger, register_logger
from workers.policy_losses import register_policy_loss

__all__ = [
    "Logger",
    "ToolCall",
    "register_estimator",
    "register_logger",
    "register_policy_loss",
    "register_tool_parser",
]


def load_plugins(files: list[str]) -> None:
    for file in files:
        _load(Path(file).expanduser().absolute())


@cache
def _load(file: Path) -> None:
    with neighbours_first(file):
        import_file(file, "trainer.plugins")
