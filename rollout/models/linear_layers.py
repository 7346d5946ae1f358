"""The linear layers of a model to which an engine can apply an adapter."""

from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from rollout.models.vision import towers

HEAD_LAYER = "lm_head"


def adaptable_layers(network: Any) -> dict[str, tuple[int, int]]:
    """Return the input and output sizes of the language model's linear layers, by their names.

    The head is among them. Experts are not, since a token meets only some.
    """
    in_towers = set(towers(network).modules())
    sizes = {}
    for name, layer in network.named_modules():
        if layer in in_towers or ".experts." in name:
            continue
        if isinstance(layer, nn.Linear):
            sizes[name] = layer.in_features, layer.out_features
        elif isinstance(layer, Conv1D):
            sizes[name] = layer.nx, layer.nf
    return sizes
