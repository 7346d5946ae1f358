"""Log-probs and entropy from hidden states, a chunk at a time, in memory that does not grow with the tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from workers.runtime.compilation import Compiler


@dataclass(frozen=True)
class HeadSizes:
    """In logits."""

    chunk: int
    """One matrix product, in the precision of computation."""
    piece: int
    """The part of a chunk that eager execution holds in fp32 at one time. On a CPU it fits the cache."""
    kept: int
    """Kept for the backward pass, which computes the chunks beyond these again."""


SIZES = {"cuda": HeadSizes(2**28, 2**26, 2**29), "cpu": HeadSizes(2**26, 2**18, 2**27)}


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
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    top_k: int = 0,
    compiler: Compiler | None = None,
) -> tuple[Tensor, ...]:
    """Each target's log-prob and the entropy there. `hidden` has a row for each target.

    With `top_k`, also the log-probs and ids of that many of the likeliest tokens there.
    """
    kept = SIZES[hidden.device.type].kept if torch.is_grad_enabled() else 0
    return _ChunkedHead.apply(hidden, head.weight, head.bias, targets, transform, top_k, kept, compiler)


class _ChunkedHead(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        top_k: int,
        kept_logits: int,
        compiler: Compiler | None,
    ) -> tuple[Tensor, ...]:
        ctx.chunks = _slices(len(hidden), SIZES[hidden.device.type].chunk // len(weight))
        ctx.kept, ctx.transform, ctx.compiler = {}, transform, compiler
        parts = []
        for chunk in ctx.chunks:
            raw = nn.functional.linear(hidden[chunk], weight, bias)
            parts.append(_run(compiler, _statistics, _statistics_in_pieces, raw, targets[chunk], transform, top_k))
            if chunk.stop * len(weight) <= kept_logits:
                ctx.kept[chunk.start] = raw
        picked, entropy, *top = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(hidden, weight, bias, targets, entropy, *top[1:])
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*top[1:])
        return picked, entropy, *top

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, targets, entropy, *top_ids = ctx.saved_tensors
        by_picked = torch.zeros_like(entropy) if grads[0] is None else grads[0]
        top = (top_ids[0], grads[2]) if top_ids else (None, None)
        columns = [targets, by_picked, entropy.detach(), grads[1], *top]
        by_hidden = torch.empty_like(hidden)
        by_weight = by_bias = None
        for chunk in ctx.chunks:
            if (raw := ctx.kept.pop(chunk.start, None)) is None:
                raw = nn.functional.linear(hidden[chunk], weight, bias)
            raw = _run(ctx.compiler, _gradient, _gradient_in_pieces, raw, ctx.transform, *_rows_of(columns, chunk))
            by_hidden[chunk] = raw @ weight
            if ctx.needs_input_grad[1]:
                by_weight = _add(by_weight, raw.T @ hidden[chunk])
            if ctx.needs_input_grad[2]:
                by_bias = _add(by_bias, raw.sum(0, dtype=torch.float32))
        return by_hidden, by_weight, by_bias, None, None, None, None, None


def _statistics(raw: Tensor, targets: Tensor, transform: LogitTransform, top_k: int) -> tuple[Tensor, ...]:
    log_probs = transform.apply(raw)[0].log_softmax(-1)
    picked = log_probs.gather(-1, targets[:, None])[:, 0]
    entropy = -log_probs.exp().mul_(log_probs).sum(-1)
    return (picked, entropy, *log_probs.topk(top_k)) if top_k else (picked, entropy)


def _gradient(
    raw: Tensor,
    transform: LogitTransform,
    targets: Tensor,
    by_picked: Tensor,
    entropy: Tensor,
    by_entropy: Tensor | None,
    top_ids: Tensor | None,
    by_top: Tensor | None,
) -> Tensor:
    """By the logits, a log-prob changes as one-hot - p, and the entropy as -p (log p + entropy)."""
    logits, slope = transform.apply(raw)
    factor = -by_picked[:, None]
    if by_top is not None:
        factor = factor - by_top.sum(-1, keepdim=True)
    if by_entropy is not None:
        factor = factor - by_entropy[:, None] * (logits.log_softmax(-1) + entropy[:, None])
    by_logits = logits.softmax(-1).mul_(factor)
    if torch.compiler.is_compiling():  # A comparison fuses with the softmax, where a scatter would store it in fp32.
        is_target = torch.arange(raw.shape[1], device=raw.device) == targets[:, None]
        by_logits += by_picked[:, None].where(is_target, 0)
    else:
        by_logits.scatter_add_(1, targets[:, None], by_picked[:, None])
    if top_ids is not None and by_top is not None:
        by_logits.scatter_add_(1, top_ids, by_top)
    return (by_logits if isinstance(slope, float) and slope == 1 else by_logits.mul_(slope)).to(raw.dtype)


def _statistics_in_pieces(raw: Tensor, targets: Tensor, transform: LogitTransform, top_k: int) -> tuple[Tensor, ...]:
    parts = [_statistics(raw[rows], targets[rows], transform, top_k) for rows in _pieces(raw)]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _gradient_in_pieces(raw: Tensor, transform: LogitTransform, *columns: Tensor | None) -> Tensor:
    """Overwrites the logits with their gradient."""
    for rows in _pieces(raw):
        raw[rows] = _gradient(raw[rows], transform, *_rows_of(columns, rows))
    return raw


def _run(
    compiler: Compiler | None, function: Callable[..., Any], eager: Callable[..., Any], raw: Tensor, *others: Any
) -> Any:
    if not compiler:
        return eager(raw, *others)
    # A slice's offset and the strides of an upstream gradient would each make a variant of their own.
    copies = [one.clone(memory_format=torch.contiguous_format) if isinstance(one, Tensor) else one for one in others]
    return compiler.run(function, eager, len(raw), raw, *copies)


def _rows_of(columns: Sequence[Tensor | None], rows: slice) -> list[Any]:
    return [None if column is None else column[rows] for column in columns]


def _pieces(raw: Tensor) -> list[slice]:
    return _slices(len(raw), SIZES[raw.device.type].piece // raw.shape[1])


def _slices(rows: int, size: int) -> list[slice]:
    """Even without a row there is one, so that the weight gets a gradient."""
    size = max(size, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)]


def _add(total: Tensor | None, term: Tensor) -> Tensor:
    """Sums in fp32, but spares a lone term the round trip."""
    return term if total is None else total.float().add_(term)
