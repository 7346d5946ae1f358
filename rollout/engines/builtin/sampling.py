"""Sample the next token of each row, for the built-in engine."""

import torch
from torch import Tensor

from rollout.engines.base import Sampling


def sample_tokens(logits: Tensor, sampling: Sampling, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token and its log-prob for each row, from that row's logits and uniform random number alone."""
    logits = logits.float()
    if sampling.temperature == 0:
        log_probs = logits.log_softmax(-1)
        tokens = log_probs.argmax(-1, keepdim=True)
    else:
        log_probs = _apply_top_k_top_p(logits / sampling.temperature, sampling).log_softmax(-1)
        cumulative = log_probs.exp().cumsum(-1, dtype=torch.float64)
        targets = uniforms.to(cumulative)[:, None] * cumulative[:, -1:]
        tokens = torch.searchsorted(cumulative, targets, right=True).clamp_(max=logits.shape[-1] - 1)
    return tokens[:, 0], log_probs.gather(-1, tokens)[:, 0]


def _apply_top_k_top_p(logits: Tensor, sampling: Sampling) -> Tensor:
    if 0 < sampling.top_k < logits.shape[-1]:
        logits = logits.masked_fill(logits < logits.topk(sampling.top_k).values[:, -1:], -torch.inf)
    if sampling.top_p < 1:
        sorted_probs, order = logits.softmax(-1).sort(descending=True)
        is_dropped = sorted_probs.cumsum(-1) - sorted_probs >= sampling.top_p
        logits = logits.masked_fill(is_dropped.scatter(-1, order, is_dropped), -torch.inf)
    return logits
