"""A chunked LM head: log-probs and entropy, in memory that does not grow with the tokens.

Throughout, `raw` is the output of the head's matrix product, before `LogitTransform` is applied.
`allowed` has a bitmap of each row's kept set, or is None if no row has one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rollout.engines.bitmaps import is_left_out
from rollout.kept_sets import KeptSets
from workers.batching.kept_sets import bitmaps_of
from workers.models.gradients import running_gradient
from workers.runtime.compilation import Compiler, Function


@dataclass(frozen=True)
class HeadSizes:
    """The limits on how many logits (tokens times vocabulary) the head holds at one time."""

    chunk: int
    """The logits of one matrix product, which are held in the precision of computation."""
    piece: int
    """The part of a chunk that eager execution holds in fp32 at one time. On a CPU it fits the
    cache."""
    kept: int
    """The logits that are kept for the backward pass, which recomputes the chunks beyond them."""


SIZES = {"cuda": HeadSizes(2**28, 2**26, 2**29), "cpu": HeadSizes(2**26, 2**18, 2**27)}
# This logit has a probability of exactly 0. With minus infinity, the entropy would be NaN.
LEFT_OUT = -1e20
# These are a sampled token and the most that an engine reports beside it.
MOST_FUSED_TARGETS = 21


@dataclass(frozen=True)
class LogitTransform:
    """A model's scale and soft cap of its logits, followed by the sampling temperature."""

    scale: float = 1.0
    softcap: float | None = None
    temperature: float = 1.0

    @staticmethod
    def of(architecture: Any, temperature: float) -> "LogitTransform":
        """Read the scale and the soft cap from a model's transformers config."""
        text = architecture.get_text_config()
        scale = getattr(text, "logit_scale", None) or 1.0
        scale /= getattr(text, "logits_scaling", None) or 1.0
        return LogitTransform(scale, getattr(text, "final_logit_softcapping", None), temperature)

    def apply(
        self, raw: Tensor, temperatures: Tensor | None = None
    ) -> tuple[Tensor, Tensor | float]:
        """Return the transformed logits as a new fp32 tensor, and their derivative by `raw`.

        `temperatures` has one for each row, in place of its own.
        """
        temperature = self.temperature if temperatures is None else temperatures[:, None]
        logits, slope = raw.to(torch.float32, copy=True), self.scale / temperature
        if not self.softcap:
            return _scaled(logits, slope), slope
        capped = logits.mul_(self.scale / self.softcap).tanh_()
        return capped * (self.softcap / temperature), (1 - capped.square()).mul_(slope)

    def apply_with_gradient(self, raw: Tensor) -> Tensor:
        """Return the logits of `apply` without in-place operations, for autograd."""
        logits = raw.float() * self.scale
        if self.softcap:
            logits = self.softcap * (logits / self.softcap).tanh()
        return logits / self.temperature


