"""Check a value against its setting's type and bounds with pydantic.

Values come from shell scripts and environment variables, so quoted numbers and lists, "None",
"auto" and one value in place of a list are all accepted.
"""

import math
import re
from collections.abc import Callable
from functools import cache, partial
from numbers import Real
from types import NoneType
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError

_BOUND_WORDS = {"ge": "at least", "gt": "above", "le": "at most"}
_TYPE_WORDS = {
    bool: "true or false",
    int: "a whole number",
    float: "a number",
    str: "text",
    dict: "a mapping",
}
_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def convert(
    value: Any,
    kind: Any,
    at_least: float | None,
    above: float | None = None,
    at_most: float | None = None,
) -> Any:
    """Return `value` as the type `kind`, or raise a `ValueError` that says what it must be."""
    try:
        return _adapter(kind, at_least, above, at_most).validate_python(value)
    except ValidationError as error:
        context = error.errors()[0].get("ctx", {})
        broken_bounds = [
            f"{words} {context[name]:g}" for name, words in _BOUND_WORDS.items() if name in context
        ]
        raise ValueError(broken_bounds[0] if broken_bounds else describe(kind)) from None


def describe(kind: Any) -> str:
    """Return the values that a type allows, in words that complete "must be ..."."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Literal:
        return "one of " + ", ".join(arguments)
    if origin is list:
        return f"a list, each item {describe(arguments[0])}"
    if (origin or kind) in _TYPE_WORDS:
        return _TYPE_WORDS[origin or kind]
    return " or ".join("null" if member is NoneType else describe(member) for member in arguments)


@cache
def _adapter(
    kind: Any, at_least: float | None, above: float | None, at_most: float | None
) -> TypeAdapter:
    bounds = Field(ge=at_least, gt=above, le=at_most)
    return TypeAdapter(_lenient_type(kind, bounds), config=ConfigDict(strict=True))


def _lenient_type(kind: Any, bounds: Any) -> Any:
    """Return `kind` with bounds on its numbers, and a reader of lenient spellings before each.

    pydantic's lax mode does not fit: it takes true for 1 and NaN for a number, and refuses "1e3" as
    an integer.
    """
    origin, arguments = get_origin(kind), get_args(kind)
    if kind in (int, float):
        return _read_by(partial(_number, kind), Annotated[kind, bounds])
    if kind is bool:
        return _read_by(lambda value: _BOOLEANS.get(str(value).lower(), value), bool)
    if kind is str:
        return _read_by(lambda value: str(value) if type(value) in (int, float) else value, str)
    if kind == str | list[str]:
        return _read_by(_pattern_or_list, str | _lenient_type(list[str], bounds))
    if NoneType in arguments:
        nulls = ("None",) if arguments[0] is str else ("None", "auto")
        return _read_by(
            lambda value: None if value in nulls else value,
            _lenient_type(arguments[0], bounds) | None,
        )
    if origin is list:
        return _read_by(_list, origin[_lenient_type(arguments[0], bounds)])
    if origin is dict:
        return _read_by(lambda value: {} if value is None else value, kind)
    return kind


def _read_by(reader: Callable[[Any], Any], kind: Any) -> Any:
    return Annotated[kind, BeforeValidator(reader)]


def _number(kind: type, value: Any) -> Any:
    if isinstance(value, int) or not isinstance(value, str | Real):
        return value
    number = float(value)
    if math.isnan(number):
        raise ValueError("NaN is no valid setting")
    return int(number) if kind is int and number.is_integer() else number


def _list(value: Any) -> list[Any]:
    if value is None:
        return []
    if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
        # Shell scripts often leave one pair of quotes too many around a list.
        items = [item.strip().strip("'\"") for item in value[1:-1].split(",")]
        return [item for item in items if item]
    return value if isinstance(value, list) else [value]


def _pattern_or_list(value: Any) -> Any:
    """Keep text as a regular expression, unless it is a quoted list of names."""
    is_pattern = isinstance(value, str) and not re.fullmatch(r"\[[\w\s.,'\"]*\]", value)
    return value if is_pattern else _list(value)
