"""Correct and measure the gap between the engine's and the trainer's log-probs."""

import numpy as np
import torch
from torch import Tensor

from config.schema import RolloutCorrectionConfig
from rollout.batch import Array, Batch
from trainer.monitoring.meter import Meter
from workers.losses.aggregation import Rows
from workers.losses.correction import accepted_tokens, importance_ratios, importance_weights


def apply_rollout_correction(batch: Batch, config: RolloutCorrectionConfig, meter: Meter) -> Batch:
    """Return the batch with its importance weights, and with the rejected tokens masked out.

    A batch without old log-probs is returned unchanged, since the loss then computes the weights
    itself.
    """
    if batch.old_log_probs is None or not (config.uses_importance_weights or config.rollout_rs):
        return batch
    gap, rows = _log_prob_gap(batch)
    if config.uses_importance_weights:
        batch = batch.with_columns(importance_weights=importance_weights(gap, rows, config).numpy())
    if config.rollout_rs:
        mask = accepted_tokens(gap, rows, config).numpy()
        meter["rollout_corr/rollout_rs_masked_fraction"] = 1 - mask[batch.mask].mean()
        has_rejected = batch.row_sums(batch.mask & ~mask) > 0
        meter["rollout_corr/rollout_rs_seq_masked_fraction"] = has_rejected.mean()
        batch = batch.with_columns(mask=mask)
    return batch


def gap_metrics(batch: Batch, config: RolloutCorrectionConfig) -> dict[str, float]:
    """Return the metrics of the log-prob gap.

    Every row must have old log-probs and a trained token.
    """
    counts = batch.row_sums(batch.mask)
    trainer_nll = -batch.row_sums(batch.old_log_probs * batch.mask) / counts
    sampler_nll = -batch.row_sums(batch.sampler_log_probs * batch.mask) / counts
    trainer, sampler = batch.old_log_probs[batch.mask], batch.sampler_log_probs[batch.mask]
    gap, nll_gap = trainer - sampler, trainer_nll - sampler_nll
    ratio = _clipped_exp(gap)
    metrics = {
        "log_prob_abs_diff": np.abs(gap).mean(),
        "kl": -gap.mean(),
        "k3_kl": (ratio - gap - 1).mean(),
        "chi2_token": np.square(ratio).mean() - 1,
        "chi2_seq": np.square(_clipped_exp(-nll_gap * counts)).mean() - 1,
        "training_ppl": _clipped_exp(trainer_nll).mean(),
        "training_log_ppl": trainer_nll.mean(),
        "rollout_ppl": _clipped_exp(sampler_nll).mean(),
        "rollout_log_ppl": sampler_nll.mean(),
        "log_ppl_diff": nll_gap.mean(),
        "log_ppl_abs_diff": np.abs(nll_gap).mean(),
        "ppl_ratio": _clipped_exp(nll_gap).mean(),
    }
    if config.rollout_is:
        metrics |= _weight_metrics(batch, config)
    prefixed = {f"rollout_corr/{name}": value for name, value in metrics.items()}
    return prefixed | _probability_metrics(np.exp(trainer), np.exp(sampler))


def _probability_metrics(trainer: Array, sampler: Array) -> dict[str, float]:
    distance, std_product = np.abs(trainer - sampler), trainer.std() * sampler.std()
    covariance = ((trainer - trainer.mean()) * (sampler - sampler.mean())).mean()
    correlation = covariance / std_product if std_product else 0.0
    return {
        "training/rollout_probs_diff_valid": 1,
        "training/rollout_probs_diff_max": distance.max(),
        "training/rollout_probs_diff_mean": distance.mean(),
        "training/rollout_probs_diff_std": distance.std(),
        "training/rollout_actor_probs_pearson_corr": correlation,
    }


def _weight_metrics(batch: Batch, config: RolloutCorrectionConfig) -> dict[str, float]:
    gap, rows = _log_prob_gap(batch)
    ratios, threshold = importance_ratios(gap, rows, config), config.rollout_is_threshold
    per_token, per_row = ratios[rows.mask].numpy(), rows.mean(ratios).numpy()
    weights = np.minimum(per_token, threshold)
    metrics = {"rollout_is_eff_sample_size": weights.mean() ** 2 / np.square(weights).mean()}
    levels = [("rollout_is", "ratio_fraction", per_token), ("rollout_is_seq", "fraction", per_row)]
    for name, fraction, values in levels:
        metrics |= {
            f"{name}_{statistic}": getattr(values, statistic)()
            for statistic in ("mean", "std", "min", "max")
        }
        metrics[f"{name}_{fraction}_high"] = np.mean(values > threshold)
        metrics[f"{name}_{fraction}_low"] = np.mean(values < 1 / threshold)
    return metrics | {"rollout_is_seq_max_deviation": np.abs(per_row - 1).max()}


def _log_prob_gap(batch: Batch) -> tuple[Tensor, Rows]:
    gap = torch.from_numpy(batch.old_log_probs - batch.sampler_log_probs)
    return gap, Rows(batch, torch.device("cpu"))


def _clipped_exp(values: Array) -> Array:
    return np.exp(np.clip(values, -20, 20))
