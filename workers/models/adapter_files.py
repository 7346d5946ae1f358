"""Read a LoRA adapter in peft's format, and check that it fits a model."""

import json
from collections.abc import Collection, Mapping
from typing import Any

import torch
from safetensors.torch import load_file

from config.errors import UserError, first_line
from rollout.models.files import ADAPTER_SETTINGS, ADAPTER_WEIGHT_FILES, adapter_folder
from rollout.models.meta_model import text_only_name

WEIGHTS_FILE, PICKLED_WEIGHTS_FILE = ADAPTER_WEIGHT_FILES
ADAPTER_FOLDER = "lora_adapter"
PREFIX = "base_model.model."
SHAPE_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# Each of these peft settings makes an adapter more than a product of two matrices beside a linear layer.
UNSUPPORTED = ("use_dora", "modules_to_save", "alora_invocation_tokens", "layer_replication")
CHANGES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")


class StoredAdapter:
    """The config and the weights of a peft adapter, on disk or on the hub. Anything but plain LoRA is refused."""

    def __init__(self, path: str) -> None:
        self.folder = folder = adapter_folder(path)
        if not (folder / ADAPTER_SETTINGS).is_file():
            nested = [file.parent for file in sorted(folder.glob(f"**/{ADAPTER_SETTINGS}"))]
            fix = f"Did you mean {nested[-1]}?" if nested else "Name the folder of a peft adapter."
            raise UserError(f"lora_adapter_path: there is no {(folder / ADAPTER_SETTINGS).absolute()}. {fix}")
        try:
            self.settings: dict[str, Any] = dict(json.loads((folder / ADAPTER_SETTINGS).read_bytes()))
            if (pickled := folder / PICKLED_WEIGHTS_FILE).is_file() and not (folder / WEIGHTS_FILE).is_file():
                weights = torch.load(pickled, map_location="cpu", weights_only=True)
            else:
                weights = load_file(folder / WEIGHTS_FILE)
        except Exception as error:  # JSON, safetensors and pickle each fail in their own ways.
            raise UserError(f"lora_adapter_path: {folder} is damaged ({first_line(error)}). Copy it again.") from None
        self.weights = {name.removeprefix(PREFIX): tensor for name, tensor in weights.items()}
        self.shape_settings = {name: self.settings[name] for name in SHAPE_SETTINGS if self.settings.get(name)}
        unsupported = [name for name in UNSUPPORTED if self.settings.get(name)]
        unsupported += [name for name in self.weights if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
        if str(self.settings.get("init_lora_weights")).lower().startswith(CHANGES_BASE):
            raise UserError(
                f"lora_adapter_path: {folder} was initialised with {self.settings['init_lora_weights']}, which also "
                "changes the base weights. Merge it with peft, or convert it to plain LoRA with peft's "
                "save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
        if unsupported or not self.weights:
            reason = unsupported[0] if unsupported else "no weights"
            raise UserError(
                f"lora_adapter_path: {folder} is not plain LoRA on linear layers or experts: it has {reason}. "
                "Merge it with peft, and name the result as the model's path."
            )

    def target_layers(self, linears: Collection[str], expert_stacks: Collection[str]) -> list[str]:
        """Return the names of the linear layers that it adapts. Raise a UserError if the model lacks a layer."""
        # peft wraps the experts once for each of their matrices.
        experts = {name.rpartition(".")[0] + inner for name in expert_stacks for inner in ("", ".base_layer")}
        known = {*linears, *(experts if self.settings.get("target_parameters") else ())}
        # peft names the layers otherwise if it was given only the language model of a multimodal checkpoint.
        renamed = {text_only_name(name): name for name in known} | {name: name for name in known}
        parts = {name: name.rsplit(".", 2) for name in self.weights}
        self.weights = {
            ".".join([renamed.get(layer, layer), *rest]): self.weights[name] for name, (layer, *rest) in parts.items()
        }
        layers = list(dict.fromkeys(name.rsplit(".", 2)[0] for name in self.weights))
        if unknown := [name for name in layers if name not in known]:
            raise self._wrong_model_error(f"it adapts {unknown[0]}, which is not an inner linear layer of this model")
        return [name for name in layers if name in linears]

    def require_shapes(self, shapes: Mapping[str, torch.Size]) -> None:
        """Raise a UserError unless the adapter has a matrix of each of these names and shapes."""
        for name, shape in shapes.items():
            stored = list(self.weights[name].shape) if name in self.weights else None
            if stored != list(shape):
                raise self._wrong_model_error(f"its {name} has the shape {stored}, and this model needs {list(shape)}")

    def _wrong_model_error(self, reason: str) -> UserError:
        base = self.settings.get("base_model_name_or_path") or "the model that it was trained on"
        return UserError(f"lora_adapter_path: {self.folder} is for another model: {reason}. Start from {base}.")
