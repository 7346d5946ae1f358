"""Attention for the built-in engine. Given a mask, transformers' SDPA copies the cache for each head that shares it."""

from typing import Any

from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "tandem_decode"


def use_decode_attention(model: Any) -> None:
    text = model.config.get_text_config()
    if model._supports_attention_backend and text._attn_implementation == "sdpa":
        text._attn_implementation = NAME


def decode_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None, **options: Any
) -> tuple[Tensor, None]:
    rows, heads, tokens, size = query.shape
    differs_by_head = options.get("position_bias") is not None or (
        attention_mask is not None and attention_mask.shape[1] > 1
    )
    if tokens > 1 or differs_by_head:
        return sdpa_attention_forward(module, query, key, value, attention_mask, **options)
    # With one new token, the heads that share a key head can stand as its queries.
    grouped = query.reshape(rows, key.shape[1], -1, size)
    output = scaled_dot_product_attention(grouped, key, value, attention_mask, scale=options.get("scaling"))
    return output.reshape(rows, 1, heads, -1), None


AttentionInterface.register(NAME, decode_attention)
AttentionMaskInterface.register(NAME, sdpa_mask)
