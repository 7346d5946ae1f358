"""Attention sinks, as in gpt-oss, on kernels that do not know them."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad


def as_extra_key(
    key: Tensor, value: Tensor, mask: Tensor, sinks: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Append a key and a value of zero to a segment, and return them with a bias that scores that
    key as the sink."""
    bias = torch.where(mask, 0.0, -torch.inf).to(key.dtype).expand(len(sinks), -1, -1)
    bias = torch.cat([bias, sinks.to(key.dtype)[:, None, None].expand(-1, len(mask), 1)], dim=-1)
    return pad(key, (0, 0, 0, 0, 0, 1)), pad(value, (0, 0, 0, 0, 0, 1)), bias[None]


def rescaled(
    output: Tensor,
    log_sum_exp: Tensor,
    attend: Callable[[Tensor, Tensor, Tensor], Tensor],
    query: Tensor,
    key: Tensor,
    sinks: Tensor,
    scale: float | None,
) -> Tensor:
    """Turn a fused kernel's output into that with sinks, which is `output * sigmoid(log_sum_exp -
    sink)`.

    The kernels give no gradient for their log-sum-exp, which is [heads, tokens]. The mean of a
    query's scores under fixed attention weights has the same gradient, and attending with the keys
    as values computes it.
    """
    log_sum_exp = log_sum_exp.detach().T
    if torch.is_grad_enabled():
        mean_key = attend(query.detach(), key.detach(), key)
        mean_score = (query.float() * mean_key.float()).sum(-1) * (scale or query.shape[-1] ** -0.5)
        log_sum_exp = log_sum_exp + (mean_score - mean_score.detach())
    return output * (log_sum_exp - sinks.float()).sigmoid().to(output.dtype)[..., None]
