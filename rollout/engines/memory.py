"""Estimate the device memory that generation takes, apart from the weights."""

from dataclasses import dataclass
from typing import Any

from rollout.engines.settings import AdapterLimits
from rollout.engines.vllm.lora_support import slot_rank
from rollout.models.experts import choices_per_token
from rollout.models.linear_layers import adaptable_layers
from rollout.models.meta_model import first_layer_config, head_size, key_heads, recurrent_state_size

FP32_BYTES = 4
# Sampling holds the logits, several fp32 copies, a cumulative sum in fp64 and, for top-p, a sort's
# indices.
SAMPLING_BYTES_PER_LOGIT = 40


def cached_numbers_per_token(architecture: Any) -> int:
    """Return how many numbers the KV cache holds for one token, over all layers."""
    text = architecture.get_text_config()
    return 2 * text.num_hidden_layers * key_heads(text) * head_size(text)


def numbers_per_rank(network: Any) -> int:
    """Return the size of an adapter of rank 1 on every layer of a model, which may be on meta."""
    return sum(map(sum, adaptable_layers(network).values()))


def adapter_bytes(per_rank: int, limits: AdapterLimits, itemsize: int) -> int:
    """Return an upper bound on what the slots for adapters take on each of an engine's devices."""
    return limits.most_at_once * slot_rank(limits.max_rank) * per_rank * itemsize


@dataclass(frozen=True)
class GenerationMemory:
    """Upper bounds on the built-in engine's memory, in bytes per unit of work."""

    per_row: float
    per_cached_token: float
    per_prefill_token: float
    per_query_and_key: float

    @staticmethod
    def of(architecture: Any, itemsize: int) -> "GenerationMemory":
        """Derive the bounds from a model's config. `itemsize` is the size of its dtype in bytes."""
        text = architecture.get_text_config()

        def size(name: str) -> int:
            value = getattr(first_layer_config(text), name, None)
            return value if isinstance(value, int) else 0

        heads, cached = size("num_attention_heads"), cached_numbers_per_token(text)
        experts = choices_per_token(text)
        dense_width = size("intermediate_size") or 4 * text.hidden_size
        mlp_width = dense_width + experts * (size("moe_intermediate_size") or dense_width)
        hidden_width = max(text.hidden_size, heads * head_size(text))
        recurrent_states = recurrent_state_size(text) * text.num_hidden_layers
        # One layer at a time is copied as its cache grows, and repeated for each query head during
        # prefill.
        copied = cached / text.num_hidden_layers + 2 * heads * head_size(text)
        # A fused kernel needs only the mask. Eager attention holds each head's scores and their
        # softmax.
        scored_heads = heads if text._attn_implementation == "eager" else 1
        return GenerationMemory(
            per_row=SAMPLING_BYTES_PER_LOGIT * text.vocab_size + FP32_BYTES * recurrent_states,
            per_cached_token=itemsize * (cached + copied),
            per_prefill_token=itemsize * 4 * mlp_width + FP32_BYTES * (8 + experts) * hidden_width,
            per_query_and_key=2 * FP32_BYTES * scored_heads,
        )

    def total(self, rows: int, width: int, prefill_tokens: int) -> float:
        """Return the bytes for `rows` of `width` tokens, with `prefill_tokens` in one pass."""
        per_token = self.per_prefill_token + width * self.per_query_and_key
        in_flight = max(prefill_tokens, rows) * per_token
        return rows * (self.per_row + width * self.per_cached_token) + in_flight
