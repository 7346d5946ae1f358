"""Importance and rejection sampling, for the mismatch between engine and trainer.

Throughout, `gap` is the trainer's log-prob minus the rollout engine's, per token.
"""

import torch
from torch import Tensor

from config.schema import RolloutCorrectionConfig
from config.schema.rejection import rejection_rules
from workers.losses.aggregation import Rows


def importance_ratios(gap: Tensor, rows: Rows, config: RolloutCorrectionConfig) -> Tensor:
    """Return each token's untruncated ratio, or its sequence's if `rollout_is` says so."""
    log_ratio = rows.spread(rows.sum(gap)) if config.rollout_is == "sequence" else gap
    return log_ratio.clamp(-20, 20).exp()


def importance_weights(gap: Tensor, rows: Rows, config: RolloutCorrectionConfig) -> Tensor:
    """Return each token's truncated importance weight.

    For batch normalisation, `rows` must be the full batch.
    """
    weights = (
        importance_ratios(gap, rows, config)
        .clamp(max=config.rollout_is_threshold)
        .where(rows.mask, 0)
    )
    if not config.rollout_is_batch_normalize or not rows.mask.any():
        return weights
    trained = (
        rows.mean(weights)[rows.counts > 0]
        if config.rollout_is == "sequence"
        else weights[rows.mask]
    )
    mean = trained.mean()
    return weights / mean if mean > 1e-8 else weights


def accepted_tokens(gap: Tensor, rows: Rows, config: RolloutCorrectionConfig) -> Tensor:
    """Return the mask of the trained tokens that pass every rejection rule of `rollout_rs`."""
    statistics = {"k1": -gap, "k2": gap.square() / 2, "k3": torch.expm1(gap) - gap}
    reductions = {"seq_sum": rows.sum, "seq_mean": rows.mean, "seq_max": rows.max}
    accepted = rows.mask
    for rule in rejection_rules(config):
        value = statistics[rule.statistic]
        if rule.level != "token":
            value = rows.spread(reductions[rule.level](value))
        accepted = accepted & (rule.low <= value) & (value <= rule.high)
    return accepted
