"""Correct a batch for the gap between sampler and trainer, and measure that gap."""

import numpy as np
import torch
from torch import Tensor

from config.schema import RolloutCorrectionConfig
from rollout.batch import Array, Batch
from trainer.monitoring.meter import Meter
from workers.losses.aggregation import Rows
from workers.losses.correction import accepted_tokens, importance_ratios, importance_weights


def corrected(batch: Batch, config: RolloutCorrectionConfig, meter: Meter) -> Batch:
    """Without old log-probs there is nothing to do here: the loss finds its own weights."""
    if batch.old_log_probs is None or not (config.weighs or config.rollout_rs):
        return batch
    gap, rows = _gap(batch)
    if config.weighs:
        batch = batch.with_columns(importance_weights=importance_weights(gap, rows, config).numpy())
    if config.rollout_rs:
        mask = accepted_tokens(gap, rows, config).numpy()
        meter["rollout_corr/rollout_rs_masked_fraction"] = 1 - mask[batch.mask].mean()
        meter["rollout_corr/rollout_rs_seq_masked_fraction"] = (batch.row_sums(batch.mask & ~mask) > 0).mean()
        batch = batch.with_columns(mask=mask)
    return batch


def gap_metrics(batch: Batch, config: RolloutCorrectionConfig) -> dict[str, float]:
    """Of rows that have old log-probs and a trained token."""
    counts = batch.row_sums(batch.mask)
    trainer_nll, sampler_nll = (
        -batch.row_sums(column * batch.mask) / counts for column in (batch.old_log_probs, batch.sampler_log_probs)
    )
    trainer, sampler = batch.old_log_probs[batch.mask], batch.sampler_log_probs[batch.mask]
    gap, excess = trainer - sampler, trainer_nll - sampler_nll
    ratio = _exp(gap)
    correction = {
        "log_prob_abs_diff": np.abs(gap).mean(),
        "kl": -gap.mean(),
        "k3_kl": (ratio - gap - 1).mean(),
        "chi2_token": np.square(ratio).mean() - 1,
        "chi2_seq": np.square(_exp(-excess * counts)).mean() - 1,
        "training_ppl": _exp(trainer_nll).mean(),
        "training_log_ppl": trainer_nll.mean(),
        "rollout_ppl": _exp(sampler_nll).mean(),
        "rollout_log_ppl": sampler_nll.mean(),
        "log_ppl_diff": excess.mean(),
        "log_ppl_abs_diff": np.abs(excess).mean(),
        "ppl_ratio": _exp(excess).mean(),
        **(_weight_metrics(batch, config) if config.rollout_is else {}),
    }
    return {f"rollout_corr/{name}": value for name, value in correction.items()} | _probability_metrics(
        np.exp(trainer), np.exp(sampler)
    )


def _probability_metrics(trainer: Array, sampler: Array) -> dict[str, float]:
    distance, spread = np.abs(trainer - sampler), trainer.std() * sampler.std()
    covariance = ((trainer - trainer.mean()) * (sampler - sampler.mean())).mean()
    return {
        "training/rollout_probs_diff_valid": 1,
        "training/rollout_probs_diff_max": distance.max(),
        "training/rollout_probs_diff_mean": distance.mean(),
        "training/rollout_probs_diff_std": distance.std(),
        "training/rollout_actor_probs_pearson_corr": covariance / spread if spread else 0.0,
    }


def _weight_metrics(batch: Batch, config: RolloutCorrectionConfig) -> dict[str, float]:
    gap, rows = _gap(batch)
    ratios, limit = importance_ratios(gap, rows, config), config.rollout_is_threshold
    per_token, per_row = ratios[rows.mask].numpy(), rows.mean(ratios).numpy()
    weights = np.minimum(per_token, limit)
    metrics = {"rollout_is_eff_sample_size": weights.mean() ** 2 / np.square(weights).mean()}
    for name, fraction, values in (
        ("rollout_is", "ratio_fraction", per_token),
        ("rollout_is_seq", "fraction", per_row),
    ):
        metrics |= {f"{name}_{statistic}": getattr(values, statistic)() for statistic in ("mean", "std", "min", "max")}
        metrics |= {
            f"{name}_{fraction}_high": np.mean(values > limit),
            f"{name}_{fraction}_low": np.mean(values < 1 / limit),
        }
    return metrics | {"rollout_is_seq_max_deviation": np.abs(per_row - 1).max()}


def _gap(batch: Batch) -> tuple[Tensor, Rows]:
    return torch.from_numpy(batch.old_log_probs - batch.sampler_log_probs), Rows(batch, torch.device("cpu"))


def _exp(values: Array) -> Array:
    return np.exp(np.clip(values, -20, 20))
