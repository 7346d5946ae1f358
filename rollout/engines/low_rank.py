"""Add the updates of several adapters to one batch, with two matrix products for each."""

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
    return {
        key: slice(rows[0], rows[-1] + 1)
        if rows[-1] - rows[0] < len(rows)
        else torch.tensor(rows, device=device)
        for key, rows in places.items()
    }


def add_update(output: Tensor, inputs: Tensor, rows: Rows, down: Tensor, up: Tensor) -> None:
    """Add what `up @ down` makes of these rows of a linear layer's inputs to its output."""
    update = (inputs[rows] @ down.T @ up.T).to(output.dtype)
    if isinstance(rows, slice):
        output[rows].add_(update)
    else:
        output.index_add_(0, rows, update)
