"""The sizes of a model that determine its memory, read from its meta model."""

from typing import Any

from torch import nn

from config.schema import ACTOR_ROLE
from rollout.engines.memory import numbers_per_rank
from rollout.models.experts import choices_per_token, expert_count, fused_experts
from rollout.models.meta_model import (
    head_size,
    key_heads,
    linear_attention_layers,
    recurrent_state_size,
)
from rollout.models.vision import towers
from workers.models.adapter import Adapter
from workers.models.loading import blocks_of
from workers.models.probe import obstacles_to_packing
from workers.models.quantizer import quantizable_layers
from workers.roles import Roles, distinct_roles

SUGGESTED_LORA_RANK = 32


class Shape:
    """The parameter counts and layer sizes of a model, as far as the memory estimate needs them."""

    def __init__(self, network: Any, adapter_parameters: int | None = None) -> None:
        """Read the sizes from a transformers model, which may be on the meta device."""
        text = network.config.get_text_config()
        in_towers = set(towers(network).modules())
        blocks = nn.ModuleList(block for block in blocks_of(network) if block not in in_towers)
        self.parameters = parameter_count(network)
        self.root_parameters = self.parameters - sum(map(parameter_count, blocks))
        """The parameters outside the transformer blocks, such as the embeddings and the head."""
        self.block_parameters = max(map(parameter_count, blocks), default=0)
        """The parameters of the largest block."""
        sides = (sum(part.weight.shape) for part in blocks.modules() if isinstance(part, nn.Linear))
        self.adapter_parameters = adapter_parameters or SUGGESTED_LORA_RANK * sum(sides)
        """The parameters of the launch's LoRA adapter, or else of the one that advice suggests."""
        self.numbers_per_rank = numbers_per_rank(network)
        """The size of an engine's slot for an adapter, for each unit of its rank."""
        size_of = {layer: layer.weight.numel() for layer in quantizable_layers(network).values()}
        sizes = [
            [size_of[layer] for layer in block.modules() if layer in size_of] for block in blocks
        ]
        self.quantizable_parameters = sum(map(sum, sizes))
        """The parameters of the blocks that `load_in_4bit` applies to."""
        self.block_quantizable = max(map(sum, sizes), default=0)
        self.largest_quantizable = max((size for block in sizes for size in block), default=0)
        """The parameters of the largest such matrix."""
        self.layers = text.num_hidden_layers
        self.hidden_size = text.hidden_size
        self.vocab_size = text.vocab_size
        self.is_packable = next(obstacles_to_packing(network), None) is None
        """Whether its rows can be packed into one sequence. If not, a micro-batch holds one row."""

        self.heads = getattr(text, "num_attention_heads", 1)
        self.kv_heads = key_heads(text)
        self.query_size = self.heads * head_size(text)
        self.key_size = self.kv_heads * head_size(text)
        self.has_qk_norm = any(name.endswith("q_norm") for name, _ in network.named_modules())
        self.cached_layers = self.layers - linear_attention_layers(text)
        """The layers that have a KV cache, which those with linear attention lack."""
        self.state_size = recurrent_state_size(text)
        """The numbers in the recurrent state of one sequence in one layer with linear attention."""
        value_heads = getattr(text, "linear_num_value_heads", None) or 0
        self.delta_size = value_heads * getattr(text, "linear_value_head_dim", 0)
        """The width of such a layer's values, over all heads."""

        fused = fused_experts(network)
        self.experts = expert_count(network)
        """The fused experts of a layer, which expert parallelism can divide."""
        self.expert_layers = len(fused)
        self.expert_parameters = parameter_count(fused[0]) if fused else 0
        """The parameters of one layer's fused experts."""
        self.active_experts = choices_per_token(text)
        """The experts that a token is routed to, or 0 in a dense model."""
        self.mlp_size = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        """The total intermediate size of the MLPs or experts that a token meets in a block."""
        if self.active_experts:
            routed = getattr(text, "moe_intermediate_size", None) or self.mlp_size
            shared = getattr(text, "shared_expert_intermediate_size", None) or 0
            self.mlp_size = self.active_experts * routed + shared


def parameter_count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def shapes_of(roles: Roles) -> dict[str, Shape]:
    """Return the shape of every model that the workers will hold, by role. No weights are read."""
    shapes = {}
    for name, role in distinct_roles(roles).items():
        network = role.meta_model()
        adapter = Adapter(network, role.model) if role.model.uses_lora else None
        shapes[name] = Shape(network, adapter.parameter_count if adapter else None)
    return {name: shapes.get(name, shapes[ACTOR_ROLE]) for name in roles}
