"""What a callback is given after each step."""

from collections.abc import Callable
from functools import cached_property
from typing import Any


class Step:
    """A finished step. Whatever a callback adds to `metrics` is logged with them."""

    def __init__(
        self, number: int, metrics: dict[str, float], episodes: Callable[[], list[dict[str, Any]]]
    ) -> None:
        self.number, self.metrics = number, metrics
        self.wants_save = self.wants_stop = False
        self._episodes = episodes

    @cached_property
    def episodes(self) -> list[dict[str, Any]]:
        """Each response as in a dump: its `input`, `output`, `messages`, `score`, `group` and more.

        SFT has none.
        """
        return self._episodes()

    def save(self) -> None:
        """Ask for a checkpoint of this step."""
        self.wants_save = True

    def stop(self) -> None:
        """Ask the run to save its model and end after this step."""
        self.wants_stop = True
