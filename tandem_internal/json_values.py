"""Convert what a user's code returns into values that can leave its process."""

import numbers
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

LARGEST_INTEGER = 10**100


def to_json_value(value: Any) -> Any:
    """Convert a value to JSON's types, since the driver cannot unpickle the user's classes."""
    if hasattr(value, "tolist"):  # NumPy and torch.
        value = value.tolist()
    # No float holds it, and `str` may refuse it.
    if isinstance(value, int) and abs(value) > LARGEST_INTEGER:
        return f"{Decimal(value):f}"
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Number):
        with suppress(TypeError, ValueError, OverflowError):
            return float(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {str(name): to_json_value(item) for name, item in value.items()}
    return (
        [to_json_value(item) for item in value] if isinstance(value, list | tuple) else str(value)
    )
