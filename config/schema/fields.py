"""How one setting is declared, and how a value from a launch line is checked against its declaration."""

import copy
import dataclasses
import math
import re
import types
import typing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal


@dataclass(frozen=True)
class Setting:
    default: Any
    meaning: str
    at_least: float | None = None
    above: float | None = None
    at_most: float | None = None
    follows: str | None = None
    kind: Any = None

    @property
    def is_mapping(self) -> bool:
        return typing.get_origin(self.kind) is dict

    def convert(self, value: Any) -> Any:
        """`value` as this setting's type. A ValueError says what was expected instead."""
        converted = _convert(value, self.kind)
        for number in converted if isinstance(converted, list) else [converted]:
            if not isinstance(number, int | float):
                continue
            if self.at_least is not None and number < self.at_least:
                raise ValueError(f"at least {self.at_least:g}")
            if self.above is not None and number <= self.above:
                raise ValueError(f"above {self.above:g}")
            if self.at_most is not None and number > self.at_most:
                raise ValueError(f"at most {self.at_most:g}")
        return converted


def setting(default: Any, meaning: str, **rules: Any) -> Any:
    declared = Setting(default, meaning, **rules)
    return dataclasses.field(default_factory=lambda: copy.deepcopy(default), metadata={"setting": declared})


def section(kind: type, **changes: dict[str, Any]) -> Any:
    """A group of settings. `changes` alters the declarations of some, for a group that several roles share."""
    return dataclasses.field(default_factory=kind, metadata={"changes": changes})


def settings_of(kind: type, changes: dict[str, Any] | None = None) -> Iterator[tuple[str, Setting]]:
    """Every setting under a section, by its dotted key."""
    for field in dataclasses.fields(kind):
        if "setting" in field.metadata:
            change = (changes or {}).get(field.name, {})
            yield field.name, dataclasses.replace(field.metadata["setting"], kind=field.type, **change)
        elif "changes" in field.metadata:
            for key, declared in settings_of(typing.cast(type, field.type), field.metadata["changes"]):
                yield f"{field.name}.{key}", declared


def build(kind: Any, values: dict[str, Any], prefix: str = "") -> Any:
    """A section filled from values by dotted key."""
    return kind(
        **{
            field.name: build(field.type, values, f"{prefix}{field.name}.")
            if "changes" in field.metadata
            else values[prefix + field.name]
            for field in dataclasses.fields(kind)
        }
    )


def describe(kind: Any) -> str:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin in (types.UnionType, typing.Union):
        return f"{describe(arguments[0])} or {'null' if arguments[1] is types.NoneType else describe(arguments[1])}"
    if origin is list:
        return f"a list, each item {describe(arguments[0])}"
    names = {bool: "true or false", int: "a whole number", float: "a number", str: "text", dict: "a mapping"}
    return names[origin or kind]


def _convert(value: Any, kind: Any) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    try:
        if kind == str | list[str]:
            is_one = isinstance(value, str) and not re.fullmatch(r"\[[\w\s.,'\"]*\]", value)
            return value if is_one else _convert(value, list[str])
        if origin in (types.UnionType, typing.Union):
            unset = value is None or value == "None" or (value == "auto" and arguments[0] is not str)
            return None if unset else _convert(value, arguments[0])
        if origin is list:
            if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
                value = _quoted_list(value)
            items = [] if value is None else value if isinstance(value, list) else [value]
            return [_convert(item, arguments[0]) for item in items]
        if origin is dict and isinstance(value, dict | None):
            return value or {}
        if origin is Literal and value in arguments:
            return value
        return _convert_scalar(value, kind)
    except ValueError:
        raise ValueError(describe(kind)) from None


def _quoted_list(text: str) -> Any:
    """Shell scripts often leave one pair of quotes too many around a list."""
    items = [item.strip().strip("'\"") for item in text[1:-1].split(",")]
    return [item for item in items if item]


def _convert_scalar(value: Any, kind: Any) -> Any:
    # Numbers and switches arrive as text when they are quoted or come from an environment variable.
    if kind is bool and str(value).lower() in ("true", "false", "1", "0"):
        return str(value).lower() in ("true", "1")
    if type(value) in (str, int, float):
        if kind is str:
            return str(value)
        if kind is float and not math.isnan(float(value)):
            return float(value)
        if kind is int and (type(value) is int or float(value).is_integer()):
            return value if type(value) is int else int(float(value))
    raise ValueError(value)
