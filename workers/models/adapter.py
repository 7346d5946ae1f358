"""A LoRA adapter of peft's layers, inserted while a model loads and merged when it is exported."""

import copy
import itertools
import re
import warnings
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers.pytorch_utils import Conv1D

from config.errors import UserError, suggestion
from config.schema import ModelConfig
from rollout.models.classifier import HEAD
from rollout.models.experts import expert_layers, fused_experts
from rollout.models.meta_model import text_only_name
from rollout.models.specs import spec_of
from rollout.models.vision import towers, vision_tower
from workers.experts.adapter import ADAPTER_NAME, SIDES, ExpertAdapter, MatrixAdapter
from workers.models.adapter_files import PREFIX, StoredAdapter, peft_settings, write_adapter
from workers.models.adapter_fit import fitted
from workers.models.merged_adapters import Updates
from workers.runtime.rounding import round_without_bias


class Adapter:
    """The LoRA layers of one model, either new or loaded from `lora_adapter_path`.

    They stay out of the model until `attach`, so that the base weights load under their original
    names.
    """

    def __init__(self, network: Any, config: ModelConfig, seed: int = 0) -> None:
        # It is slow to import, and most runs do not need it.
        from peft import LoraConfig, inject_adapter_in_model
        from peft.tuners.lora.layer import ParamWrapper

        self._network, self._seed = network, seed
        self._is_4bit = config.load_in_4bit
        stored = StoredAdapter(config.lora_adapter_path) if config.lora_adapter_path else None
        self._has_head = hasattr(network, HEAD)
        """Whether the model is a classifier, whose head is trained whole and saved with this."""
        self._stored_head = stored.head if stored else {}
        if stored and stored.head and not self._has_head:
            raise stored.wrong_model_error("it is a reward model's")
        excluded = {network.get_output_embeddings(), getattr(network, HEAD, None)}
        if config.freeze_vision_tower and not stored and (tower := vision_tower(network)):
            excluded.update(tower.modules())
        if not (spec_of(network.config).images or stored):
            excluded.update(towers(network).modules())
        linears = [
            name
            for name, layer in network.named_modules()
            if isinstance(layer, nn.Linear | Conv1D) and layer not in excluded
        ]
        matrices = _adaptable_matrices(network)
        self._factors = fitted(stored, network, set(linears), matrices) if stored else {}
        if stored:
            shape_settings = stored.shape_settings(self._factors)
            targets = [name for name in linears if name in self._factors]
            parameters = [name for name in matrices if name in self._factors]
        else:
            shape_settings = {"r": config.lora_rank, "lora_alpha": config.lora_alpha}
            targets = _target_layers(linears, config)
            parameters = _target_parameters(matrices, config.target_parameters or [], config.path)
        self._settings = peft_settings(shape_settings, config.path, targets)
        if parameters:
            self._settings["target_parameters"] = parameters
        # peft warns that it transposes a Conv1D, which is right.
        with warnings.catch_warnings(action="ignore"):
            inject_adapter_in_model(
                LoraConfig(**copy.deepcopy(self._settings)), network, low_cpu_mem_usage=True
            )
        if self._has_head:
            self._settings |= {"task_type": "SEQ_CLS", "modules_to_save": [HEAD]}
        self._layers: dict[str, Any] = {name: network.get_submodule(name) for name in targets}
        wrappers = {
            name: layer
            for name, layer in network.named_modules()
            if isinstance(layer, ParamWrapper)
        }
        self._on_matrices = {
            name: (MatrixAdapter if layer.parameter_name == "weight" else ExpertAdapter)(
                name, layer
            )
            for name, layer in wrappers.items()
        }
        self.parameter_count = sum(
            matrix.weight.numel() for _, matrix in _matrices(self._layers | wrappers)
        )
        for name, layer in (self._layers | wrappers).items():
            if stored:
                self._require_shapes(stored, name, layer)
        for name, layer in self._layers.items():
            network.set_submodule(name, layer.base_layer)
        for adapter in self._on_matrices.values():
            network.set_submodule(adapter.module_name, adapter.module)
        self._set_stored_head()

    def attach(self, part: nn.Module) -> nn.Module:
        """Freeze a part that has just been loaded, insert its LoRA layers, and return it."""
        modules = set(part.modules())
        for parameter in part.parameters():
            if not isinstance(parameter, DTensor):
                parameter.requires_grad_(False)
        for name, layer in self._layers.items():
            if layer.base_layer in modules and layer not in modules:
                self._fill(name, layer)
                self._network.set_submodule(name, layer)
        for name, adapter in self._on_matrices.items():
            if adapter.module in modules and not adapter.is_attached:
                self._fill(name, adapter.wrapper)
                adapter.attach(
                    *(getattr(adapter.wrapper, side).pop(ADAPTER_NAME).weight for side in SIDES)
                )
        if part is self._network:  # The base's own head, if it has one, has been loaded since.
            self._set_stored_head()
        return part

    @contextmanager
    def disabled(self) -> Iterator[None]:
        """Disable the adapter within the block, so that the model computes as its base does."""
        trainable = {matrix: matrix.weight.requires_grad for _, matrix in _matrices(self._layers)}
        self._enable(False)
        try:
            yield
        finally:
            self._enable(True)
            # peft also unfreezes a frozen vision tower's.
            for matrix, was_trainable in trainable.items():
                matrix.requires_grad_(was_trainable)

    def merge(self, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        """Turn some unsharded tensors of the adapted model into those of an equal plain model."""
        merged = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items()}
        for name, layer in self._layers.items():
            if (base := tensors.get(f"{name}.base_layer.weight")) is not None:
                matrices = (merged.pop(f"{name}.{side}.{ADAPTER_NAME}.weight") for side in SIDES)
                # An export reads them in fp32, and must merge the rounded ones that the engine got.
                down, up = (matrix.to(base.dtype).float() for matrix in matrices)
                factors = (down.T, up.T) if layer.fan_in_fan_out else (up, down)
                exact = torch.addmm(base.float(), *factors, alpha=layer.scaling[ADAPTER_NAME])
                merged[f"{name}.weight"] = round_without_bias(exact, base.dtype, name)
        for adapter in self._on_matrices.values():
            adapter.merge_into(merged)
        return merged

    def weights(self) -> dict[str, Tensor]:
        """Return the adapter's matrices, which may be shards, under their names in peft's file."""
        weights = {name: matrix.weight for name, matrix in _matrices(self._layers)}
        for name, adapter in self._on_matrices.items():
            weights |= {f"{name}.{side}.weight": adapter.matrix(side) for side in SIDES}
        if self._has_head:
            weights |= dict(getattr(self._network, HEAD).named_parameters(HEAD))
        return {PREFIX + name: weight.detach() for name, weight in weights.items()}

    def updates(self, weights: dict[str, Tensor]) -> Updates:
        """Return what the unsharded `weights` add to each linear layer."""
        updates = {}
        for name, layer in self._layers.items():
            down, up = (weights[f"{PREFIX}{name}.{side}.weight"] for side in SIDES)
            updates[name] = down, up * layer.scaling[ADAPTER_NAME]
        return updates

    def stored_updates(self) -> Updates:
        """Return what the adapter of `lora_adapter_path` adds, whatever names its file has."""
        return {
            name: (self._factors[name].down, self._factors[name].up * layer.scaling[ADAPTER_NAME])
            for name, layer in self._layers.items()
        }

    def write(self, weights: dict[str, Tensor], target: Path) -> None:
        """Save the unsharded `weights` and the adapter's config in a new folder, as peft does."""
        weights = dict(weights)
        for (name, adapter), side in itertools.product(self._on_matrices.items(), SIDES):
            key = f"{PREFIX}{name}.{side}.weight"
            weights[key] = adapter.in_peft_layout(side, weights[key])
        write_adapter(weights, self._settings, self._is_4bit, target)

    def _set_stored_head(self) -> None:
        if self._stored_head:
            self._network.load_state_dict(self._stored_head, strict=False, assign=True)

    def _enable(self, is_enabled: bool) -> None:
        for layer in self._layers.values():
            layer.enable_adapters(is_enabled)
        for adapter in self._on_matrices.values():
            adapter.enable(is_enabled)

    @torch.no_grad()
    def _fill(self, name: str, layer: Any) -> None:
        """Give a layer its initial or stored matrices, in fp32 and the same on every rank."""
        matrices = {"lora_A": layer.lora_A[ADAPTER_NAME], "lora_B": layer.lora_B[ADAPTER_NAME]}
        for matrix in matrices.values():
            matrix.weight = nn.Parameter(torch.empty(matrix.weight.shape, dtype=torch.float32))
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(layer_seed(self._seed, name))
            layer.reset_lora_parameters(ADAPTER_NAME, True)
        if self._factors:
            for side, stored in self._stored_matrices(name).items():
                matrices[side].weight.copy_(stored)

    def _stored_matrices(self, name: str) -> dict[str, Tensor]:
        target = self._on_matrices[name].target if name in self._on_matrices else name
        return {"lora_A": self._factors[target].down, "lora_B": self._factors[target].up}

    def _require_shapes(self, stored: StoredAdapter, name: str, layer: Any) -> None:
        for side, matrix in self._stored_matrices(name).items():
            found = list(matrix.shape)
            needed = list(getattr(layer, side)[ADAPTER_NAME].weight.shape)
            if found != needed:
                raise stored.wrong_model_error(
                    f"its {name}.{side} has the shape {found}, and this model needs {needed}"
                )


