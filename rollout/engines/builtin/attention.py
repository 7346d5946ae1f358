"""Grouped-query attention for the built-in engine's decode steps.

Given a mask, transformers' SDPA would copy the KV cache for each query head that shares it.
"""

from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "tandem_decode"


def use_decode_attention(model: Any) -> None:
    """Switch a model that uses SDPA to `decode_attention`."""
    text = model.config.get_text_config()
    if model._supports_attention_backend and text._attn_implementation == "sdpa":
        text._attn_implementation = NAME


def decode_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    **options: Any,
) -> tuple[Tensor, None]:
    """Compute attention as SDPA does, but copy no KV cache when each row has one new token."""
    rows, heads, tokens, size = query.shape
    has_mask_per_head = attention_mask is not None and attention_mask.shape[1] > 1
    if tokens > 1 or has_mask_per_head or options.get("position_bias") is not None:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # With one new token, the query heads that share a key head can be treated as that head's
    # sequence of queries.
    grouped = query.reshape(rows, key.shape[1], -1, size)
    output = scaled_dot_product_attention(
        grouped, key, value, attention_mask, scale=options.get("scaling")
    )
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(NAME, decode_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
