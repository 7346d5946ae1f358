"""What generating with a model takes of a device's memory, beside the weights."""

from dataclasses import dataclass
from typing import Any

from rollout.models.meta_model import head_size

FP32 = 4
# Sampling holds the logits, several fp32 copies, a cumulative sum in fp64 and, for top-p, a sort's indices.
SAMPLING_BYTES_PER_LOGIT = 40


def cached_numbers_per_token(architecture: Any) -> int:
    """The keys and values of all layers."""
    text = architecture.get_text_config()
    key_heads = getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1)
    return 2 * text.num_hidden_layers * key_heads * head_size(text)


@dataclass(frozen=True)
class GenerationMemory:
    """Upper bounds for the built-in engine, in bytes."""

    per_row: float
    per_cached_token: float
    per_prefill_token: float
    per_query_and_key: float

    @staticmethod
    def of(architecture: Any, itemsize: int) -> "GenerationMemory":
        text = architecture.get_text_config()

        def size(name: str) -> int:
            return value if isinstance(value := getattr(text, name, None), int) else 0

        heads, cached = size("num_attention_heads"), cached_numbers_per_token(text)
        experts = size("num_experts_per_tok")
        dense = size("intermediate_size") or 4 * text.hidden_size
        inner = dense + experts * (size("moe_intermediate_size") or dense)
        state = size("linear_num_value_heads") * size("linear_key_head_dim") * size("linear_value_head_dim")
        # One layer at a time is copied as its cache grows, and repeated for each query head during prefill.
        copied = cached / text.num_hidden_layers + 2 * heads * head_size(text)
        return GenerationMemory(
            per_row=SAMPLING_BYTES_PER_LOGIT * text.vocab_size + FP32 * state * text.num_hidden_layers,
            per_cached_token=itemsize * (cached + copied),
            per_prefill_token=itemsize * 4 * inner
            + FP32 * (8 + experts) * max(text.hidden_size, heads * head_size(text)),
            # A fused kernel needs only the mask. Eager attention holds each head's scores and their softmax.
            per_query_and_key=2 * FP32 * (heads if text._attn_implementation == "eager" else 1),
        )

    def total(self, rows: int, width: int, prefill_tokens: int) -> float:
        """For rows that are all padded to `width` tokens, while `prefill_tokens` go through the model at once."""
        in_flight = max(prefill_tokens, rows) * (self.per_prefill_token + width * self.per_query_and_key)
        return rows * (self.per_row + width * self.per_cached_token) + in_flight
