"""The metrics of the scheduler: how stale a batch is, and what the engines have done for it."""

import math

import numpy as np

from rollout.batch import Batch
from rollout.replica import EngineWork
from trainer.episodes.buffer import Group
from trainer.monitoring.metrics import Metrics, mean_max_min

OFF_POLICY = "training/off_policy"


def off_policy_metrics(batch: Batch, versions: list[int]) -> Metrics:
    """Return how many steps old the episodes' weights are.

    `versions` holds those of the last steps, up to this one.
    """
    has_tokens, offsets = batch.lengths > 0, batch.offsets
    first = batch.weight_versions[offsets[:-1][has_tokens]]
    last = batch.weight_versions[offsets[1:][has_tokens] - 1]
    worst, least = (
        len(versions) - np.searchsorted(versions, tokens, side="right") for tokens in (first, last)
    )
    return {
        **mean_max_min(f"{OFF_POLICY}/trajectory_spans", worst - least + 1),
        **mean_max_min(f"{OFF_POLICY}/trajectory_staleness", least),
        **mean_max_min(f"{OFF_POLICY}/trajectory_staleness_worst", worst),
    }


def dropped_metrics(groups: list[Group], step: int) -> Metrics:
    """Describe the groups that were dropped as too old."""
    ages = np.array([step - group.started + 1 for group in groups])
    return {f"{OFF_POLICY}/evicted_samples": len(groups)} | mean_max_min(
        f"{OFF_POLICY}/evicted_samples_staleness", ages
    )


def work_metrics(work: EngineWork, replicas: int) -> Metrics:
    """Return the work of the average replica since the last batch."""
    totals = {"busy_s": work.seconds, "steps": work.steps, "tokens": work.tokens}
    metrics = {f"perf/engine/{name}": total / replicas for name, total in totals.items()} | {
        "perf/engine/replicas": replicas
    }
    return metrics | (
        {"perf/engine/token_latency_s": work.quickest_step_s}
        if math.isfinite(work.quickest_step_s)
        else {}
    )
