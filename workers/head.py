"""Log-probs and entropy from hidden states, a chunk at a time, in memory that does not grow with the tokens."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout.batch import Array


@dataclass(frozen=True)
class HeadSizes:
    """In logits."""

    chunk: int
    """One matrix product, in the precision of computation."""
    piece: int
    """The part of a chunk that is in fp32 at one time. On a CPU it fits the cache."""
    kept: int
    """Kept for the backward pass, which computes the chunks beyond these again."""


SIZES = {"cuda": HeadSizes(2**28, 2**27, 2**29), "cpu": HeadSizes(2**26, 2**18, 2**27)}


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
        """A copy of the logits in fp32, and their derivative by `raw`."""
        logits, slope = raw.to(torch.float32, copy=True), self.scale / self.temperature
        if not self.softcap:
            return logits if slope == 1 else logits.mul_(slope), slope
        squashed = logits.mul_(self.scale / self.softcap).tanh_()
        return squashed * (self.softcap / self.temperature), (1 - squashed.square()).mul_(slope)

    def apply_with_gradient(self, raw: Tensor) -> Tensor:
        """The same logits, for autograd."""
        logits = raw.float() * self.scale
        return (self.softcap * (logits / self.softcap).tanh() if self.softcap else logits) / self.temperature


def token_log_probs(
    hidden: Tensor, head: nn.Linear, targets: Tensor, predictor_of: Array, transform: LogitTransform, top_k: int = 0
) -> tuple[Tensor, ...]:
    """Each target's log-prob and the entropy there. Row `predictor_of[i]` of `hidden` predicts target i.

    With `top_k`, also the log-probs and ids of that many of the likeliest tokens there.
    """
    order = np.argsort(predictor_of, kind="stable")
    layout = _Layout(hidden, len(head.weight), predictor_of[order], keeps=torch.is_grad_enabled())
    log_probs, *per_row = _ChunkedHead.apply(hidden, head.weight, head.bias, targets[order], layout, transform, top_k)
    return log_probs[order.argsort()], *(column[predictor_of] for column in per_row[: 3 if top_k else 1])


class _Layout:
    """Cuts the rows of the hidden states into chunks and pieces. The targets are in the order of their rows."""

    def __init__(self, hidden: Tensor, vocabulary: int, predictor_of: Array, keeps: bool) -> None:
        sizes = SIZES[hidden.device.type]
        # Even without a row there is a chunk, so that the weight gets a gradient.
        self.chunks = _slices(slice(0, len(hidden)), sizes.chunk // vocabulary) or [slice(0, 0)]
        self.kept_rows = sizes.kept // vocabulary if keeps else 0
        self._piece_rows = sizes.piece // vocabulary
        self._first_target = np.searchsorted(predictor_of, np.arange(len(hidden) + 1)).tolist()
        self._row_of = torch.as_tensor(predictor_of, device=hidden.device)

    def pieces(self, chunk: slice, raw: Tensor) -> Iterator[tuple[Tensor, slice, slice, Tensor]]:
        """A view of the chunk's logits, its rows, the targets that they predict, and each target's row in the view."""
        for rows in _slices(chunk, self._piece_rows):
            own = slice(self._first_target[rows.start], self._first_target[rows.stop])
            yield raw[rows.start - chunk.start : rows.stop - chunk.start], rows, own, self._row_of[own] - rows.start


def _slices(whole: slice, size: int) -> list[slice]:
    size = max(size, 1)
    return [slice(start, min(start + size, whole.stop)) for start in range(whole.start, whole.stop, size)]


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        layout: _Layout,
        transform: LogitTransform,
        top_k: int,
    ) -> tuple[Tensor, ...]:
        picked = hidden.new_empty(len(targets), dtype=torch.float32)
        entropy = hidden.new_empty(len(hidden), dtype=torch.float32)
        top, top_ids = entropy.new_empty(len(hidden), top_k), targets.new_empty(len(hidden), top_k)
        ctx.kept, ctx.layout, ctx.transform = {}, layout, transform
        for chunk in layout.chunks:
            raw = nn.functional.linear(hidden[chunk], weight, bias)
            for piece, rows, own, row_of in layout.pieces(chunk, raw):
                logits, _ = transform.apply(piece)
                log_probs = logits.log_softmax(-1)
                picked[own] = log_probs[row_of, targets[own]]
                if top_k:
                    top[rows], top_ids[rows] = log_probs.topk(top_k, sorted=False)
                entropy[rows] = -torch.exp(log_probs, out=logits).mul_(log_probs).sum(-1)
            if chunk.stop <= layout.kept_rows:
                ctx.kept[chunk.start] = raw
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, top_ids)
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(top_ids)
        return picked, entropy, top, top_ids

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy, top_ids = ctx.saved_tensors
        by_picked, by_entropy, by_top, _ = grads
        by_picked = entropy.new_zeros(len(targets)) if by_picked is None else by_picked
        by_hidden = torch.empty_like(hidden)
        by_weight = by_bias = None
        for chunk in ctx.layout.chunks:
            if (raw := ctx.kept.pop(chunk.start, None)) is None:
                raw = nn.functional.linear(hidden[chunk], weight, bias)
            for piece, rows, own, row_of in ctx.layout.pieces(chunk, raw):
                logits, slope = ctx.transform.apply(piece)
                # By the logits, a log-prob changes as one-hot - p, and the entropy as -p (log p + entropy).
                pull = -entropy.new_zeros(len(logits)).index_add_(0, row_of, by_picked[own])[:, None]
                if by_top is not None:
                    pull = pull - by_top[rows].sum(-1, keepdim=True)
                if by_entropy is not None:
                    pull = pull - by_entropy[rows, None] * (logits.log_softmax(-1) + entropy[rows, None])
                by_logits = logits.softmax(-1).mul_(pull)
                by_logits.index_put_((row_of, targets[own]), by_picked[own], accumulate=True)
                if by_top is not None:
                    by_logits.scatter_add_(1, top_ids[rows], by_top[rows])
                piece.copy_(by_logits if isinstance(slope, float) and slope == 1 else by_logits.mul_(slope))
            # `raw` now holds its own gradient.
            by_hidden[chunk] = raw @ weight
            if ctx.needs_input_grad[1]:
                by_weight = _add(by_weight, raw.T @ hidden[chunk])
            if ctx.needs_input_grad[2]:
                by_bias = _add(by_bias, raw.sum(0, dtype=torch.float32))
        return by_hidden, by_weight, by_bias, None, None, None, None


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Sums in fp32, but spares a lone term the round trip."""
    return term if total is None else total.float().add_(term)
