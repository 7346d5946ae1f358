"""Losses between a student's and a teacher's next-token distributions, a chunk at a time."""

import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from config.schema import DistillationConfig
from workers.batching.packing import PackedSequence
from workers.models.head import SIZES, LogitTransform, allowed_in, restricted, token_log_probs
from workers.runtime.compilation import Compiler

# Several fp32 copies of a chunk's logits exist at once here, so a chunk is this many times smaller
# than the head's.
LOGIT_COPIES = 8


def divergence(student: Tensor, teacher: Tensor, alpha: float) -> Tensor:
    """Return the generalised Jensen-Shannon divergence between log-probs, over the last dimension.

    `alpha` 0 gives the forward KL and 1 the reverse KL. These are the full KLs, not the limits of
    the mixture.
    """

    def kl(first: Tensor, second: Tensor) -> Tensor:
        return (first.exp() * (first - second)).sum(-1)

    if alpha == 0:
        return kl(teacher, student)
    if alpha == 1:
        return kl(student, teacher)
    mixture = torch.logaddexp(student + math.log1p(-alpha), teacher + math.log(alpha))
    return (1 - alpha) * kl(student, mixture) + alpha * kl(teacher, mixture)


def top_k_divergence(student: Tensor, teacher: Tensor, config: DistillationConfig) -> Tensor:
    """Return the divergence between the student's and teacher's log-probs of a few tokens.

    Each side is renormalised or, with `distillation_add_tail`, gets one more entry for all other
    tokens.
    """

    def distribution(log_probs: Tensor) -> Tensor:
        total = log_probs.logsumexp(-1, keepdim=True)
        if not config.distillation_add_tail:
            return log_probs - total
        return torch.cat([log_probs, (-total.clamp(max=-1e-7).expm1()).log()], dim=-1)

    return divergence(distribution(student), distribution(teacher), config.alpha)


def sampled_token_loss(student: Tensor, teacher: Tensor) -> Tensor:
    """Return a loss on the sampled tokens whose gradient estimates that of the reverse KL."""
    return (student - teacher).detach() * student


@dataclass(frozen=True)
class HeadInputs:
    """What gives a model's logits: a hidden state for each trained token, and the LM head."""

    hidden: Tensor
    weight: Tensor
    bias: Tensor | None
    transform: LogitTransform

    def logits(self, rows: slice) -> Tensor:
        return self.transform.apply(
            nn.functional.linear(self.hidden[rows], self.weight, self.bias)
        )[0]


class TeacherOutputs:
    """A teacher's outputs for one micro-batch.

    Its logits are a weighted sum of the logits of one or more models.
    """

    def __init__(self, mixture: list[tuple[float, HeadInputs]], config: DistillationConfig) -> None:
        self._mixture = mixture
        self._config = config

    def compare(
        self,
        hidden: Tensor,
        head: nn.Linear,
        packed: PackedSequence,
        transform: LogitTransform,
        compiler: Compiler | None = None,
    ) -> tuple[Tensor, ...]:
        """Return the student's log-prob, entropy and distillation loss for each trained token.

        The first two are over the token's kept set. A divergence between distributions is over the
        whole vocabulary, since a teacher must be able to teach a token that top-p has left out.
        """
        config, vocab_size = self._config, len(head.weight)
        chunk_rows = max(1, SIZES[hidden.device.type].chunk // LOGIT_COPIES // vocab_size)
        chunks = [
            slice(start, start + chunk_rows)
            for start in range(0, len(packed.targets) or 1, chunk_rows)
        ]
        teacher = self if packed.local_targets is None else self._select(packed.local_targets)

        def within_sets(log_probs: Tensor, rows: slice) -> Tensor:
            allowed = allowed_in(packed.kept_sets, rows, vocab_size, hidden.device)
            return log_probs if allowed is None else restricted(log_probs, allowed).log_softmax(-1)

        def teacher_at_targets(rows: slice) -> Tensor:
            log_probs = within_sets(teacher._log_probs(rows, vocab_size), rows)
            return log_probs.gather(-1, packed.targets[rows, None])[:, 0]

        def full_vocabulary(chunk_hidden: Tensor, rows: slice) -> tuple[Tensor, ...]:
            student = transform.apply_with_gradient(head(chunk_hidden)).log_softmax(-1)
            policy = within_sets(student, rows)
            log_probs = policy.gather(-1, packed.targets[rows, None])[:, 0]
            entropy = -(policy.exp() * policy).sum(-1)
            return (
                log_probs,
                entropy,
                divergence(student, teacher._log_probs(rows, vocab_size), config.alpha),
            )

        if config.full_logit_distillation and not config.distillation_topk:
            parts = zip(hidden.split(chunk_rows), chunks, strict=True)
            results = [
                checkpoint(full_vocabulary, part, rows, use_reentrant=False) for part, rows in parts
            ]
            return tuple(map(torch.cat, zip(*results, strict=True)))
        top_k = (
            min(config.distillation_topk or 0, vocab_size) if config.full_logit_distillation else 0
        )
        log_probs, entropy, *top = token_log_probs(
            hidden, head, packed.targets, transform, top_k, compiler, packed.kept_sets
        )
        if top:
            top_log_probs, top_ids = top
            teacher_top = torch.cat(
                [teacher._log_probs(rows, vocab_size).gather(-1, top_ids[rows]) for rows in chunks]
            )
            return log_probs, entropy, top_k_divergence(top_log_probs, teacher_top, config)
        teacher_log_probs = torch.cat([teacher_at_targets(rows) for rows in chunks])
        return log_probs, entropy, sampled_token_loss(log_probs, teacher_log_probs)

    def _select(self, tokens: Tensor) -> "TeacherOutputs":
        selected = [
            (weight, replace(inputs, hidden=inputs.hidden[tokens]))
            for weight, inputs in self._mixture
        ]
        return TeacherOutputs(selected, self._config)

    @torch.no_grad()
    def _log_probs(self, rows: slice, vocab_size: int) -> Tensor:
        first, *others = (inputs.logits(rows).mul_(weight) for weight, inputs in self._mixture)
        logits = sum(others, first)[:, :vocab_size]
        # Models of one family pad their vocabulary to different sizes, with tokens that never
        # occur.
        if missing := vocab_size - logits.shape[1]:
            logits = torch.cat([logits, logits.amin(-1, keepdim=True).expand(-1, missing)], dim=-1)
        return logits.log_softmax(-1)
