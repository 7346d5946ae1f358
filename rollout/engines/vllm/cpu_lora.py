"""LoRA for vLLM on a CPU, with a few matrix products for each adapter in a batch.

vLLM's own operations copy an adapter's matrices once for each token, at the highest rank allowed.
They also give the rows of the base model the adapter in the last slot.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rollout.engines.row_groups import Rows, rows_by_key

Stacks = Sequence[Tensor]
"""For each of the layers that vLLM has fused into one, [slots, 1, outputs, inputs]."""


class _Adapter:
    """A copy of one slot, without its padding and in the layout that is quickest for few rows."""

    def __init__(self, slot: int, rank: int) -> None:
        self._slot, self._rank = slot, rank
        self._layers: dict[int, tuple[Tensor, list[Tensor]] | None] = {}

    def add_update(
        self, output: Tensor, inputs: Tensor, rows: Rows, downs: Stacks, ups: Stacks
    ) -> None:
        if (key := id(downs[0])) not in self._layers:
            self._layers[key] = self._copy(downs, ups, output.dtype)
        if not (matrices := self._layers[key]):
            return
        down, own_ups = matrices
        reduced = torch.mm(inputs[rows], down)
        own_output = output[rows]
        if len(own_ups) == 1:
            own_output.addmm_(reduced, own_ups[0])
        else:
            parts = own_output.split_with_sizes([up.shape[1] for up in own_ups], dim=1)
            for part, narrow, up in zip(parts, reduced.chunk(len(parts), 1), own_ups, strict=True):
                part.addmm_(narrow, up)
        if not isinstance(rows, slice):  # Scattered rows were copied.
            output[rows] = own_output

    def _copy(
        self, downs: Stacks, ups: Stacks, dtype: torch.dtype
    ) -> tuple[Tensor, list[Tensor]] | None:
        """Return the transposed matrices of a layer, or None if they change nothing."""
        own_ups = [up[self._slot, 0, :, : self._rank].T.to(dtype).contiguous() for up in ups]
        if not any(up.any() for up in own_ups):
            return None
        own_downs = [down[self._slot, 0, : self._rank].T for down in downs]
        return torch.cat(own_downs, dim=1).to(dtype), own_ups


class CpuLora:
    """What vLLM's linear layers and its head call of a `PunicaWrapper`."""

    def __init__(self, manager: Any) -> None:
        """Take the place of the wrapper in a `LoRAModelManager` and its layers."""
        self._manager = manager
        self._adapters: dict[int, _Adapter] = {}
        """The adapters in the slots, by their ids. One leaves its slot only for good."""
        self._token_ids: Sequence[int] = ()
        """The id of each token's adapter in this step, which is 0 for the base model."""
        self._by_token_count: dict[int, list[tuple[_Adapter, Rows]]] = {}
        self._sampled: list[tuple[_Adapter, Rows]] = []
        manager.punica_wrapper_mapping = dict.fromkeys(manager.punica_wrapper_mapping, self)
        for layer in manager.modules.values():
            layer.set_mapping(self)

    def update_metadata(self, mapping: Any, id_by_slot: list[int | None], *_: Any) -> None:
        self._adapters = {
            number: self._adapters.get(number)
            or _Adapter(slot, self._manager.get_adapter(number).rank)
            for slot, number in enumerate(id_by_slot)
            if number
        }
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
        self, output: Tensor, inputs: Tensor, downs: Stacks, ups: Stacks, *_: Any
    ) -> None:
        for adapter, rows in self._by_token_count[len(inputs)]:
            adapter.add_update(output, inputs, rows, downs, ups)

    def add_lora_logits(
        self, logits: Tensor, hidden: Tensor, down: Tensor, up: Tensor, *_: Any
    ) -> None:
        without_padding, hidden = logits[:, : up.shape[2]], hidden.to(logits.dtype)
        for adapter, rows in self._sampled:
            adapter.add_update(without_padding, hidden, rows, [down], [up])

    def _groups(self, ids: Sequence[int]) -> list[tuple[_Adapter, Rows]]:
        """Return each of these adapters with its rows."""
        rows = rows_by_key(map(int, ids), torch.device("cpu"))
        return [(one, rows[number]) for number, one in self._adapters.items() if number in rows]
