"""Copy an environment's public attributes for the reward functions, which run elsewhere."""

import dataclasses
import json
from collections import deque
from contextlib import suppress
from typing import Any

from tandem_internal.json_values import to_json_value

MAX_BYTES = 2**18


def public_attributes(environment: Any) -> dict[str, Any]:
    """Return the attributes and properties that JSON can hold.

    If they are too large, the largest are left out.
    """
    texts = {}
    for name in dir(environment):
        if not name.startswith("_"):
            # A property may raise anything, and JSON has no methods or clients.
            with suppress(Exception):
                texts[name] = json.dumps(getattr(environment, name), default=_plain)
    attributes, size = {}, 0
    for name in sorted(texts, key=lambda name: len(texts[name])):
        size += len(texts[name])
        if size <= MAX_BYTES:
            attributes[name] = json.loads(texts[name])
    return attributes


def _plain(value: Any) -> Any:
    """Convert a value that JSON lacks, or raise.

    A text in its place would be compared without an error.
    """
    if isinstance(value, set | frozenset | deque):
        return list(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return dataclasses.asdict(value)
    if hasattr(value, "model_dump"):
        return value.model_dump()
    if isinstance(converted := to_json_value(value), str):
        raise TypeError(type(value).__name__)
    return converted