def token_log_probs(
    hidden: Tensor,
    head: nn.Linear,
    targets: Tensor,
    transform: LogitTransform,
    top_k: int = 0,
    compiler: Compiler | None = None,
    sets: KeptSets | None = None,
    listed: Tensor | None = None,
    temperatures: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Return each target's log-prob and the entropy at its position.

    `targets` has one id, or several, for each row of `hidden`. With `sets`, both results are those
    of the distribution over each row's kept set. With `top_k`, also return the log-probs and the
    ids of that many of the likeliest tokens, over the whole vocabulary. `listed` has ids that take
    the place of those.
    """
    kept = SIZES[hidden.device.type].kept if torch.is_grad_enabled() else 0
    by_row = targets if targets.dim() == 2 else targets[:, None]
    settings = transform, top_k, kept, compiler
    # The head of a model that hosts adapters holds the active one's part, if that has any.
    low_rank = getattr(head, "low_rank", None)
    reduced, up = low_rank.factors(hidden) if low_rank else (None, None)
    log_probs, *others = _ChunkedHead.apply(
        hidden, head.weight, head.bias, reduced, up, by_row, *settings, sets, listed, temperatures
    )
    return log_probs.view_as(targets), *others


def allowed_in(
    sets: KeptSets | None, rows: slice, vocab_size: int, device: torch.device
) -> Tensor | None:
    """Return the bitmaps of some rows. They are made for one chunk at a time, as the logits are."""
    return None if sets is None else bitmaps_of(sets.take(rows), vocab_size, device)


def restricted(logits: Tensor, allowed: Tensor | None) -> Tensor:
    """Return logits that give no probability to the tokens outside each row's kept set."""
    if allowed is None:
        return logits
    return logits.masked_fill(is_left_out(allowed, logits.shape[1]), LEFT_OUT)


class _ChunkedHead(torch.autograd.Function):
    """The head and its softmax as one autograd function, a chunk of tokens at a time.

    An adapter adds the product of `reduced` and `up` to the logits, and so needs nothing of the
    size of the weight.
    """

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        reduced: Tensor | None,
        up: Tensor | None,
        targets: Tensor,
        transform: LogitTransform,
        top_k: int,
        kept_logits: int,
        compiler: Compiler | None,
        sets: KeptSets | None,
        listed: Tensor | None,
        temperatures: Tensor | None,
    ) -> tuple[Tensor, ...]:
        ctx.chunks = _slices(len(hidden), SIZES[hidden.device.type].chunk // len(weight))
        ctx.kept, ctx.transform, ctx.compiler, ctx.sets = {}, transform, compiler, sets
        parts = []
        for chunk in ctx.chunks:
            allowed = allowed_in(sets, chunk, len(weight), hidden.device)
            raw = _raw_logits(chunk, hidden, weight, bias, reduced, up)
            inputs = transform, top_k, allowed, *_rows_of([temperatures, targets, listed], chunk)
            parts.append(_run(compiler, _statistics, _statistics_in_pieces, raw, *inputs))
            if chunk.stop * len(weight) <= kept_logits:
                ctx.kept[chunk.start] = raw
        target_log_probs, entropy, *top = map(torch.cat, zip(*parts, strict=True))
        ctx.save_for_backward(
            hidden, weight, bias, reduced, up, temperatures, targets, entropy, *top[1:]
        )
        ctx.set_materialize_grads(False)
        # `top` is empty, or holds the top log-probs and then their ids.
        ctx.mark_non_differentiable(*top[1:])
        return target_log_probs, entropy, *top

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
        hidden, weight, bias, reduced, up, *others = ctx.saved_tensors
        temperatures, targets, entropy, *top_ids = others
        grad_log_probs = entropy.new_zeros(targets.shape) if grads[0] is None else grads[0]
        top = (top_ids[0], grads[2]) if top_ids else (None, None)
        # As `_gradient` takes them.
        per_token = [temperatures, targets, grad_log_probs, entropy.detach(), grads[1], *top]
        grad_hidden = torch.empty_like(hidden)
        grad_reduced = None if reduced is None else torch.empty_like(reduced)
        grad_weight = grad_bias = grad_up = None
        for chunk in ctx.chunks:
            allowed = allowed_in(ctx.sets, chunk, len(weight), hidden.device)
            if (raw := ctx.kept.pop(chunk.start, None)) is None:
                raw = _raw_logits(chunk, hidden, weight, bias, reduced, up)
            # From here on `raw` holds its own gradient, so that the logits are freed at once.
            inputs = ctx.transform, allowed, *_rows_of(per_token, chunk)
            raw = _run(ctx.compiler, _gradient, _gradient_in_pieces, raw, *inputs)
            grad_hidden[chunk] = raw @ weight
            if ctx.needs_input_grad[1] and (total := running_gradient(weight)) is not None:
                total.addmm_(raw.T, hidden[chunk])
            elif ctx.needs_input_grad[1]:
                grad_weight = _accumulate(grad_weight, raw.T @ hidden[chunk])
            if ctx.needs_input_grad[2]:
                grad_bias = _accumulate(grad_bias, raw.sum(0, dtype=torch.float32))
            if grad_reduced is not None:
                grad_reduced[chunk] = raw @ up
                grad_up = _accumulate(grad_up, raw.T @ reduced[chunk])
        return grad_hidden, grad_weight, grad_bias, grad_reduced, grad_up, *[None] * 8


def _raw_logits(
    rows: slice,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    reduced: Tensor | None,
    up: Tensor | None,
) -> Tensor:
    raw = nn.functional.linear(hidden[rows], weight, bias)
    return raw if reduced is None or up is None else raw.addmm_(reduced[rows], up.T)


def _statistics(
    raw: Tensor,
    transform: LogitTransform,
    top_k: int,
    allowed: Tensor | None,
    temperatures: Tensor | None,
    targets: Tensor,
    listed: Tensor | None,
) -> tuple[Tensor, ...]:
    """Compute the outputs of `token_log_probs` for some rows of logits."""

    def top_of(whole: Tensor) -> tuple[Tensor, ...]:
        return tuple(whole.topk(top_k)) if listed is None else (whole.gather(-1, listed), listed)

    wants_top = top_k or listed is not None
    log_probs = transform.apply(raw, temperatures)[0]
    top = top_of(log_probs.log_softmax(-1)) if wants_top and allowed is not None else None
    # One name serves for each stage, so that the stage before it is freed.
    log_probs = restricted(log_probs, allowed)
    log_probs = log_probs.log_softmax(-1)
    target_log_probs = log_probs.gather(-1, targets)
    entropy = -log_probs.exp().mul_(log_probs).sum(-1)
    if not wants_top:
        return target_log_probs, entropy
    return target_log_probs, entropy, *(top_of(log_probs) if top is None else top)


def _gradient(
    raw: Tensor,
    transform: LogitTransform,
    allowed: Tensor | None,
    temperatures: Tensor | None,
    targets: Tensor,
    grad_log_probs: Tensor,
    entropy: Tensor,
    grad_entropy: Tensor | None,
    top_ids: Tensor | None,
    grad_top: Tensor | None,
) -> Tensor:
    """Return the gradient of `raw`, given those of the outputs of `_statistics`.

    With respect to the logits, a log-prob has the derivative one_hot - p, and the entropy -p * (log
    p + entropy).
    """
    logits, slope = transform.apply(raw, temperatures)
    factor = -grad_log_probs.sum(-1, keepdim=True)
    from_top = None
    if grad_top is not None and allowed is None:
        factor = factor - grad_top.sum(-1, keepdim=True)
    elif grad_top is not None:  # The top log-probs are normalised over another set than the rest.
        from_top = logits.softmax(-1).mul_(-grad_top.sum(-1, keepdim=True))
    logits = restricted(logits, allowed)
    if grad_entropy is not None:
        factor = factor - grad_entropy[:, None] * (logits.log_softmax(-1) + entropy[:, None])
    grad_logits = logits.softmax(-1).mul_(factor)
    if from_top is not None:
        grad_logits += from_top
    # A comparison fuses with the softmax, where a scatter would store it in fp32.
    if torch.compiler.is_compiling() and targets.shape[1] <= MOST_FUSED_TARGETS:
        vocabulary = torch.arange(raw.shape[1], device=raw.device)
        for target, grad in zip(targets.split(1, 1), grad_log_probs.split(1, 1), strict=True):
            grad_logits += grad.where(vocabulary == target, 0)
    else:
        grad_logits.scatter_add_(1, targets, grad_log_probs)
    if top_ids is not None and grad_top is not None:
        grad_logits.scatter_add_(1, top_ids, grad_top)
    return _scaled(grad_logits, slope).to(raw.dtype)


def _scaled(values: Tensor, factor: Tensor | float) -> Tensor:
    """Multiply in place, unless the factor is just 1."""
    return values.mul_(factor) if isinstance(factor, Tensor) or factor != 1 else values


def _statistics_in_pieces(
    raw: Tensor, transform: LogitTransform, top_k: int, *per_token: Tensor | None
) -> tuple[Tensor, ...]:
    parts = [
        _statistics(raw[rows], transform, top_k, *_rows_of(per_token, rows))
        for rows in _pieces(raw)
    ]
    return tuple(map(torch.cat, zip(*parts, strict=True)))


def _gradient_in_pieces(
    raw: Tensor, transform: LogitTransform, *per_token: Tensor | None
) -> Tensor:
    """Overwrite the logits with their gradient, a piece at a time."""
    for rows in _pieces(raw):
        raw[rows] = _gradient(raw[rows], transform, *_rows_of(per_token, rows))
    return raw


def _run(
    compiler: Compiler | None, function: Function, eager: Function, raw: Tensor, *args: Any
) -> Any:
    """Call `function` through the compiler if there is one, and otherwise call `eager`."""
    if not compiler:
        return eager(raw, *args)
    # A slice's offset and the strides of an upstream gradient would each cause a recompilation.
    copies = [
        arg.clone(memory_format=torch.contiguous_format) if isinstance(arg, Tensor) else arg
        for arg in args
    ]
    return compiler.run(function, eager, len(raw), raw, *copies)


def _rows_of(per_token: Sequence[Tensor | None], rows: slice) -> list[Any]:
    return [None if column is None else column[rows] for column in per_token]


def _pieces(raw: Tensor) -> list[slice]:
    return _slices(len(raw), SIZES[raw.device.type].piece // raw.shape[1])


def _slices(rows: int, size: int) -> list[slice]:
    """Cut `rows` into slices of `size`.

    No rows give one empty slice, so that the weight still gets a gradient.
    """
    size = max(size, 1)
    return [slice(start, min(start + size, rows)) for start in range(0, max(rows, 1), size)]


def _accumulate(total: Tensor | None, term: Tensor) -> Tensor:
    """Add a term to a total in fp32.

    The first term is returned as it is, so a single chunk is never converted.
    """
    return term if total is None else total.float().add_(term)