def layer_seed(seed: int, name: str) -> int:
    """Return the seed of a layer's starting values, which no other layer has a part in."""
    return zlib.crc32(f"{seed}/{name}".encode())


def _matrices(layers: dict[str, Any]) -> Iterator[tuple[str, nn.Linear]]:
    for name, layer in layers.items():
        yield from ((f"{name}.{side}.weight", getattr(layer, side)[ADAPTER_NAME]) for side in SIDES)


def _target_layers(linears: list[str], config: ModelConfig) -> list[str]:
    """Return the linear layers' names that match `target_modules` and not `exclude_modules`.

    Each entry must match a layer, whereas peft would accept a misspelt name as long as another one
    matches.
    """
    is_all = config.target_modules in ("all-linear", ["all-linear"])
    wanted = ".*" if is_all else config.target_modules
    kinds = list(dict.fromkeys(name.rpartition(".")[2] for name in linears))
    for entry in [wanted] if isinstance(wanted, str) else wanted:
        pattern = entry if isinstance(wanted, str) else [entry]
        if not _matching(linears, pattern, "target_modules"):
            raise UserError(
                f"target_modules: {entry} matches no linear layer of "
                f"{config.path}.{suggestion(entry, kinds)} It has {', '.join(kinds)}. Fused "
                "experts go in target_parameters. Embeddings and the head take none."
            )
    excluded = set(_matching(linears, config.exclude_modules, "exclude_modules"))
    targets = [
        name for name in _matching(linears, wanted, "target_modules") if name not in excluded
    ]
    if not (targets or config.target_parameters):
        raise UserError(
            f"target_modules and exclude_modules leave no layer of {config.path} to train. Widen "
            "them."
        )
    return targets


