"""The types whose values are copied between an answer and its tests.

This file runs in the sandbox.
"""

import importlib
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

SCALARS = {type(None), bool, int, float, str}
SEQUENCES = list, tuple, set, frozenset, deque, bytes, bytearray
MAPPINGS = dict, Counter, OrderedDict, defaultdict
NUMBERS = complex, Decimal, Fraction
TIMES = date, datetime, time
TYPES: dict[str, Any] = {
    kind.__name__: kind
    for kind in (*SCALARS, *SEQUENCES, *MAPPINGS, *NUMBERS, *TIMES, timedelta, range, slice)
}


def taken_apart(value: Any) -> tuple[str, list[Any]] | None:
    """Return the name of a value's type and its parts, or None unless that very type is plain."""
    kind = type(value)
    if kind.__module__ == "numpy" and hasattr(value, "tolist") and value.dtype.kind in "biufcUO":
        return "numpy", [value.tolist(), value.dtype.str, value.shape]
    if kind in SEQUENCES:
        return kind.__name__, list(value)
    if kind in MAPPINGS:
        return kind.__name__, [
            list(value),
            list(value.values()),
            getattr(value, "default_factory", None),
        ]
    if kind in NUMBERS or kind in TIMES:
        return kind.__name__, [str(value)]
    if kind is timedelta:
        return "timedelta", [value.days, value.seconds, value.microseconds]
    if kind in (range, slice):
        return kind.__name__, [value.start, value.stop, value.step]
    return None


def put_together(name: str, parts: list[Any]) -> Any:
    """Undo `taken_apart`."""
    if name == "numpy":
        items, dtype, shape = parts
        return importlib.import_module("numpy").array(items, dtype).reshape(shape)[()]
    kind = TYPES[name]
    if kind in SEQUENCES:
        return kind(parts)
    if kind in MAPPINGS:
        keys, values, factory = parts
        items = dict(zip(keys, values, strict=True))
        return defaultdict(factory, items) if kind is defaultdict else kind(items)
    return kind.fromisoformat(*parts) if kind in TIMES else kind(*parts)


def plain_base(value: Any) -> Any:
    """Return the plain type of which a value is a kind, such as tuple for a named tuple, if any."""
    bases = (base for base in type(value).__mro__ if base in (*SEQUENCES, dict, int, float, str))
    return next(bases, set if isinstance(value, Set) else None)


def as_plain(value: Any) -> Any:
    base = plain_base(value)
    return str.__str__(value) if base is str else base(value)


def is_mutable(value: Any) -> bool:
    return (
        type(value) in (list, set, deque, bytearray, *MAPPINGS) or type(value).__name__ == "ndarray"
    )


def overwrite(target: Any, source: Any) -> None:
    """Give a mutable value the content of its changed copy."""
    if type(target).__name__ == "ndarray":
        if target.flags.writeable:
            target[...] = source
        return
    target.clear()
    (target.update if isinstance(target, set | dict) else target.extend)(source)
