"""Choose the layers that `load_in_4bit` applies to, and quantize them while a model loads."""

from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.quantizers_utils import should_convert_module

from config.errors import UserError
from rollout.models.files import quantization_of
from rollout.models.vision import towers
from workers.models.merged_adapters import layer_key, read_merged_adapters
from workers.models.nf4 import Nf4Linear


def quantizable_layers(network: Any, skipped: list[str] | None = None) -> dict[str, Any]:
    """Return the linear layers that transformers would quantize, except those of the towers."""
    heads = {network.get_output_embeddings(), getattr(network, "score", None)}
    inner = set(network.base_model.modules()) - set(towers(network).modules()) - heads
    skipped = [*(skipped or ()), *(network._keep_in_fp32_modules or ())]
    return {
        name: layer
        for name, layer in network.named_modules()
        if layer in inner
        and type(layer) in (nn.Linear, Conv1D)
        and should_convert_module(name, skipped)
    }


class Quantizer:
    """It turns a meta model's linear layers into 4-bit ones, as each part of it has been loaded."""

    def __init__(self, network: Any, folder: Path, device: torch.device) -> None:
        self._network, self._folder = network, folder
        self._device, self._dtype = device, network.dtype
        # Files in 4 bits say which layers their authors have left in 16.
        skipped = quantization_of(folder).get("llm_int8_skip_modules")
        self._waiting = quantizable_layers(network, skipped)
        self._merged = read_merged_adapters(folder, network)
        # The codes must come from the files' own values. Otherwise an export or a resume in another
        # precision would put the adapter on other weights.
        for layer in self._waiting.values():
            layer.weight = nn.Parameter(layer.weight.float())

    def quantize(self, part: nn.Module) -> None:
        modules = set(part.modules())
        for name in [name for name, layer in self._waiting.items() if layer in modules]:
            layer = self._waiting.pop(name)
            # Once it is quantized, a NaN would pass for an ordinary code.
            if not layer.weight.detach().norm().isfinite():
                raise UserError(
                    f"In {self._folder}, {name}.weight holds NaN, infinity or a huge value. The "
                    "file is damaged, or its run diverged. Use another copy or an earlier "
                    "checkpoint."
                )
            factors = self._merged.get(layer_key(self._network, name))
            Nf4Linear.convert(layer, self._dtype, self._device, factors)
