"""Settings that a plugin declares.

They are checked, swept, stored and compared under `plugins.<name>`.
"""

import dataclasses
import typing
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from config.errors import raise_problems, suggestion
from config.key_patterns import is_under
from config.show import flattened

Declared = TypeVar("Declared")


@dataclass
class _Group:
    """The settings of one class."""

    kinds: dict[str, Any]
    rules: dict[str, dict[str, Any]]
    """Each setting's bounds and its default, which may be `MISSING`."""
    file: Path | None = None
    """The plugin whose import declared them."""
    values: dict[str, Any] = field(default_factory=dict)
    """Their values in the current run."""


GROUPS: dict[str, _Group] = {}


class _Values:
    """The object through which a plugin reads its settings."""

    def __init__(self, name: str, group: _Group) -> None:
        self._name, self._group = name, group

    def __getattr__(self, setting: str) -> Any:
        if setting.startswith("_") or setting not in self._group.kinds:
            raise AttributeError(setting)
        if setting not in self._group.values:
            raise RuntimeError(
                f"plugins.{self._name}.{setting} has no value until the run starts. Read it inside "
                "a function"
            )
        return self._group.values[setting]


def register_settings(name: str) -> Callable[[type[Declared]], Declared]:
    """Return a class decorator.

    Its result has the run's value for each annotated attribute of that class.
    """

    def register(declared: type[Declared]) -> Any:
        kind: Any = (
            declared if dataclasses.is_dataclass(declared) else dataclass(kw_only=True)(declared)
        )
        rules = {
            own.name: own.metadata.get("rules") or {"default": _default_of(own)}
            for own in dataclasses.fields(kind)
        }
        GROUPS[name] = _Group(typing.get_type_hints(kind), rules)
        return _Values(name, GROUPS[name])

    return register


def _default_of(declared: dataclasses.Field[Any]) -> Any:
    factory = declared.default_factory
    return declared.default if factory is dataclasses.MISSING else factory()


def claim_new_settings(file: Path) -> None:
    """Note that the settings which have just been registered belong to this plugin."""
    for group in GROUPS.values():
        group.file = group.file or file


def activate(written: dict[str, Any], files: list[Path]) -> dict[str, Any]:
    """Check the `plugins` section against these plugins' declarations, and make its values current.

    Return them all.
    """
    groups = {name: group for name, group in GROUPS.items() if group.file in files}
    raise_problems(_unknown_keys(written, groups))
    raise_problems(_set_values(written, groups))
    return {name: dict(group.values) for name, group in groups.items()}


def _unknown_keys(written: dict[str, Any], groups: dict[str, _Group]) -> Iterator[str]:
    known = [
        f"plugins.{name}.{setting}" for name, group in groups.items() for setting in group.kinds
    ]
    for key, _ in flattened(written, "plugins."):
        if not any(is_under(key, name) for name in known):
            hint = suggestion(key, known) or " No file in trainer.plugins registers it."
            yield f"Unknown key {key}.{hint}"


def _set_values(written: dict[str, Any], groups: dict[str, _Group]) -> Iterator[str]:
    """Convert the written values and the defaults into the groups, and yield any problems."""
    for name, group in groups.items():
        # As for Tandem's own settings, pydantic is imported late.
        from config.schema.validation import convert

        group.values = {}
        for setting, rules in group.rules.items():
            kind = group.kinds[setting]
            value = written.get(name, {}).get(setting, rules["default"])
            if value is dataclasses.MISSING:
                yield f"plugins.{name}.{setting} has no default. Set it."
                continue
            try:
                group.values[setting] = convert(
                    value, kind, rules.get("at_least"), rules.get("above"), rules.get("at_most")
                )
            except ValueError as expected:
                yield f"plugins.{name}.{setting} must be {str(expected) or kind}, not {value!r}."
