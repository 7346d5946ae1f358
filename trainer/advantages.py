"""The advantage estimators. Each reads a batch with `rewards` and returns advantages and returns per token."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from config.schema import AlgorithmConfig
from rollout.batch import Array, Batch

EstimatorFunction = Callable[[Batch, AlgorithmConfig], tuple[Array, Array]]


@dataclass(frozen=True)
class Estimator:
    function: EstimatorFunction
    needs_critic: bool


ESTIMATORS: dict[str, Estimator] = {}


def register_estimator(name: str, *, needs_critic: bool = False) -> Callable[[EstimatorFunction], EstimatorFunction]:
    def register(function: EstimatorFunction) -> EstimatorFunction:
        ESTIMATORS[name] = Estimator(function, needs_critic)
        return function

    return register


def add_advantages(batch: Batch, config: AlgorithmConfig) -> Batch:
    results = ESTIMATORS[config.adv_estimator].function(batch, config)
    advantages, returns = (np.where(batch.mask, column, 0).astype(batch.rewards.dtype) for column in results)
    return batch.with_columns(advantages=advantages, returns=returns)


class Groups:
    """Statistics over the responses to one prompt. All arrays have one value per row."""

    def __init__(self, batch: Batch) -> None:
        _, first, self._group, counts = np.unique(batch.groups, True, True, True)
        self._first = first[self._group]
        self.size = counts[self._group]

    def sum(self, values: Array) -> Array:
        return np.bincount(self._group, values)[self._group]

    def centred(self, scores: Array, weights: Array | None = None) -> Array:
        """Less the group's mean: exactly zero where all are equal. A group of one has no baseline."""
        weights = np.ones(len(scores)) if weights is None else weights
        shifted = scores - scores[self._first]
        return np.where(self.size > 1, shifted - self.sum(shifted * weights) / np.maximum(self.sum(weights), 1), scores)

    def std(self, scores: Array) -> Array:
        variance = self.sum(self.centred(scores) ** 2) / np.maximum(self.size - 1, 1)
        return np.where(self.size > 1, np.sqrt(variance), 1)


def whiten(values: Array, mask: Array) -> Array:
    trained = values[mask]
    if len(trained) < 2:
        return np.zeros_like(values)
    return (values - trained.mean()) / np.sqrt(trained.var(ddof=1) + 1e-8)


def discounted_sums(batch: Batch, terms: Array, discount: float) -> Array:
    """For each trained token, its term plus the discounted sum at the row's next trained token."""
    sums = terms[batch.mask].astype(np.float64)
    counts = batch.row_sums(batch.mask).astype(np.int64)
    longest_first = np.argsort(-counts)
    ends, counts = np.cumsum(counts)[longest_first], counts[longest_first]
    for back in range(2, counts.max(initial=0) + 1):
        places = ends[: np.count_nonzero(counts >= back)] - back
        sums[places] += discount * sums[places + 1]
    result = np.zeros(len(terms))
    result[batch.mask] = sums
    return result


def per_response(batch: Batch, advantages: Array) -> tuple[Array, Array]:
    per_token = batch.spread(advantages)
    return per_token, per_token


@register_estimator("gae", needs_critic=True)
def gae(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    trained = np.flatnonzero(batch.mask)
    row = batch.spread(np.arange(len(batch)))[trained]
    next_values = np.zeros(len(batch.mask))
    next_values[trained[:-1]] = np.where(row[:-1] == row[1:], batch.values[trained[1:]], 0)
    errors = batch.rewards + config.gamma * next_values - batch.values
    advantages = discounted_sums(batch, errors, config.gamma * config.lam)
    return whiten(advantages, batch.mask), advantages + batch.values


@register_estimator("grpo")
def grpo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    groups, scores = Groups(batch), batch.row_sums(batch.rewards)
    scale = groups.std(scores) + 1e-6 if config.norm_adv_by_std_in_grpo else 1
    return per_response(batch, groups.centred(scores) / scale)
