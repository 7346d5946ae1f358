"""The losses on pairs of a chosen and a rejected side, and KTO's on single rows.

A pair is a group of two rows, and a row's sample number is its side. A micro-batch may hold only
one of them, so every row carries the numbers of both sides. Its own output replaces its own
number, and so the two micro-batches' gradients add up to that of the pair.
"""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from config.schema import PreferenceConfig
from rollout.batch import Array, Batch
from rollout.transfer import to_device
from workers.losses.aggregation import Rows, Totals
from workers.losses.objectives import Loss

IN_REPLY = "in_reply"
"""The extra column that marks a reply's tokens, where those of the prompt are trained too."""


def is_rejected(batch: Batch) -> Array:
    return batch.ids % 2 == 1


def reply_mask(batch: Batch) -> Array:
    """Return which tokens count in a side's sum."""
    return batch.per_token(IN_REPLY) > 0 if IN_REPLY in batch.extras else batch.mask


def reply_sums(per_token: Tensor, batch: Batch) -> Tensor:
    """Sum over each side. fp32 would lose the small difference between two long replies."""
    in_reply = to_device(reply_mask(batch), per_token.device)
    return Rows(batch, per_token.device).sum(per_token.double().where(in_reply, 0))


def with_both_sides(pairs: Batch, **per_row: Array) -> Batch:
    """Give each row of whole pairs the values of its chosen and its rejected side."""
    both = {name: column.reshape(-1, 2).repeat(2, axis=0) for name, column in per_row.items()}
    return pairs.with_columns(extras=pairs.extras | both)


class Pairs(NamedTuple):
    """The pairs of a micro-batch. Each tensor is [pairs, 2], with the chosen side first."""

    sums: Tensor
    """A side's log-prob, or a reward model's score."""
    lengths: Tensor
    reference: Tensor
    """The reference's log-prob, or the margin by which a reward model must prefer that side."""

    @staticmethod
    def of(per_token: Tensor, batch: Batch) -> "Pairs":
        _, first_rows, pair_numbers = np.unique(batch.groups, True, True)
        device = per_token.device
        sums, lengths, reference = (
            to_device(batch.extras[name][first_rows], device, torch.float64)
            for name in Pairs._fields
        )
        own = to_device(pair_numbers, device), to_device(is_rejected(batch), device, torch.int64)
        return Pairs(sums.index_put(own, reply_sums(per_token, batch)), lengths, reference)


def lead(per_side: Tensor) -> Tensor:
    """Return by how much the chosen side is ahead."""
    return per_side[:, 0] - per_side[:, 1]


@dataclass(frozen=True)
class PairLoss(ABC):
    """A mean over the pairs of an optimizer step."""

    config: PreferenceConfig
    output: ClassVar[str] = "log_probs"

    def __call__(self, outputs: dict[str, Tensor], batch: Batch, totals: Totals) -> Loss:
        pairs = Pairs.of(outputs[self.output], batch)
        return Loss(self.of_each(pairs).sum() / (totals.rows // 2))

    @abstractmethod
    def of_each(self, pairs: Pairs) -> Tensor:
        """Return each pair's loss."""

    def rewards(self, pairs: Pairs) -> Tensor:
        """Return each side's reward, from which the margin and the accuracy follow."""
        return self.config.beta * (pairs.sums - pairs.reference)


class DpoLoss(PairLoss):
    """DPO (Rafailov et al., 2023), with Mitchell's label smoothing if that is set."""

    def of_each(self, pairs: Pairs) -> Tensor:
        margin = lead(self.rewards(pairs))
        wrong = self.config.wrong_share
        return -(1 - wrong) * logsigmoid(margin) - wrong * logsigmoid(-margin)


class RobustLoss(PairLoss):
    """Robust DPO (Chowdhury et al., 2024), whose expectation is DPO's loss on clean labels."""

    def of_each(self, pairs: Pairs) -> Tensor:
        margin = lead(self.rewards(pairs))
        wrong = self.config.wrong_share
        return (-(1 - wrong) * logsigmoid(margin) + wrong * logsigmoid(-margin)) / (1 - 2 * wrong)


class IpoLoss(PairLoss):
    """IPO (Azar et al., 2023), on log-ratios per token."""

    def of_each(self, pairs: Pairs) -> Tensor:
        per_token = (pairs.sums - pairs.reference) / pairs.lengths
        return (lead(per_token) - 1 / (2 * self.config.beta)).square()


class SimpoLoss(PairLoss):
    """SimPO (Meng et al., 2024)."""

    def of_each(self, pairs: Pairs) -> Tensor:
        return -logsigmoid(lead(self.rewards(pairs)) - self.config.simpo_gamma)

    def rewards(self, pairs: Pairs) -> Tensor:
        return self.config.beta * pairs.sums / pairs.lengths


class OrpoLoss(SimpoLoss):
    """ORPO (Hong et al., 2024): the chosen rows' likelihood, and an odds ratio of the sides."""

    def __call__(self, outputs: dict[str, Tensor], batch: Batch, totals: Totals) -> Loss:
        log_probs = outputs["log_probs"]
        by_row = Rows(batch, log_probs.device).sum(log_probs)
        of_chosen = by_row.where(to_device(~is_rejected(batch), log_probs.device), 0)
        likelihood = of_chosen.sum() / totals.tokens
        return Loss(super().__call__(outputs, batch, totals).value - likelihood)

    def of_each(self, pairs: Pairs) -> Tensor:
        # A side of which the model is certain would have infinite odds.
        mean = (pairs.sums / pairs.lengths).clamp(max=-1e-12)
        log_odds = mean - (-mean.expm1()).log()
        return -self.config.beta * logsigmoid(lead(log_odds))


class RewardModelLoss(PairLoss):
    """The Bradley-Terry loss, with a margin and a penalty on scores that are off centre."""

    output = "values"

    def of_each(self, pairs: Pairs) -> Tensor:
        off_centre = self.config.center_rewards_coefficient * pairs.sums.sum(1).square()
        return -logsigmoid(lead(pairs.sums - pairs.reference)) + off_centre

    def rewards(self, pairs: Pairs) -> Tensor:
        return pairs.sums


PAIR_LOSSES: dict[str, type[PairLoss]] = {
    "dpo": DpoLoss,
    "smoothed": DpoLoss,
    "robust": RobustLoss,
    "ipo": IpoLoss,
    "simpo": SimpoLoss,
    "orpo": OrpoLoss,
}


def kto_loss(
    outputs: dict[str, Tensor], batch: Batch, totals: Totals, config: PreferenceConfig, kl: float
) -> Loss:
    """Return KTO's loss (Ethayarajh et al., 2024), given the whole batch's estimate of the KL."""
    log_probs = outputs["log_probs"]
    is_bad = is_rejected(batch)
    reference, signs, weights = (
        to_device(column, log_probs.device, torch.float64)
        for column in (
            batch.extras["reference"],
            np.where(is_bad, -1, 1),
            np.where(is_bad, config.undesirable_weight, config.desirable_weight),
        )
    )
    gain = config.beta * (reply_sums(log_probs, batch) - reference - kl)
    return Loss((weights * (-signs * gain).sigmoid()).sum() / totals.rows)
