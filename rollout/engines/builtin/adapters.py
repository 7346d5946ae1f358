"""Give each row of the built-in engine's batches a LoRA adapter of its own."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear

from rollout.engines.adapters import Updates
from rollout.engines.row_groups import Rows, rows_by_key


class RowAdapters:
    """The adapters on the device, which hooks on the model's linear layers apply."""

    def __init__(self, model: Any, device: torch.device) -> None:
        self._model, self._device = model, device
        self._updates: dict[str, Updates] = {}
        self._hooked: set[str] = set()
        self._selected: list[tuple[Updates, Rows]] = []
        self._row_count = 0

    def add(self, name: str, updates: Updates) -> None:
        dtype = self._model.dtype
        self._updates[name] = {
            layer: (down.to(self._device, dtype), up.to(self._device, dtype))
            for layer, (down, up) in updates.items()
        }
        for layer in updates.keys() - self._hooked:
            hook = functools.partial(self._add_updates, layer)
            self._model.get_submodule(layer).register_forward_hook(hook)
            self._hooked.add(layer)

    def remove(self, name: str) -> None:
        self._updates.pop(name, None)
        self._selected = []

    def select(self, names: Iterable[str | None]) -> None:
        """Say which adapter each row of the next forward passes has. None is the base model."""
        names = list(names)
        self._row_count = len(names)
        self._selected = [
            (self._updates[name], rows)
            for name, rows in rows_by_key(names, self._device).items()
            if name is not None
        ]

    def _add_updates(self, layer: str, _: nn.Module, args: tuple[Tensor], output: Tensor) -> None:
        if not self._selected:
            return
        # A block with experts gives its layers the tokens of all rows in one dimension.
        inputs = args[0].reshape(self._row_count, -1, args[0].shape[-1])
        by_row = output.view(self._row_count, -1, output.shape[-1])
        for updates, rows in self._selected:
            if layer in updates:
                down, up = updates[layer]
                by_row[rows] += linear(linear(inputs[rows], down), up)
