"""Read and write a LoRA adapter in peft's format."""

import json
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from config.errors import UserError, first_line
from rollout.models.classifier import HEAD
from rollout.models.files import ADAPTER_SETTINGS, ADAPTER_WEIGHT_FILES, NF4_MARK, adapter_folder

WEIGHTS_FILE, PICKLED_WEIGHTS_FILE = ADAPTER_WEIGHT_FILES
ADAPTER_FOLDER = "lora_adapter"
PREFIX = "base_model.model."
SUFFIXES = (".lora_A.weight", ".lora_B.weight")
DEFAULT_SETTINGS = {"r": 8, "lora_alpha": 8}
# Each of these peft settings makes an adapter more than a product of two matrices beside a linear
# layer.
UNSUPPORTED = (
    *("use_dora", "modules_to_save", "alora_invocation_tokens", "layer_replication"),
    *("use_qalora", "use_bdlora", "arrow_config", "kasa_config", "monteclora_config"),
)
# peft's other initialisations change the base weights, and so may any that it adds later.
KEEPS_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def is_in_head(name: str) -> bool:
    return name in (f"{HEAD}.weight", f"{HEAD}.bias")


def peft_settings(shape: dict[str, Any], base: str, layers: list[str]) -> dict[str, Any]:
    """Return the config of an adapter on these layers. `shape` has its ranks and alphas."""
    return {
        **shape,
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": base,
        "target_modules": layers,
    }


def write_adapter(
    weights: dict[str, Tensor], settings: dict[str, Any], is_4bit: bool, folder: Path
) -> None:
    """Save an adapter in a new folder. `is_4bit` says whether its base was in 4 bits."""
    folder.mkdir(parents=True)
    metadata = {"format": "pt"} | ({NF4_MARK: "true"} if is_4bit else {})
    save_file(weights, folder / WEIGHTS_FILE, metadata=metadata)
    (folder / ADAPTER_SETTINGS).write_text(json.dumps(settings, indent=2))


class Factors(NamedTuple):
    """The two matrices of one layer, whose product times `scaling` is added to its weight."""

    down: Tensor
    up: Tensor
    rank: int
    alpha: float
    scaling: float


class StoredAdapter:
    """The config and the weights of a peft adapter, on disk or on the hub.

    Anything but plain LoRA is refused.
    """

    def __init__(self, path: str) -> None:
        self.folder = folder = adapter_folder(path)
        if not (folder / ADAPTER_SETTINGS).is_file():
            nested = [file.parent for file in sorted(folder.glob(f"**/{ADAPTER_SETTINGS}"))]
            fix = f"Did you mean {nested[-1]}?" if nested else "Name the folder of a peft adapter."
            raise UserError(
                f"lora_adapter_path: there is no {(folder / ADAPTER_SETTINGS).absolute()}. {fix}"
            )
        try:
            settings = json.loads((folder / ADAPTER_SETTINGS).read_bytes())
            self.settings: dict[str, Any] = DEFAULT_SETTINGS | settings
            pickled = folder / PICKLED_WEIGHTS_FILE
            if pickled.is_file() and not (folder / WEIGHTS_FILE).is_file():
                weights = torch.load(pickled, map_location="cpu", weights_only=True)
            else:
                weights = load_file(folder / WEIGHTS_FILE)
        except Exception as error:  # JSON, safetensors and pickle each fail in their own ways.
            raise UserError(
                f"lora_adapter_path: {folder} is damaged ({first_line(error)}). Copy it again."
            ) from None
        self._weights = {name.removeprefix(PREFIX): tensor for name, tensor in weights.items()}
        self.head = {
            name: self._weights.pop(name) for name in list(self._weights) if is_in_head(name)
        }
        """The whole `score` layer, which trains beside a reward model's adapter."""
        self._require_plain_lora()

    def was_trained_in_4bit(self) -> bool:
        """Return whether its file says that its base was in 4 bits. peft's own files do not say."""
        if not (self.folder / WEIGHTS_FILE).is_file():
            return False
        with safe_open(self.folder / WEIGHTS_FILE, "pt") as file:
            return NF4_MARK in (file.metadata() or {})

    def layers(self) -> list[str]:
        """Return the names of the adapted layers, as they are stored."""
        return list(dict.fromkeys(name.rsplit(".", 2)[0] for name in self._weights))

    def targets_parameter(self, name: str) -> bool:
        return any(
            f".{name}".endswith(f".{suffix}")
            for suffix in self.settings.get("target_parameters") or ()
        )

    def factors(self, layer: str, target: str) -> Factors:
        """Return a layer's matrices.

        `target` is the name by which peft has looked up its rank and alpha.
        """
        # It is slow to import, and most runs do not need it.
        from peft.utils.other import get_pattern_key

        ranks = self.settings.get("rank_pattern") or {}
        alphas = self.settings.get("alpha_pattern") or {}
        rank = ranks.get(get_pattern_key(ranks, target), self.settings["r"])
        alpha = alphas.get(get_pattern_key(alphas, target), self.settings["lora_alpha"])
        down, up = (self._weights[layer + suffix] for suffix in SUFFIXES)
        return Factors(down, up, rank, alpha, alpha / self.divisor(rank))

    def divisor(self, rank: int) -> float:
        """Return what alpha is divided by to give the scaling."""
        return math.sqrt(rank) if self.settings.get("use_rslora") else rank

    def shape_settings(self, layers: Mapping[str, Factors]) -> dict[str, Any]:
        """Return the settings with which peft gives each of these layers its rank and alpha."""
        rank, alpha = self.settings["r"], self.settings["lora_alpha"]
        optional = {
            "use_rslora": self.settings.get("use_rslora"),
            "rank_pattern": {name: one.rank for name, one in layers.items() if one.rank != rank},
            "alpha_pattern": {
                name: one.alpha for name, one in layers.items() if one.alpha != alpha
            },
        }
        used = {name: value for name, value in optional.items() if value}
        return {"r": rank, "lora_alpha": alpha, **used}

    def wrong_model_error(self, reason: str) -> UserError:
        base = self.settings.get("base_model_name_or_path") or "the model that it was trained on"
        return UserError(
            f"lora_adapter_path: {self.folder} is for another model: {reason}. Start from {base}."
        )

    def unsupported_error(self, reason: str) -> UserError:
        return UserError(
            f"lora_adapter_path: {self.folder} is not plain LoRA on inner linear layers, experts "
            f"or routers: {reason}. Merge it with peft, and name the result as the model's path."
        )

    def _require_plain_lora(self) -> None:
        if str(start := self.settings.get("init_lora_weights", True)).lower() not in KEEPS_BASE:
            raise UserError(
                f"lora_adapter_path: {self.folder} was initialised with {start}, so it may need "
                "other base weights than the published ones. Merge it with peft, or convert it to "
                "plain LoRA with peft's "
                "save_pretrained(path_initial_model_for_weight_conversion=...)."
            )
        unsupported = [name for name in UNSUPPORTED if self.settings.get(name)]
        if self.head:  # peft lists the head there. Any other module shows in the weights.
            unsupported = [name for name in unsupported if name != "modules_to_save"]
        unsupported += [name for name in self._weights if not name.endswith(SUFFIXES)]
        if unsupported or not self._weights:
            raise self.unsupported_error(
                f"it has {unsupported[0] if unsupported else 'no weights'}"
            )
        expected = {layer + suffix for layer in self.layers() for suffix in SUFFIXES}
        if missing := expected - self._weights.keys():
            raise UserError(
                f"lora_adapter_path: {self.folder} is damaged (it lacks {min(missing)}). Copy it "
                "again."
            )
