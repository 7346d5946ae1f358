"""An adapter in peft's format, and whether it suits a model."""

import json
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file

from config.errors import UserError, first_line

SETTINGS_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
ADAPTER_FOLDER = "lora_adapter"
PREFIX = "base_model.model."
SHAPE_SETTINGS = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")
# Each makes an adapter more than a product of two matrices beside a linear layer.
VARIANTS = ("use_dora", "modules_to_save", "target_parameters", "alora_invocation_tokens", "layer_replication")


class StoredAdapter:
    def __init__(self, path: str) -> None:
        self.folder = folder = Path(path).expanduser()
        if not (folder / SETTINGS_FILE).is_file():
            inside = [file.parent for file in sorted(folder.glob(f"**/{SETTINGS_FILE}"))]
            fix = f"Did you mean {inside[-1]}?" if inside else "Name the folder of a peft adapter."
            raise UserError(f"lora_adapter_path: there is no {(folder / SETTINGS_FILE).absolute()}. {fix}")
        try:
            self.settings: dict[str, Any] = dict(json.loads((folder / SETTINGS_FILE).read_bytes()))
            if (older := folder / "adapter_model.bin").is_file() and not (folder / WEIGHTS_FILE).is_file():
                weights = torch.load(older, map_location="cpu", weights_only=True)
            else:
                weights = load_file(folder / WEIGHTS_FILE)
        except Exception as error:  # JSON, safetensors and pickle each fail in their own ways.
            raise UserError(f"lora_adapter_path: {folder} is damaged ({first_line(error)}). Copy it again.") from None
        self.weights = {name.removeprefix(PREFIX): tensor for name, tensor in weights.items()}
        self.shape_settings = {name: self.settings[name] for name in SHAPE_SETTINGS if self.settings.get(name)}
        beyond = [name for name in VARIANTS if self.settings.get(name)]
        beyond += [name for name in self.weights if not name.endswith((".lora_A.weight", ".lora_B.weight"))]
        if beyond := beyond or ["no weights"] * (not self.weights):
            raise UserError(
                f"lora_adapter_path: {folder} is not plain LoRA on linear layers: it has {beyond[0]}. "
                "Merge it with peft, and name the result as the model's path."
            )

    def layers_among(self, linears: Collection[str]) -> list[str]:
        layers = list(dict.fromkeys(name.rsplit(".", 2)[0] for name in self.weights))
        if foreign := [name for name in layers if name not in linears]:
            raise self._of_another_model(f"it adapts {foreign[0]}, which is not among this model's inner linear layers")
        return layers

    def require_shapes(self, shapes: Mapping[str, torch.Size]) -> None:
        for name, shape in shapes.items():
            if (found := list(self.weights[name].shape) if name in self.weights else None) != list(shape):
                raise self._of_another_model(f"its {name} has the shape {found}, and this model needs {list(shape)}")

    def _of_another_model(self, sign: str) -> UserError:
        base = self.settings.get("base_model_name_or_path") or "the model that it was trained on"
        return UserError(f"lora_adapter_path: {self.folder} is for another model: {sign}. Start from {base}.")
