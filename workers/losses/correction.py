"""Rollout correction. `gap` is the trainer's log-prob less the sampler's, per token."""

import torch
from torch import Tensor

from config.schema import RolloutCorrectionConfig
from config.schema.rejection import rejection_rules
from workers.losses.aggregation import Rows


def importance_ratios(gap: Tensor, rows: Rows, config: RolloutCorrectionConfig) -> Tensor:
    log_ratio = rows.spread(rows.sum(gap)) if config.rollout_is == "sequence" else gap
    return log_ratio.clamp(-20, 20).exp()


def importance_weights(gap: Tensor, rows: Rows, config: RolloutCorrectionConfig) -> Tensor:
    """To be normalised, `rows` must be the whole batch."""
    weights = importance_ratios(gap, rows, config).clamp(max=config.rollout_is_threshold).where(rows.mask, 0)
    if not config.rollout_is_batch_normalize or not rows.mask.any():
        return weights
    mean = (rows.mean(weights)[rows.counts > 0] if config.rollout_is == "sequence" else weights[rows.mask]).mean()
    return weights / mean if mean > 1e-8 else weights


def accepted_tokens(gap: Tensor, rows: Rows, config: RolloutCorrectionConfig) -> Tensor:
    statistics = {"k1": -gap, "k2": gap.square() / 2, "k3": torch.expm1(gap) - gap}
    over_rows = {"seq_sum": rows.sum, "seq_mean": rows.mean, "seq_max": rows.max}
    accepted = rows.mask
    for rule in rejection_rules(config):
        value = statistics[rule.statistic]
        if rule.level != "token":
            value = rows.spread(over_rows[rule.level](value))
        accepted = accepted & (rule.low <= value) & (value <= rule.high)
    return accepted
