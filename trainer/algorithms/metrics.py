"""The statistics of a policy-gradient step, under verl's metric names."""

import math

import numpy as np

from config.schema import RolloutCorrectionConfig
from rollout.batch import Batch
from trainer.algorithms.correction import gap_metrics
from trainer.monitoring.metrics import Metrics, mean_max_min

# Log-prob statistics use about this many tokens at most. On a large batch they would dominate the
# driver's time.
POLICY_METRIC_TOKENS = 2**22


def advantage_metrics(batch: Batch) -> Metrics:
    """Return the statistics of rewards, advantages, returns and, with a critic, values."""
    returns = batch.trained(batch.returns)
    metrics = {
        **mean_max_min("critic/rewards", batch.row_sums(batch.rewards)),
        **mean_max_min("critic/advantages", batch.trained(batch.advantages)),
        **mean_max_min("critic/returns", returns),
    }
    if batch.values is not None:
        values = batch.trained(batch.values)
        metrics |= mean_max_min("critic/values", values)
        metrics["critic/vf_explained_var"] = 1 - np.var(returns - values) / (np.var(returns) + 1e-5)
    return metrics


def policy_sample(batch: Batch, measured: list[Batch]) -> Batch:
    """Return some of the rows that are in the `measured` parts, with what those have found."""
    ids = np.concatenate([batch.ids[:0], *(part.ids for part in measured)])
    sample = _subsampled(batch.only("sampler_log_probs").where(np.isin(batch.ids, ids)))
    if not len(sample):
        return sample
    columns = "old_log_probs", "entropy"
    found = (part.only(*columns).where(np.isin(part.ids, sample.ids)) for part in measured if part)
    return sample.join(Batch.concat(found), *columns)


def _subsampled(batch: Batch) -> Batch:
    """Return the batch, or evenly spaced rows of a large one."""
    stride = math.ceil(len(batch.mask) / POLICY_METRIC_TOKENS)
    return batch.take(range(0, len(batch), stride)) if stride > 1 else batch


def policy_metrics(batch: Batch, correction: RolloutCorrectionConfig) -> Metrics:
    """Return the actor's entropy and its gap to the engine, on rows that it has computed."""
    batch = _subsampled(batch)
    return {"actor/entropy": batch.entropy[batch.mask].mean(), **gap_metrics(batch, correction)}
