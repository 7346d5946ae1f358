"""LoRA for vLLM on a CPU, with two matrix products for each adapter in a batch.

vLLM's own operations copy an adapter's matrices once for each token, at the highest rank allowed.
They also give the rows of the base model the adapter in the last slot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rollout.engines.low_rank import Rows, add_update, rows_by_key

CPU = torch.device("cpu")


class CpuLora:
    """What vLLM's linear layers and its head call of a `PunicaWrapper`."""

    def __init__(self, manager: Any) -> None:
        """Take the place of the wrapper in a `LoRAModelManager` and its layers."""
        self._manager = manager
        self._token_ids: Sequence[int] = ()
        """The id of each token's adapter in this step, which is 0 for the base model."""
        self._by_token_count: dict[int, list[tuple[int, int, Rows]]] = {}
        self._sampled: list[tuple[int, int, Rows]] = []
        manager.punica_wrapper_mapping = dict.fromkeys(manager.punica_wrapper_mapping, self)
        for layer in manager.modules.values():
            layer.set_mapping(self)

    def update_metadata(self, mapping: Any, *_: Any) -> None:
        self._token_ids = mapping.index_mapping
        self._by_token_count = {len(self._token_ids): self._groups(self._token_ids)}
        self._sampled = self._groups(mapping.prompt_mapping)

    @contextmanager
    def accepting_only(self, tokens: list[int]) -> Iterator[None]:
        """Let the layers be called with only these tokens of the step, as well as with all."""
        self._by_token_count[len(tokens)] = self._groups([self._token_ids[n] for n in tokens])
        yield
        del self._by_token_count[len(tokens)]

    def add_lora_linear(
        self,
        output: Tensor,
        inputs: Tensor,
        downs: Sequence[Tensor],
        ups: Sequence[Tensor],
        _scale: float,
        sizes: Sequence[int],
    ) -> None:
        """Update a layer that may fuse several, whose matrices are [slots, 1, outputs, inputs]."""
        for part, down, up in zip(output.split(list(sizes), dim=1), downs, ups, strict=True):
            for slot, rank, rows in self._by_token_count[len(inputs)]:
                add_update(part, inputs, rows, down[slot, 0, :rank], up[slot, 0, :, :rank])

    def add_lora_logits(
        self, logits: Tensor, hidden: Tensor, down: Tensor, up: Tensor, _scale: float
    ) -> None:
        without_padding = logits[:, : up.shape[2]]
        for slot, rank, rows in self._sampled:
            add_update(without_padding, hidden, rows, down[slot, 0, :rank], up[slot, 0, :, :rank])

    def _groups(self, ids: Sequence[int]) -> list[tuple[int, int, Rows]]:
        """Return the slot, the rank and the rows of each of these adapters."""
        manager = self._manager
        return [
            (manager.lora_index_to_id.index(number), manager.get_adapter(number).rank, rows)
            for number, rows in rows_by_key(map(int, ids), CPU).items()
            if number
        ]
