"""The advantage estimators. Each reads a batch with `rewards` and returns advantages and returns per token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from config.schema import AlgorithmConfig
from rollout.batch import Array, Batch, Finish

EstimatorFunction = Callable[[Batch, AlgorithmConfig], tuple[Array, Array]]


@dataclass(frozen=True)
class Estimator:
    function: EstimatorFunction
    needs_critic: bool = False
    needs_greedy_baseline: bool = False
    compares_responses: bool = False
    """Whether its baseline comes from the other responses to the prompt."""
    reads: tuple[str, ...] | None = None
    """The settings under `algorithm` that it reads. None is any."""


ESTIMATORS: dict[str, Estimator] = {}


def register_estimator(name: str, **needs: Any) -> Callable[[EstimatorFunction], EstimatorFunction]:
    """`needs` are the fields of `Estimator`."""

    def register(function: EstimatorFunction) -> EstimatorFunction:
        ESTIMATORS[name] = Estimator(function, **needs)
        return function

    return register


def add_advantages(batch: Batch, config: AlgorithmConfig, group_size: int = 1) -> Batch:
    estimator, silent = ESTIMATORS[config.adv_estimator], np.zeros(len(batch), dtype=bool)
    advantages, returns = estimator.function(batch, config)
    if estimator.compares_responses and group_size > 1:  # Its siblings were left out, so it has no baseline.
        silent |= Groups(batch).size == 1
    if config.mask_truncated_samples:
        silent |= (batch.finish == Finish.LENGTH) & (batch.scores == 0)

    def masked(values: Array, mask: Array) -> Array:
        return (values if mask.all() else np.where(mask, values, 0)).astype(batch.rewards.dtype, copy=False)

    return batch.with_columns(
        advantages=masked(advantages, batch.mask & ~batch.spread(silent)), returns=masked(returns, batch.mask)
    )


class Groups:
    """Statistics over the responses to one prompt. All arrays have one value per row."""

    def __init__(self, batch: Batch) -> None:
        _, first, self._group, counts = np.unique(batch.groups, True, True, True)
        self._first = first[self._group]
        self.size = counts[self._group]

    def sum(self, values: Array) -> Array:
        return np.bincount(self._group, values)[self._group]

    def max(self, values: Array) -> Array:
        highest = np.full(len(values), -np.inf)
        np.maximum.at(highest, self._group, values)
        return highest[self._group]

    def differ(self, values: Array) -> Array:
        """Whether the group holds two different values, NaN aside."""
        highest, lowest = (sign * self.max(np.nan_to_num(sign * values, nan=-np.inf)) for sign in (1, -1))
        return highest > lowest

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
    per_token = batch.spread(advantages.astype(batch.rewards.dtype))
    return per_token, per_token


@register_estimator("gae", needs_critic=True, reads=("gamma", "lam"))
def gae(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    trained = np.flatnonzero(batch.mask)
    row = batch.spread(np.arange(len(batch)))[trained]
    next_values = np.zeros(len(batch.mask))
    next_values[trained[:-1]] = np.where(row[:-1] == row[1:], batch.values[trained[1:]], 0)
    errors = batch.rewards + config.gamma * next_values - batch.values
    advantages = discounted_sums(batch, errors, config.gamma * config.lam)
    return whiten(advantages, batch.mask), advantages + batch.values


def _scale(groups: Groups, scores: Array, config: AlgorithmConfig) -> Array | int:
    return groups.std(scores) + 1e-6 if config.norm_adv_by_std_in_grpo else 1


@register_estimator("grpo", compares_responses=True, reads=("norm_adv_by_std_in_grpo",))
def grpo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    groups, scores = Groups(batch), batch.row_sums(batch.rewards)
    return per_response(batch, groups.centred(scores) / _scale(groups, scores, config))


@register_estimator("grpo_passk", compares_responses=True, reads=("norm_adv_by_std_in_grpo",))
def grpo_passk(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The one best response gets its lead over the second."""
    groups, scores = Groups(batch), batch.row_sums(batch.rewards)
    best = scores == groups.max(scores)
    lead = scores - groups.max(np.where(best, -np.inf, scores))
    wins = best & (groups.sum(best) == 1) & (groups.size > 1)
    return per_response(batch, np.where(wins, lead, 0) / _scale(groups, scores, config))


@register_estimator("rloo", compares_responses=True, reads=())
def rloo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    groups = Groups(batch)
    centred = groups.centred(batch.row_sums(batch.rewards))
    return per_response(batch, centred * groups.size / np.maximum(groups.size - 1, 1))


@register_estimator("opo", compares_responses=True, reads=())
def opo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    return per_response(batch, Groups(batch).centred(batch.row_sums(batch.rewards), batch.row_sums(batch.mask)))


@register_estimator("gpg", compares_responses=True, reads=())
def gpg(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    scores = batch.row_sums(batch.rewards)
    return per_response(batch, Groups(batch).centred(scores) * len(batch) / max(np.count_nonzero(scores), 1))


@register_estimator("remax", needs_greedy_baseline=True, reads=())
def remax(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    returns = discounted_sums(batch, batch.rewards, 1)
    return returns - batch.spread(batch.baselines.astype(batch.rewards.dtype)), returns


@register_estimator("reinforce_plus_plus", reads=("gamma",))
def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    returns = discounted_sums(batch, batch.rewards, config.gamma)
    return whiten(returns, batch.mask), returns


@register_estimator("reinforce_plus_plus_baseline", compares_responses=True, reads=())
def reinforce_plus_plus_baseline(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    advantages = whiten(batch.spread(Groups(batch).centred(batch.row_sums(batch.rewards))), batch.mask)
    return advantages, advantages
