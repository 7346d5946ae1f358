"""LoRA adapters that share one frozen base model, and take turns in it.

They are no part of the model's FSDP tree, so one can be added or removed at any time, with a rank
and layers of its own. Every rank holds all of an adapter, in fp32.
"""

import functools
import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers.pytorch_utils import Conv1D

from config.errors import UserError
from rollout.models.experts import fused_experts
from rollout.models.vision import towers
from tandem_internal.session_values import NewAdapter
from workers.experts.adapter import ADAPTER_NAME, SIDES
from workers.models.adapter import layer_seed
from workers.models.adapter_files import PREFIX, StoredAdapter, peft_settings, write_adapter
from workers.models.adapter_fit import linear_factors, reading_adapter
from workers.models.nf4 import Nf4Linear
from workers.roles import Role
from workers.runtime.rounding import INTERVALS, dither

ATTENTION = re.compile(r"attn|attention|mixer|mamba")
"""The names of the layers that mix tokens. Every other layer of a block counts as its MLP."""


class AdapterShape(NamedTuple):
    """What an engine must allow for to sample from an adapter."""

    rank: int
    """The largest rank of any layer."""
    has_head: bool


class LowRank(nn.Module):
    """What an adapter adds to the output of one linear layer."""

    scaling: Tensor

    def __init__(self, down: Tensor, up: Tensor, scaling: float) -> None:
        super().__init__()
        self.down, self.up = (nn.Parameter(matrix.float().contiguous()) for matrix in (down, up))
        # With a plain number, torch.compile would compile again for each alpha.
        self.register_buffer("scaling", torch.tensor(scaling, dtype=torch.float32))

    def factors(self, inputs: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inputs in the low rank, and the matrix that takes them to the outputs."""
        reduced = functional.linear(inputs, self.down.to(inputs.dtype))
        return reduced * self.scaling, self.up.to(inputs.dtype)

    def forward(self, inputs: Tensor) -> Tensor:
        return functional.linear(*self.factors(inputs))


class _Adaptable(nn.Module):
    """A mixin for a linear layer, whose `low_rank` is that of the active adapter."""

    low_rank: LowRank | None

    def forward(self, inputs: Tensor) -> Tensor:
        outputs = super().forward(inputs)
        return outputs if self.low_rank is None else outputs + self.low_rank(inputs)


@functools.cache
def _adaptable(kind: type) -> type:
    return type(f"Adaptable{kind.__name__}", (_Adaptable, kind), {})


def accept_adapters(network: Any) -> None:
    """Freeze a loaded model, and let adapters be applied to it. Its tensors keep their names."""
    network.requires_grad_(False)
    for layer in _text_layers(network).values():
        kind: Any = type(layer)
        layer.__class__ = _adaptable(kind)
        layer.register_module("low_rank", None)


def _text_layers(network: Any) -> dict[str, nn.Module]:
    """Return the linear layers that text passes through, with the head."""
    in_towers = set(towers(network).modules())
    return {
        name: layer
        for name, layer in network.named_modules()
        if isinstance(layer, nn.Linear | Conv1D | Nf4Linear) and layer not in in_towers
    }


class HostedAdapter(nn.Module):
    """One adapter's matrices, with the settings that peft needs to load them."""

    def __init__(self, layers: dict[str, LowRank], settings: dict[str, Any]) -> None:
        super().__init__()
        self.layers = layers
        self._settings = settings
        self._as_modules = nn.ModuleList(layers.values())

    @contextmanager
    def applied_to(self, network: Any) -> Iterator[None]:
        """Make the model compute with this adapter. A backward pass must be within the block."""
        for name, low_rank in self.layers.items():
            network.get_submodule(name).low_rank = low_rank
        try:
            yield
        finally:
            for name in self.layers:
                network.get_submodule(name).low_rank = None

    def matrices(self) -> dict[str, nn.Parameter]:
        """Return the matrices under their names in peft's file."""
        return {
            f"{PREFIX}{name}.{side}.weight": matrix
            for name, layer in self.layers.items()
            for side, matrix in zip(SIDES, (layer.down, layer.up), strict=True)
        }

    @torch.no_grad()
    def non_finite_weight(self) -> str | None:
        """Return the name of the first matrix whose norm is not finite, if any."""
        matrices = self.matrices()
        norms = torch.stack(torch._foreach_norm(list(matrices.values())))
        verdicts = zip(matrices, norms.isfinite().tolist(), strict=True)
        return next((name.removeprefix(PREFIX) for name, is_good in verdicts if not is_good), None)

    def write(self, folder: Path, is_4bit: bool) -> None:
        """Save it in a new folder, as peft does."""
        weights = {name: matrix.detach() for name, matrix in self.matrices().items()}
        write_adapter(weights, self._settings, is_4bit, folder)


class AdaptableLayers:
    """The layers of a base model that take an adapter. It builds adapters, and reads no weights."""

    def __init__(self, role: Role) -> None:
        self._path = role.model.path
        self._network = network = role.meta_model()
        layers = _text_layers(network)
        self._sizes = {name: _inputs_and_outputs(layer) for name, layer in layers.items()}
        head = network.get_output_embeddings()
        self.head = next(name for name, layer in layers.items() if layer is head)
        self.has_experts = bool(fused_experts(network))

    def chosen_by(self, shape: NewAdapter) -> list[str]:
        """Return the names of a new adapter's layers."""

        def is_chosen(name: str) -> bool:
            if name == self.head:
                return shape.head
            return shape.attention if ATTENTION.search(name) else shape.mlp

        return list(filter(is_chosen, self._sizes))

    def shape_of(self, adapter: HostedAdapter) -> AdapterShape:
        rank = max(len(layer.down) for layer in adapter.layers.values())
        return AdapterShape(rank, self.head in adapter.layers)

    def new(self, shape: NewAdapter, dtype: torch.dtype) -> HostedAdapter:
        """Return an adapter with the starting values that `Adapter` has for the same seed."""
        layers = {}
        for name in self.chosen_by(shape):
            inputs, outputs = self._sizes[name]
            generator = torch.Generator().manual_seed(layer_seed(shape.seed, name))
            down = torch.empty(shape.rank, inputs)
            nn.init.kaiming_uniform_(down, math.sqrt(5), generator=generator)
            if dtype in INTERVALS:
                down = dither(down.to(dtype).float(), f"{name}.lora_A.{ADAPTER_NAME}.weight", dtype)
            layers[name] = LowRank(down, torch.zeros(outputs, shape.rank), shape.alpha / shape.rank)
        settings = {"r": shape.rank, "lora_alpha": shape.alpha}
        return HostedAdapter(layers, peft_settings(settings, self._path, list(layers)))

    def read(self, folder: Path) -> HostedAdapter:
        """Return the adapter in a peft folder. Raise `UserError` unless it fits these layers."""
        with reading_adapter(folder) as stored:
            return self._from_stored(stored)

    def _from_stored(self, stored: StoredAdapter) -> HostedAdapter:
        factors = linear_factors(stored, self._network, self._sizes)
        # A copy does not depend on the file, which may be mapped into memory.
        layers = {
            name: LowRank(one.down.clone(), one.up.clone(), one.scaling)
            for name, one in factors.items()
        }
        settings = peft_settings(stored.shape_settings(factors), self._path, list(layers))
        adapter = HostedAdapter(layers, settings)
        if adapter.non_finite_weight() or not all(map(torch.isfinite, adapter.buffers())):
            raise UserError(f"{stored.folder} holds NaN, infinity or a huge value. Use another.")
        return adapter


def _inputs_and_outputs(layer: Any) -> tuple[int, int]:
    return tuple(layer.weight.shape if isinstance(layer, Conv1D) else layer.weight.T.shape)