def _adaptable_matrices(network: nn.Module) -> list[str]:
    """Return the names of the experts' stacked matrices, and of their routers' weights."""
    weights = [weight for experts in fused_experts(network) for weight in experts.parameters()]
    matrices = {weight for weight in weights if weight.ndim == 3}
    for _, _, router in expert_layers(network):
        if router is not None and hasattr(router, "weight") and not isinstance(router, nn.Linear):
            matrices.add(router.weight)
    return [name for name, weight in network.named_parameters() if weight in matrices]


def _target_parameters(stacks: list[str], wanted: list[str], path: str) -> list[str]:
    """Return the whole names of the matrices that match.

    An adapter of the language model alone has shorter ones.
    """
    kinds = dict.fromkeys(re.findall(r"\w+(?:\.weight)?$", name)[0] for name in stacks)
    names = {text_only_name(name): name for name in stacks} | {name: name for name in stacks}
    for suffix in wanted:
        if not _matching(list(names), [suffix], "target_parameters"):
            raise UserError(
                f"target_parameters: {suffix} matches no matrix of fused experts or routers. "
                f"{path} has {', '.join(kinds) or 'none'}."
            )
    return sorted({names[name] for name in _matching(list(names), wanted, "target_parameters")})


def _matching(names: list[str], pattern: str | list[str], key: str) -> list[str]:
    """Return the names that match.

    As in peft, a list holds suffixes and a string is a regex, or here a suffix too.
    """
    if not isinstance(pattern, str):
        return [
            name for name in names if any(f".{name}".endswith(f".{suffix}") for suffix in pattern)
        ]
    try:
        regex = re.compile(pattern)
    except re.error as error:
        raise UserError(
            f"{key}: {pattern} is no regular expression ({error}). Fix it, or give a list."
        ) from None
    return [name for name in names if regex.fullmatch(name) or f".{name}".endswith(f".{pattern}")]
