"""What the driver needs to know of a model, to plan its micro-batches and to count their FLOPs."""

import math
from dataclasses import dataclass

import numpy as np
import torch

from rollout.batch import Batch
from rollout.models.experts import choices_per_token
from rollout.models.meta_model import context_window, head_size
from rollout.models.vision import towers
from workers.models.nf4 import nf4_layers
from workers.models.sharded_model import ShardedModel
from workers.models.token_model import PolicyModel


@dataclass(frozen=True)
class ModelInfo:
    """The properties of a loaded model that a worker reports to the driver."""

    kernel: str | None
    unpackable_because: str | None
    token_flops: float
    """The FLOPs of the blocks' matrices for one token's forward pass."""
    head_flops: float
    key_flops: float
    """The FLOPs of attention in all layers for one query and one key."""
    device_flops: float
    context: int | None = None
    """The model's context window in tokens."""
    has_adapter: bool = False
    sequence_ranks: int = 1
    is_fp32: bool = False
    is_fp16: bool = False
    vocab_size: int = 0

    @staticmethod
    def of(model: ShardedModel) -> "ModelInfo":
        network = model.module.network
        text, embedding = network.config.get_text_config(), network.get_input_embeddings().weight
        tables = [
            layer.weight for layer in network.modules() if isinstance(layer, torch.nn.Embedding)
        ]
        left_out = {*tables, *towers(network).parameters()}
        # A matrix of three dimensions holds experts, of which a token meets only a few.
        active = choices_per_token(text) or 1
        weights = sum(
            parameter.numel() * (active / len(parameter) if parameter.ndim == 3 else 1)
            for parameter in network.base_model.parameters()
            if parameter.ndim > 1 and parameter not in left_out
        )
        weights += sum(math.prod(layer.weight_shape) for layer in nf4_layers(network))
        query_size = getattr(text, "num_attention_heads", 1) * head_size(text)
        return ModelInfo(
            model.module.kernel.__name__.removesuffix("_kernel") if model.module.kernel else None,
            model.unpackable_because,
            token_flops=2 * weights,
            head_flops=2 * embedding.numel() if isinstance(model.module, PolicyModel) else 0,
            key_flops=4 * text.num_hidden_layers * query_size,
            device_flops=model.device.flops,
            context=context_window(text),
            has_adapter=model.adapter is not None,
            sequence_ranks=model.sequence_ranks,
            is_fp32=model.device.dtype == torch.float32,
            is_fp16=model.device.dtype == torch.float16,
            vocab_size=len(embedding),
        )

    def forward_flops(self, batch: Batch) -> float:
        """Return the fewest FLOPs for these rows: each prompt once, the head on trained tokens."""
        prompts = np.array(
            [len(prompt.token_ids) for prompt in batch.prompts.values()], dtype=float
        )
        responses = np.maximum(batch.lengths - 1.0, 0)
        keys = (prompts**2).sum() / 2 + (responses * (batch.prompt_lengths + responses / 2)).sum()
        tokens = prompts.sum() + responses.sum()
        return float(
            self.token_flops * tokens + self.head_flops * batch.mask.sum() + self.key_flops * keys
        )

    def update_flops(self, batch: Batch) -> float:
        """Return the FLOPs of an update.

        A backward pass costs two forward passes, or one if the weights are frozen.
        """
        return (2 if self.has_adapter else 3) * self.forward_flops(batch)
