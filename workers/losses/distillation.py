"""How far a student's next-token distributions are from a teacher's, a chunk of tokens at a time."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from config.schema import DistillationConfig
from workers.batching.packing import Packed
from workers.models.head import SIZES, LogitTransform, token_log_probs
from workers.runtime.compilation import Compiler

# Several fp32 copies of a chunk's logits exist at once here, so it is this many times smaller than the head's.
COPIES = 8


def divergence(student: Tensor, teacher: Tensor, alpha: float) -> Tensor:
    """Of log-probs, over the last dimension. Both ends of `alpha` are whole KLs, and not limits of the mixture."""

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if alpha in (0, 1):
        return kl(student, teacher) if alpha else kl(teacher, student)
    mixture = torch.logaddexp(student + math.log1p(-alpha), teacher + math.log(alpha))
    return (1 - alpha) * kl(student, mixture) + alpha * kl(teacher, mixture)


def top_k_divergence(student: Tensor, teacher: Tensor, config: DistillationConfig) -> Tensor:
    """Both hold the log-probs of the same few tokens."""

    def distribution(log_probs: Tensor) -> Tensor:
        total = log_probs.logsumexp(-1, keepdim=True)
        if not config.distillation_add_tail:
            return log_probs - total
        return torch.cat([log_probs, (-total.clamp(max=-1e-7).expm1()).log()], dim=-1)

    return divergence(distribution(student), distribution(teacher), config.alpha)


def sampled_token_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Its gradient estimates that of the reverse KL."""
    return (student - teacher).detach() * student


@dataclass(frozen=True)
class HeadInputs:
    """All that a model's logits can be computed from: a hidden state for each trained token, and its head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform

    def logits(self, rows: slice) -> Tensor:
        return self.transform.apply(nn.functional.linear(self.hidden[rows], self.weight, self.bias))[0]


class TeacherOutputs:
    """What a teacher makes of one micro-batch. Its logits are a weighted sum of those of some models."""

    def __init__(self, shares: list[tuple[float, HeadInputs]], config: DistillationConfig) -> None:
        self._shares = shares
        self._config = config

    def compare(
        self,
        hidden: Tensor,
        head: nn.Linear,
        packed: Packed,
        transform: LogitTransform,
        compiler: Compiler | None = None,
    ) -> tuple[Tensor, ...]:
        """The student's log-prob, entropy and loss for each trained token."""
        config, width = self._config, len(head.weight)
        size = max(1, SIZES[hidden.device.type].chunk // COPIES // width)
        chunks = [slice(start, start + size) for start in range(0, len(packed.targets) or 1, size)]
        lesson = self if packed.own_targets is None else self._on(packed.own_targets)

        def teacher_at(ids: Tensor) -> Tensor:
            return torch.cat([lesson._log_probs(rows, width).gather(-1, ids[rows]) for rows in chunks])

        def whole_vocabulary(own: Tensor, rows: slice) -> tuple[Tensor, ...]:
            student = transform.apply_with_gradient(head(own)).log_softmax(-1)
            picked, entropy = student.gather(-1, packed.targets[rows, None])[:, 0], -(student.exp() * student).sum(-1)
            return picked, entropy, divergence(student, lesson._log_probs(rows, width), config.alpha)

        if config.full_logit_distillation and not config.distillation_topk:
            parts = zip(hidden.split(size), chunks, strict=True)
            columns = [checkpoint(whole_vocabulary, own, rows, use_reentrant=False) for own, rows in parts]
            return tuple(map(torch.cat, zip(*columns, strict=True)))
        top_k = min(config.distillation_topk or 0, width) * config.full_logit_distillation
        log_probs, entropy, *top = token_log_probs(hidden, head, packed.targets, transform, top_k, compiler)
        if top:
            return log_probs, entropy, top_k_divergence(top[0], teacher_at(top[1]), config)
        return log_probs, entropy, sampled_token_loss(log_probs, teacher_at(packed.targets[:, None])[:, 0])

    def _on(self, tokens: Tensor) -> "TeacherOutputs":
        return TeacherOutputs(
            [(share, replace(one, hidden=one.hidden[tokens])) for share, one in self._shares], self._config
        )

    @torch.no_grad()
    def _log_probs(self, rows: slice, width: int) -> Tensor:
        first, *others = (readout.logits(rows).mul_(share) for share, readout in self._shares)
        logits = sum(others, first)[:, :width]
        # The sizes of one family pad their vocabulary differently, with tokens that never occur.
        if missing := width - logits.shape[1]:
            logits = torch.cat([logits, logits.amin(-1, keepdim=True).expand(-1, missing)], dim=-1)
        return logits.log_softmax(-1)
