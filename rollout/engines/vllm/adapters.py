"""Put adapters into the slots of vLLM's own LoRA support.

vLLM would read a folder in the middle of a step, where an error ends the engine. It would also
ignore the layers that it cannot adapt.
"""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from vllm.lora.layers import BaseLayerWithLoRA
from vllm.lora.lora_model import LoRAModel
from vllm.lora.lora_weights import LoRALayerWeights
from vllm.lora.request import LoRARequest
from vllm.lora.utils import parse_fine_tuned_lora_name
from vllm.model_executor.layers.fused_moe import FusedMoEConfig
from vllm.model_executor.layers.fused_moe import layer as experts_layer
from vllm.v1.kv_cache_interface import KVCacheConfig

from config.errors import UserError, first_line
from config.schema import ROLLOUT
from rollout.engines.adapters import Updates
from rollout.engines.vllm.lora_support import OTHER_ENGINE
from rollout.models.meta_model import text_only_name
from rollout.models.specs import ModelSpec


@contextmanager
def starting_with_slots() -> Iterator[None]:
    """Prepare an engine that is built within this context for adapters, or say why it has none."""
    try:
        with (
            # Attention gives the unused end of a block a weight of 0. That does not hide a NaN
            # which a diverged adapter has left there.
            patch.object(KVCacheConfig, "needs_kv_cache_zeroing", True),
            patch.object(experts_layer, "FusedMoEConfig", _experts_without_lora),
        ):
            yield
    except ValueError as error:
        if "LoRA" not in str(error):
            raise
        raise UserError(
            f"vLLM cannot run adapters on this model ({first_line(error)}). {OTHER_ENGINE}"
        ) from None


def _experts_without_lora(**settings: Any) -> FusedMoEConfig:
    """Keep the experts' usual kernels, as they get no adapters. Those for LoRA need a GPU."""
    return FusedMoEConfig(**settings | {"is_lora_enabled": False})


class VllmAdapters:
    """The adapters in a model runner. The caller leaves a slot free for each that it adds."""

    def __init__(self, runner: Any, spec: ModelSpec) -> None:
        self.requests: dict[str, LoRARequest] = {}
        """What a request gives vLLM for each adapter. No id is used twice."""
        self._runner, self._is_text_only = runner, spec.vllm_has_text_class
        self._manager = manager = runner.lora_manager._adapter_manager
        self._layers = {*manager.modules, *itertools.chain(*manager.packed_modules.values())}
        mapper = getattr(manager.model, "hf_to_vllm_mapper", None)
        self._mapper = mapper and mapper.get_rename_mapper()
        self._ids = itertools.count(manager.lora_slots + 1)  # vLLM warms up with the lower ones.
        self.reset()

    def add(self, name: str, updates: Updates) -> None:
        dtype, weights = self._manager.lora_config.lora_dtype, {}
        for layer, (down, up) in updates.items():
            if (own_name := self._own_name(layer)) not in self._layers:
                raise UserError(
                    f"{name} adapts {layer}, which vLLM cannot do in this model. Leave that layer "
                    f"out, or use the built-in engine with {ROLLOUT}.name=hf."
                )
            rank = len(down)
            weights[own_name] = LoRALayerWeights(own_name, rank, rank, down.to(dtype), up.to(dtype))
        number = next(self._ids)
        highest_rank = max(layer.rank for layer in weights.values())
        # vLLM copies it to a slot on the device when the first of its requests runs.
        self._manager.add_adapter(LoRAModel(number, highest_rank, weights))
        self.requests[name] = LoRARequest(str(number), number, name)

    def remove(self, name: str) -> None:
        if request := self.requests.pop(name, None):
            self._manager.remove_adapter(request.lora_int_id)

    def reset(self) -> None:
        """Forget all adapters, and restore the indices on the device, which a sleep drops."""
        self.requests.clear()
        self._runner.reset_lora_state()

    @contextmanager
    def unwrapped(self) -> Iterator[None]:
        """Take vLLM's wrappers out of the model, since they change the names of its parameters."""
        places = [
            (parent, name, child)
            for parent in self._manager.model.modules()
            for name, child in parent._modules.items()
            if isinstance(child, BaseLayerWithLoRA)
        ]
        for parent, name, wrapper in places:
            setattr(parent, name, wrapper.base_layer)
        try:
            yield
        finally:
            for parent, name, wrapper in places:
                setattr(parent, name, wrapper)

    def _own_name(self, layer: str) -> str:
        layer = text_only_name(layer) if self._is_text_only else layer
        return parse_fine_tuned_lora_name(f"{layer}.lora_A.weight", self._mapper)[0]
