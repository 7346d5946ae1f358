"""The sizes of a model that determine its memory, read from its meta model."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from config.schema import ACTOR_ROLE
from rollout.models.experts import choices_per_token, expert_count, fused_experts
from rollout.models.meta_model import (
    head_size,
    key_heads,
    linear_attention_layers,
    recurrent_state_size,
)
from rollout.models.vision import towers
from workers.models.adapter import Adapter
from workers.models.probe import obstacles_to_packing
from workers.roles import Roles, distinct_roles


@dataclass(frozen=True)
class Shape:
    """The parameter counts and layer sizes of a model, as far as the memory estimate needs them."""

    parameters: int
    adapter_parameters: int
    """The parameters of the launch's LoRA adapter or, without one, of an adapter of rank 32."""
    root_parameters: int
    """The parameters outside the transformer blocks, such as the embeddings and the head."""
    block_parameters: int
    """The parameters of the largest block."""
    layers: int
    hidden_size: int
    heads: int
    kv_heads: int
    query_size: int
    """The width of a layer's queries, over all heads."""
    key_size: int
    """The width of a layer's keys, over all heads."""
    mlp_size: int
    """The total intermediate size of the MLPs or experts that one token goes through in a block."""
    active_experts: int
    """The experts that a token is routed to, or 0 in a dense model."""
    has_qk_norm: bool
    vocab_size: int
    cached_layers: int
    """The layers that have a KV cache, which those with linear attention lack."""
    is_packable: bool
    """Whether its rows can be packed into one sequence. Otherwise a micro-batch holds one row."""
    state_size: int = 0
    """The numbers in the recurrent state of one sequence in one layer with linear attention."""
    delta_size: int = 0
    """The width of such a layer's values, over all heads."""
    experts: int = 0
    """The fused experts of a layer, which expert parallelism can divide."""
    expert_layers: int = 0
    expert_parameters: int = 0
    """The parameters of one layer's fused experts."""

    def on_expert_rank(self, expert_ranks: int) -> "Shape":
        """Return the shape without the experts that other ranks of its group hold."""
        elsewhere = self.expert_parameters - self.expert_parameters // expert_ranks
        parameters = self.parameters - self.expert_layers * elsewhere
        return replace(
            self, parameters=parameters, block_parameters=self.block_parameters - elsewhere
        )

    @staticmethod
    def of(network: Any, adapter_parameters: int | None = None) -> "Shape":
        """Read the sizes from a transformers model, which may be on the meta device."""
        text, tower = network.config.get_text_config(), set(towers(network).modules())
        block_classes = network._no_split_modules or ()
        blocks = [
            part
            for part in network.modules()
            if type(part).__name__ in block_classes and part not in tower
        ]
        block_sizes = [
            sum(parameter.numel() for parameter in block.parameters()) for block in blocks
        ]
        parameters = sum(parameter.numel() for parameter in network.parameters())
        heads, experts = getattr(text, "num_attention_heads", 1), choices_per_token(text)
        kv_heads = key_heads(text)
        dense = getattr(text, "intermediate_size", None) or 4 * text.hidden_size
        routed = experts * (getattr(text, "moe_intermediate_size", None) or dense)
        linears = [
            layer
            for block in blocks
            for layer in block.modules()
            if isinstance(layer, torch.nn.Linear)
        ]
        fused = fused_experts(network)
        return Shape(
            parameters=parameters,
            adapter_parameters=adapter_parameters
            or 32 * sum(sum(layer.weight.shape) for layer in linears),
            root_parameters=parameters - sum(block_sizes),
            block_parameters=max(block_sizes, default=0),
            layers=text.num_hidden_layers,
            hidden_size=text.hidden_size,
            heads=heads,
            kv_heads=kv_heads,
            query_size=heads * head_size(text),
            key_size=kv_heads * head_size(text),
            mlp_size=routed + (getattr(text, "shared_expert_intermediate_size", None) or 0)
            if experts
            else dense,
            active_experts=experts,
            has_qk_norm=any(name.endswith("q_norm") for name, _ in network.named_modules()),
            vocab_size=text.vocab_size,
            cached_layers=text.num_hidden_layers - linear_attention_layers(text),
            state_size=recurrent_state_size(text),
            delta_size=(getattr(text, "linear_num_value_heads", None) or 0)
            * getattr(text, "linear_value_head_dim", 0),
            is_packable=next(obstacles_to_packing(network), None) is None,
            experts=expert_count(network),
            expert_layers=len(fused),
            expert_parameters=sum(
                parameter.numel() for layer in fused[:1] for parameter in layer.parameters()
            ),
        )


def shapes_of(roles: Roles) -> dict[str, Shape]:
    """Return the shape of every model that the workers will hold, by role. No weights are read."""
    shapes = {}
    for name, role in distinct_roles(roles).items():
        network = role.meta_model()
        shapes[name] = Shape.of(
            network, Adapter(network, role.model).parameter_count if role.model.uses_lora else None
        )
    return {name: shapes.get(name, shapes[ACTOR_ROLE]) for name in roles}
