"""What a file named in `trainer.plugins` imports, to add an estimator, a loss or a logger."""

from functools import cache
from pathlib import Path

from config.user_code import import_file, neighbours_first
from trainer.advantages import register_estimator
from trainer.loggers import Logger, register_logger
from workers.policy_losses import register_policy_loss

__all__ = ["Logger", "register_estimator", "register_logger", "register_policy_loss"]


def load_plugins(files: list[str]) -> None:
    for file in files:
        _load(Path(file).expanduser().absolute())


@cache
def _load(file: Path) -> None:
    with neighbours_first(file):
        import_file(file, "trainer.plugins")
