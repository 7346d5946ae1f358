"""What a model's memory follows from, read off its skeleton."""

from dataclasses import dataclass
from typing import Any

import torch

from config.schema import Config
from rollout.models.meta_model import build_meta_model, head_size, read_architecture
from rollout.models.vision import vision_tower
from trainer.models import all_models
from workers.models.adapter import Adapter
from workers.models.probe import obstacles_to_packing


@dataclass(frozen=True)
class Shape:
    parameters: int
    adapter: int
    """Parameters of the launch's adapter, or else of one of rank 32."""
    root: int
    """Parameters outside the blocks."""
    block: int
    """Parameters of the largest."""
    layers: int
    hidden: int
    heads: int
    queries: int
    keys: int
    """The width of a layer's queries, and of its keys."""
    inner: int
    """The width of the feed-forward layers that one token passes in a block."""
    experts: int
    """Those that a token passes."""
    norms_heads: bool
    vocabulary: int
    key_heads: int
    cached_layers: int
    """Those with a key-value cache, which linear attention lacks."""
    is_packable: bool

    @staticmethod
    def of(network: Any, adapter: int | None = None) -> "Shape":
        text, tower = network.config.get_text_config(), set((vision_tower(network) or torch.nn.Module()).modules())
        kinds = network._no_split_modules or ()
        blocks = [part for part in network.modules() if type(part).__name__ in kinds and part not in tower]
        sizes = [sum(parameter.numel() for parameter in block.parameters()) for block in blocks]
        parameters = sum(parameter.numel() for parameter in network.parameters())
        heads, experts = getattr(text, "num_attention_heads", 1), getattr(text, "num_experts_per_tok", None) or 0
        key_heads = getattr(text, "num_key_value_heads", None) or heads
        dense = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        sparse = experts * (getattr(text, "moe_intermediate_size", None) or dense)
        linears = [layer for block in blocks for layer in block.modules() if isinstance(layer, torch.nn.Linear)]
        return Shape(
            parameters,
            adapter or 32 * sum(layer.in_features + layer.out_features for layer in linears),
            parameters - sum(sizes),
            max(sizes, default=0),
            text.num_hidden_layers,
            text.hidden_size,
            heads,
            heads * head_size(text),
            key_heads * head_size(text),
            sparse + (getattr(text, "shared_expert_intermediate_size", None) or 0) if experts else dense,
            experts,
            any(name.endswith("q_norm") for name, _ in network.named_modules()),
            text.vocab_size,
            key_heads,
            text.num_hidden_layers - list(getattr(text, "layer_types", None) or ()).count("linear_attention"),
            next(obstacles_to_packing(network), None) is None,
        )


def shapes_of(config: Config) -> dict[str, Shape]:
    """Of every model that the workers will hold, by role."""
    shapes = {}
    for role, model in all_models(config).items():
        settings = model.settings
        architecture = read_architecture(model.folder(weights=False), settings)
        network = build_meta_model(architecture, torch.float32, settings.trust_remote_code, model.kind)
        shapes[role] = Shape.of(network, Adapter(network, settings).parameter_count if settings.uses_lora else None)
    copies = ["ref"] * config.needs_reference + ["teacher"] * bool(config.distillation)
    return shapes | {role: shapes["actor"] for role in copies if role not in shapes}
