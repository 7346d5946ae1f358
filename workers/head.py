"""Log-probs and entropy from hidden states, a chunk at a time: no tokens-by-vocabulary matrix outlives its chunk."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

CHUNK_ELEMENTS = {"cuda": 2**27, "cpu": 2**23}


@dataclass(frozen=True)
class LogitTransform:
    """What a model does to its logits after the last matrix, and then the sampling temperature."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @staticmethod
    def of(architecture: Any, temperature: float) -> "LogitTransform":
        text = architecture.get_text_config()
        scale = (getattr(text, "logit_scale", None) or 1.0) / (getattr(text, "logits_scaling", None) or 1.0)
        return LogitTransform(scale, getattr(text, "final_logit_softcapping", None), temperature)

    def apply(self, raw: Tensor) -> tuple[Tensor, Tensor | float]:
        """The logits in fp32, and their derivative by `raw`, which is used up."""
        logits, slope = raw.float(), self.scale / self.temperature
        if not self.softcap:
            return logits if slope == 1 else logits.mul_(slope), slope
        squashed = logits.mul_(self.scale / self.softcap).tanh_()
        return squashed * (self.softcap / self.temperature), (1 - squashed.square()).mul_(slope)


def token_log_probs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, predictor_of: Tensor, transform: LogitTransform
) -> tuple[Tensor, Tensor]:
    """Each target's log-prob and the entropy there. Row `predictor_of[i]` of `hidden` predicts target i."""
    order = predictor_of.argsort(stable=True)
    restore = order.argsort().to(hidden.device)
    log_probs, entropy = _ChunkedHead.apply(
        hidden, head.weight, head.bias, targets[order.to(hidden.device)], predictor_of[order], transform
    )
    return log_probs[restore], entropy[predictor_of.to(hidden.device)]


def _chunks(hidden: Tensor, vocabulary: int, predictor_of: Tensor) -> Iterator[tuple[slice, slice, Tensor]]:
    """Rows of `hidden`, the targets that they predict, and each such target's row within the chunk."""
    size = max(1, CHUNK_ELEMENTS.get(hidden.device.type, CHUNK_ELEMENTS["cuda"]) // vocabulary)
    starts = range(0, len(hidden), size)
    bounds = torch.searchsorted(predictor_of, torch.tensor([*starts, len(hidden)])).tolist()
    rows = predictor_of.to(hidden.device)
    for start, first, last in zip(starts, bounds, bounds[1:], strict=False):
        yield slice(start, start + size), slice(first, last), rows[first:last] - start


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        predictor_of: Tensor,
        transform: LogitTransform,
    ) -> tuple[Tensor, Tensor]:
        picked = hidden.new_empty(len(targets), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        for rows, own, row_of in _chunks(hidden, len(weight), predictor_of):
            logits, _ = transform.apply(nn.functional.linear(hidden[rows], weight, bias))
            log_probs = logits.log_softmax(-1)
            picked[own] = log_probs[row_of, targets[own]]
            entropy[rows] = -torch.exp(log_probs, out=logits).mul_(log_probs).sum(-1)
        ctx.save_for_backward(hidden, weight, bias, targets, predictor_of, entropy)
        ctx.transform = transform
        ctx.set_materialize_grads(False)
        return picked, entropy

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, predictor_of, entropy = ctx.saved_tensors
        by_picked, by_entropy = grads
        by_picked = entropy.new_zeros(len(targets)) if by_picked is None else by_picked
        by_hidden = torch.empty_like(hidden)
        by_weight = torch.zeros_like(weight, dtype=torch.float32) if ctx.needs_input_grad[1] else None
        by_bias = torch.zeros_like(bias, dtype=torch.float32) if ctx.needs_input_grad[2] else None
        for rows, own, row_of in _chunks(hidden, len(weight), predictor_of):
            logits, slope = ctx.transform.apply(nn.functional.linear(hidden[rows], weight, bias))
            # By the logits, a log-prob changes as one-hot - p, and the entropy as -p (log p + entropy).
            pull = -entropy.new_zeros(len(logits)).index_add_(0, row_of, by_picked[own])[:, None]
            if by_entropy is not None:
                pull = pull - by_entropy[rows, None] * (logits.log_softmax(-1) + entropy[rows, None])
            by_logits = (
                logits.softmax(-1).mul_(pull).index_put_((row_of, targets[own]), by_picked[own], accumulate=True)
            )
            by_raw = (by_logits if isinstance(slope, float) and slope == 1 else by_logits.mul_(slope)).to(hidden.dtype)
            by_hidden[rows] = by_raw @ weight
            if by_weight is not None:
                by_weight += by_raw.T @ hidden[rows]
            if by_bias is not None:
                by_bias += by_raw.sum(0, dtype=torch.float32)
        return by_hidden, by_weight, by_bias, None, None, None
