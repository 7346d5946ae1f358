"""Replace the weights of a model that vLLM runs, one layer at a time."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from vllm.config import set_current_vllm_config
from vllm.model_executor.layers.fused_moe.routed_experts import RoutedExperts
from vllm.model_executor.model_loader.reload import (
    finalize_layerwise_reload,
    initialize_layerwise_reload,
)

from rollout.engines.base import require_all_loaded
from rollout.engines.vllm import cpu as vllm_cpu
from rollout.models.specs import ModelSpec, Weights


@torch.no_grad()
def reload_weights(worker: Any, weights: Weights, spec: ModelSpec, on_cpu: bool) -> None:
    """Do what vLLM's `reload_weights` does, but raise where it only warns of a missing weight."""
    model, model_config, held_back = worker.get_model(), worker.vllm_config.model_config, []

    def layerwise() -> Iterator[tuple[str, Tensor]]:
        for name, tensor in spec.vllm_weights(weights) if spec.vllm_weights else weights:
            if name.endswith(spec.vllm_loads_last):
                # A view would keep its whole transfer bucket alive.
                held_back.append((name, tensor.clone()))
            else:
                yield name, tensor

    with set_current_vllm_config(worker.vllm_config):
        initialize_layerwise_reload(model)
        _expect_no_padding(model)
        loaded = model.load_weights(layerwise())
        finalize_layerwise_reload(model, model_config)
        if held_back:
            # vLLM copies these directly, so they come after the layerwise reload, which would lose
            # them.
            loaded |= model.load_weights(held_back)
            _refresh_sinks(model, model_config.dtype)
        if on_cpu:
            vllm_cpu.repack(model)
    # Qwen3-VL adds these to every token, and relies on their being zero. Sleep drops their
    # contents.
    for buffer in getattr(model, "deepstack_input_embeds", ()):
        buffer.zero_()
    if loaded is not None and model_config.quantization is None:  # Scales are never sent.
        require_all_loaded({name for name, _ in model.named_parameters()} - loaded)


def _expect_no_padding(model: Any) -> None:
    """Tell vLLM how many numbers each tensor of experts gets.

    It holds a layer's new weights until all have come. In fp8 it counts the padding too, so it
    would hold those of every layer until the sync ends.
    """
    for layer in model.modules():
        if not isinstance(layer, RoutedExperts):
            continue
        config = layer.moe_config
        hidden, inner = config.hidden_dim_unpadded, config.intermediate_size_per_partition_unpadded
        up = config.w13_num_shards * inner
        per_expert = {
            "w13_weight": up * hidden,
            "w2_weight": hidden * inner,
            "w13_bias": up,
            "w2_bias": hidden,
        }
        for name, weight in layer.named_parameters(recurse=False):
            if name in per_expert and not hasattr(weight, "weight_loader_numel"):
                weight.weight_loader_numel = len(weight) * per_expert[name]


def _refresh_sinks(model: Any, dtype: torch.dtype) -> None:
    """Let attention copy its sinks again.

    FlashInfer keeps them in fp32, and has copied the old ones.
    """
    for layer in model.modules():
        if getattr(layer, "has_sink", False):
            layer.impl.process_weights_after_loading(dtype)
