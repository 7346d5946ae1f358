"""A LoRA adapter: peft's layers, put into a model while it loads, and merged into its weights on their way out."""

import copy
import json
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from config.errors import UserError, suggestion
from config.schema import ModelConfig
from rollout.models.vision import vision_tower
from workers.models.adapter_files import PREFIX, SETTINGS_FILE, WEIGHTS_FILE, StoredAdapter

NAME = "default"


class Adapter:
    """Its layers stand aside until `attach`, so that the base weights load under their own names."""

    def __init__(self, network: Any, config: ModelConfig, seed: int = 0) -> None:
        from peft import LoraConfig, inject_adapter_in_model  # Slow to import, and most runs need none of it.

        self._network, self._seed = network, seed
        self._stored = StoredAdapter(config.lora_adapter_path) if config.lora_adapter_path else None
        linears = {
            name: layer
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer is not network.get_output_embeddings()
        }
        if config.freeze_vision_tower and not self._stored and (tower := vision_tower(network)):
            linears = {name: layer for name, layer in linears.items() if layer not in tower.modules()}
        self._settings = {
            **(
                self._stored.shape_settings
                if self._stored
                else {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
            ),
            "peft_type": "LORA",
            "task_type": "CAUSAL_LM",
            "base_model_name_or_path": config.path,
            "target_modules": self._stored.layers_among(linears) if self._stored else _targets(list(linears), config),
        }
        with warnings.catch_warnings(action="ignore"):  # That it transposes a Conv1D, as it should.
            inject_adapter_in_model(LoraConfig(**copy.deepcopy(self._settings)), network, low_cpu_mem_usage=True)
        self._layers: dict[str, Any] = {name: network.get_submodule(name) for name in self._settings["target_modules"]}
        self.parameter_count = sum(matrix.weight.numel() for _, matrix in self._matrices())
        if self._stored:
            self._stored.require_shapes({name: matrix.weight.shape for name, matrix in self._matrices()})
        for name, layer in self._layers.items():
            network.set_submodule(name, layer.base_layer)

    def attach(self, part: nn.Module) -> None:
        """`part` has just been loaded. It is frozen, and gets its layers: in fp32, and the same on every rank."""
        inside = set(part.modules())
        for parameter in part.parameters():
            if not isinstance(parameter, DTensor):
                parameter.requires_grad_(False)
        for name, layer in self._layers.items():
            if layer.base_layer in inside and layer not in inside:
                self._fill(name, layer)
                self._network.set_submodule(name, layer)

    @contextmanager
    def switched_off(self) -> Iterator[None]:
        trains = {matrix: matrix.weight.requires_grad for _, matrix in self._matrices()}
        for layer in self._layers.values():
            layer.enable_adapters(False)
        try:
            yield
        finally:
            for layer in self._layers.values():
                layer.enable_adapters(True)
            for matrix, did_train in trains.items():  # peft thaws a frozen tower's too.
                matrix.requires_grad_(did_train)

    def merge(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """From some whole tensors of the adapted model, those of a plain model that computes the same."""
        merged = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
        for name, layer in self._layers.items():
            if (base := tensors.get(f"{name}.base_layer.weight")) is not None:
                down, up = (merged.pop(f"{name}.lora_{side}.{NAME}.weight").float() for side in "AB")
                factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
                exact = torch.addmm(base.float(), *factors, alpha=layer.scaling[NAME])
                merged[f"{name}.weight"] = round_without_bias(exact, base.dtype, zlib.crc32(name.encode()))
        return merged

    def weights(self) -> dict[str, Tensor]:
        """As peft's file names them. They may be shards."""
        return {PREFIX + name: matrix.weight.detach() for name, matrix in self._matrices()}

    def write(self, weights: dict[str, Tensor], target: Path) -> None:
        target.mkdir(parents=True)
        save_file(weights, target / WEIGHTS_FILE, metadata={"format": "pt"})
        (target / SETTINGS_FILE).write_text(json.dumps(self._settings, indent=2))

    def _matrices(self) -> Iterator[tuple[str, nn.Linear]]:
        for name, layer in self._layers.items():
            yield f"{name}.lora_A.weight", layer.lora_A[NAME]
            yield f"{name}.lora_B.weight", layer.lora_B[NAME]

    @torch.no_grad()
    def _fill(self, name: str, layer: Any) -> None:
        sides = {"lora_A": layer.lora_A[NAME], "lora_B": layer.lora_B[NAME]}
        for matrix in sides.values():
            matrix.weight = nn.Parameter(torch.empty(matrix.weight.shape, dtype=torch.float32))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(zlib.crc32(f"{self._seed}/{name}".encode()))
            layer.reset_lora_parameters(NAME, True)
        for side, matrix in sides.items() if self._stored else ():
            matrix.weight.copy_(self._stored.weights[f"{name}.{side}.weight"])  # type: ignore[union-attr]


def round_without_bias(exact: Tensor, dtype: torch.dtype, seed: int) -> Tensor:
    """The base weights lie on bf16's grid, so rounding to the nearest would drop every small update whole."""
    if dtype != torch.bfloat16:
        return exact.to(dtype)
    random = torch.Generator(exact.device).manual_seed(seed)
    bits = torch.randint(2**16, exact.shape, generator=random, dtype=torch.int32, device=exact.device)
    return bits.add_(exact.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32).to(dtype)


def _targets(linears: list[str], config: ModelConfig) -> list[str]:
    """peft would let a misspelt name pass as long as another one matches."""
    wanted = ".*" if config.target_modules in ("all-linear", ["all-linear"]) else config.target_modules
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in linears))
    for pattern in [wanted] if isinstance(wanted, str) else wanted:
        if not _matching(linears, pattern if isinstance(wanted, str) else [pattern], "target_modules"):
            raise UserError(
                f"target_modules: {pattern} matches no linear layer of {config.path}.{suggestion(pattern, kinds)} "
                f"It has {', '.join(kinds)}. Embeddings, the head and fused experts take no adapter."
            )
    excluded = set(_matching(linears, config.exclude_modules, "exclude_modules"))
    if not (targets := [name for name in _matching(linears, wanted, "target_modules") if name not in excluded]):
        raise UserError(f"target_modules and exclude_modules leave no layer of {config.path} to train. Widen them.")
    return targets


def _matching(names: list[str], pattern: str | list[str], key: str) -> list[str]:
    """As in peft, a list holds the ends of names, and text is a regular expression. Here it may be an end too."""
    ends = tuple(f".{end}" for end in ([pattern] if isinstance(pattern, str) else pattern))
    try:
        whole = re.compile(pattern if isinstance(pattern, str) else "")
    except re.error as error:
        raise UserError(f"{key}: {pattern} is no regular expression ({error}). Mend it, or give a list.") from None
    return [name for name in names if whole.fullmatch(name) or f".{name}".endswith(ends)]
