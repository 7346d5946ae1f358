"""The tables of what a plugin can add by name: estimators, losses, loggers and so on."""

from collections.abc import Callable
from typing import Any, TypeVar

Entry = TypeVar("Entry")
Item = TypeVar("Item")


class Registry(dict[str, Entry]):
    """Entries by name. `entry` makes one from a function or a class, and from its traits."""

    def __init__(self, entry: Callable[..., Entry] = lambda item: item) -> None:
        self._entry = entry

    def register(self, name: str, **traits: Any) -> Callable[[Item], Item]:
        """Return a decorator that registers a function or a class, in place of any earlier one."""

        def add(item: Item) -> Item:
            self[name] = self._entry(item, **traits)
            return item

        return add
