"""Find the rows of a batch that have something in common, such as their adapter."""

from collections.abc import Hashable, Iterable
from typing import TypeVar

import torch
from torch import Tensor

Rows = slice | Tensor
Key = TypeVar("Key", bound=Hashable)


def rows_by_key(keys: Iterable[Key], device: torch.device) -> dict[Key, Rows]:
    """Return the rows at which each key stands. Consecutive ones are a slice, to spare a copy."""
    places: dict[Key, list[int]] = {}
    for row, key in enumerate(keys):
        places.setdefault(key, []).append(row)
    return {key: _as_index(rows, device) for key, rows in places.items()}


def _as_index(rows: list[int], device: torch.device) -> Rows:
    are_consecutive = rows[-1] - rows[0] + 1 == len(rows)
    return slice(rows[0], rows[-1] + 1) if are_consecutive else torch.tensor(rows, device=device)
