"""Find the layers of a live model that a stored adapter belongs to.

peft names an adapter's matrices after the model as it was built. That may have been the language
model alone, or transformers 4, which has other names and a linear layer for each expert's matrix.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from config.errors import UserError, first_line
from rollout.models.meta_model import text_only_name
from workers.experts.adapter import ExpertAdapter
from workers.models.adapter_files import Factors, StoredAdapter
from workers.models.weight_files import LoaderRules

WRAPPED = ".base_layer"
EXPERT_NUMBER = re.compile(r"\.(\d+)\.\w+$")


class _Part(NamedTuple):
    """Which rows of an expert's fused matrix a layer of transformers 4 has become."""

    number: int
    total: int


def fitted(
    stored: StoredAdapter, network: Any, linears: Collection[str], matrices: list[str]
) -> dict[str, Factors]:
    """Return the adapter's factors by the name of their linear layer or entry in `matrices`.

    Raise a UserError if it adapts anything else.
    """
    names, found = _LiveNames(network), {}
    by_expert: dict[str, dict[tuple[int, _Part], Factors]] = defaultdict(dict)
    for layer in stored.layers():
        weight = _wrapped_parameter(stored, layer, names) or f"{layer}.weight"
        live, part = names.of(weight)
        if live.removesuffix(".weight") in linears:
            found[live.removesuffix(".weight")] = stored.factors(layer, layer)
        elif live in matrices and part and (expert := EXPERT_NUMBER.search(layer)):
            by_expert[live][int(expert[1]), part] = stored.factors(layer, layer)
        elif live in matrices:
            is_wrapped = stored.targets_parameter(weight)
            found[live] = stored.factors(layer, weight if is_wrapped else layer)
        elif live in names.state:
            raise stored.unsupported_error(f"it adapts {layer}")
        else:
            raise stored.wrong_model_error(f"it adapts {layer}, which this model does not have")
    for name, factors in by_expert.items():
        found[name] = _stacked(stored, name, names.state[name].shape, factors)
    return found


@contextmanager
def reading_adapter(folder: str | Path) -> Iterator[StoredAdapter]:
    """Yield the adapter in a session's folder. Any error within the block becomes a UserError."""
    try:
        # A whole path is never taken for a name on the hub.
        yield StoredAdapter(str(Path(folder).absolute()))
    except UserError as error:
        raise UserError(str(error).removeprefix("lora_adapter_path: ")) from None
    except Exception as error:  # The settings in its config may have any type.
        raise UserError(f"{folder} is damaged ({first_line(error)}). Copy it again.") from None


def linear_factors(
    stored: StoredAdapter, network: Any, sizes: Mapping[str, tuple[int, int]]
) -> dict[str, Factors]:
    """Return a policy's factors in the order of `sizes`, which has each layer's inputs and outputs.

    Raise a UserError unless they fit those layers.
    """
    if stored.head:
        raise stored.wrong_model_error("it is a reward model's")
    found = fitted(stored, network, sizes, matrices=[])
    for name, (down, up, rank, _, _) in found.items():
        inputs, outputs = sizes[name]
        shapes, needed = [[*down.shape], [*up.shape]], [[rank, inputs], [outputs, rank]]
        if shapes != needed:
            raise stored.wrong_model_error(
                f"its {name} has the shapes {shapes}, and this model needs {needed}"
            )
    # A gradient's norm is summed in this order, which must not depend on the file.
    return {name: found[name] for name in sizes if name in found}


class _LiveNames(LoaderRules):
    """A translation of stored parameter names, by the rules of transformers' loader."""

    def __init__(self, network: Any) -> None:
        super().__init__(network)
        self._known = {text_only_name(name): name for name in self.state}
        self._known |= {name: name for name in self.state}

    def of(self, name: str) -> tuple[str, _Part | None]:
        """Return a parameter's live name, and its place if the live one fuses several."""
        if name in self._known:
            return self._known[name], None
        live, pattern = self.rename(name)
        for sources in (converter.source_patterns for converter in self.converters):
            if pattern in sources:
                return self._known.get(live, live), _Part(sources.index(pattern), len(sources))
        return self._known.get(live, live), None


def _wrapped_parameter(stored: StoredAdapter, layer: str, names: _LiveNames) -> str | None:
    """Return the parameter that a layer adapts through peft's `target_parameters`, if it does.

    peft wraps a module once for each such parameter, so the last one has the outermost layer.
    """
    module = layer.replace(WRAPPED, "")
    candidates = [f"{module}.{name}" for name in ("gate_up_proj", "up_proj", "down_proj", "weight")]
    wrapped = [
        name
        for name in candidates
        if stored.targets_parameter(name) and names.of(name)[0] in names.state
    ]
    depth = layer.count(WRAPPED)
    return wrapped[-1 - depth] if depth < len(wrapped) else None


def _stacked(
    stored: StoredAdapter, name: str, shape: torch.Size, parts: dict[tuple[int, _Part], Factors]
) -> Factors:
    """Join the factors of single experts into those of their fused matrix, to the same effect."""
    experts, outputs, inputs = shape
    downs: list[Tensor] = [torch.zeros(0, inputs)] * experts
    ups: list[Tensor] = [torch.zeros(outputs, 0)] * experts
    scaling = next(iter(parts.values())).scaling
    for (expert, part), factors in parts.items():
        rows, rank = outputs // part.total, factors.rank
        fits = factors.down.shape == (rank, inputs) and factors.up.shape == (rows, rank)
        if expert >= experts or not fits:
            raise stored.wrong_model_error(
                f"its expert {expert} does not fit {name}, of the shape {list(shape)}"
            )
        # A part adds ranks of its own, which reach only its own rows.
        above = part.number * rows
        rescaled = factors.up.float() * (factors.scaling / scaling)
        up = pad(rescaled, (0, 0, above, outputs - above - rows))
        downs[expert] = torch.cat([downs[expert], factors.down.float()])
        ups[expert] = torch.cat([ups[expert], up], dim=1)
    rank = max(map(len, downs))
    down = torch.stack([pad(matrix, (0, 0, 0, rank - len(matrix))) for matrix in downs])
    up = torch.stack([pad(matrix, (0, rank - matrix.shape[1])) for matrix in ups])
    down = ExpertAdapter.in_peft_layout("lora_A", down)
    up = ExpertAdapter.in_peft_layout("lora_B", up)
    return Factors(down, up, rank, scaling * stored.divisor(rank), scaling)
