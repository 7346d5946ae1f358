"""The advantage estimators.

Each reads a batch with `rewards`, and returns advantages and returns per token.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from config.errors import StopError
from config.schema import AlgorithmConfig
from rollout.batch import Array, Batch, Finish, as_numbers
from rollout.groups import Groups
from tandem_internal.registry import Registry


@dataclass(frozen=True)
class Estimator:
    """A registered advantage estimator, with what it needs from the rest of the step."""

    function: Callable[[Batch, AlgorithmConfig], tuple[Array, Array]]
    needs_critic: bool = False
    needs_greedy_baseline: bool = False
    """Whether it needs the score of a greedy response to each prompt, in `batch.baselines`."""
    compares_responses: bool = False
    """Whether its baseline comes from the other responses to the prompt."""
    reads: tuple[str, ...] | None = None
    """The settings under `algorithm` that it reads, or None if it may read any."""
    needs_entropy: bool = False
    needs_old_log_probs: bool = False
    needs_ref_log_probs: bool = False
    columns: Sequence[str] = ()
    """The further columns that it reads from `batch.extras`."""


ESTIMATORS: Registry[Estimator] = Registry(Estimator)
register_estimator = ESTIMATORS.register


def add_advantages(batch: Batch, config: AlgorithmConfig, group_size: int = 1) -> Batch:
    """Add the estimator's `advantages` and `returns`, which are zero on untrained tokens."""
    estimator, is_zeroed = ESTIMATORS[config.adv_estimator], np.zeros(len(batch), dtype=bool)
    advantages, returns = estimator.function(batch, config)
    # A response that has lost its group has no baseline.
    if estimator.compares_responses and group_size > 1:
        is_zeroed |= Groups(batch).size == 1
    if config.mask_truncated_samples:
        is_zeroed |= (batch.finish == Finish.LENGTH) & (batch.scores == 0)

    def masked(values: Array, mask: Array) -> Array:
        values = values if mask.all() else np.where(mask, values, 0)
        return values.astype(batch.rewards.dtype, copy=False)

    advantages = masked(advantages, batch.mask & ~batch.spread(is_zeroed))
    return batch.with_columns(advantages=advantages, returns=masked(returns, batch.mask))


def whiten(values: Array, mask: Array) -> Array:
    """Normalise the values to zero mean and unit variance over the trained tokens."""
    trained = values[mask]
    if len(trained) < 2:
        return np.zeros_like(values)
    return (values - trained.mean()) / np.sqrt(trained.var(ddof=1) + 1e-8)


def discounted_sums(batch: Batch, values: Array, discount: float) -> Array:
    """Return each trained token's value plus the discounted sum at its row's next one."""
    sums = values[batch.mask].astype(np.float64)
    counts = batch.row_sums(batch.mask).astype(np.int64)
    longest_first = np.argsort(-counts)
    ends, counts = np.cumsum(counts)[longest_first], counts[longest_first]
    # All rows are walked backwards together. A row drops out once it has no token that far from its
    # end.
    for from_end in range(2, counts.max(initial=0) + 1):
        indices = ends[: np.count_nonzero(counts >= from_end)] - from_end
        sums[indices] += discount * sums[indices + 1]
    result = np.zeros(len(values))
    result[batch.mask] = sums
    return result


def per_response(batch: Batch, advantages: Array) -> tuple[Array, Array]:
    """Repeat each row's advantage for its tokens, as both the advantages and the returns."""
    per_token = batch.spread(advantages.astype(batch.rewards.dtype))
    return per_token, per_token


@register_estimator("gae", needs_critic=True, reads=("gamma", "lam"))
def gae(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """Generalised advantage estimation over the trained tokens, with whitened advantages."""
    trained = np.flatnonzero(batch.mask)
    row = batch.spread(np.arange(len(batch)))[trained]
    next_values = np.zeros(len(batch.mask))
    next_values[trained[:-1]] = np.where(row[:-1] == row[1:], batch.values[trained[1:]], 0)
    td_errors = batch.rewards + config.gamma * next_values - batch.values
    advantages = discounted_sums(batch, td_errors, config.gamma * config.lam)
    return whiten(advantages, batch.mask), advantages + batch.values


def _std_divisor(groups: Groups, scores: Array, config: AlgorithmConfig) -> Array | int:
    return groups.std(scores) + 1e-6 if config.norm_adv_by_std_in_grpo else 1


@register_estimator("grpo", compares_responses=True, reads=("norm_adv_by_std_in_grpo",))
def grpo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The score minus its group's mean, by default divided by the group's deviation."""
    groups, scores = Groups(batch), batch.row_sums(batch.rewards)
    return per_response(batch, groups.centred(scores) / _std_divisor(groups, scores, config))


@register_estimator(
    "gdpo",
    compares_responses=True,
    reads=("norm_adv_by_std_in_grpo", "gdpo_reward_keys", "gdpo_reward_weights"),
)
def gdpo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """A weighted sum of the GRPO advantages of several rewards, whitened over the batch."""
    groups, keys, total = Groups(batch), config.gdpo_reward_keys, np.zeros(len(batch))
    for key, weight in zip(keys, config.gdpo_reward_weights or [1.0] * len(keys), strict=True):
        rewards = as_numbers(batch.extras.get(key, np.full(len(batch), None)))
        if missing := np.count_nonzero(~np.isfinite(rewards)):
            raise StopError(
                f"algorithm.gdpo_reward_keys: {missing} of {len(batch)} responses have no number "
                f"for {key}. The reward function must return it for each. It has returned: "
                f"{', '.join(batch.extras)}."
            )
        total += weight * groups.centred(rewards) / _std_divisor(groups, rewards, config)
    advantages = whiten(batch.spread(total), batch.mask)
    return advantages, advantages


@register_estimator("grpo_passk", compares_responses=True, reads=("norm_adv_by_std_in_grpo",))
def grpo_passk(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """Only a group's single best response has an advantage: its margin over the second."""
    groups, scores = Groups(batch), batch.row_sums(batch.rewards)
    is_best = scores == groups.max(scores)
    margin = scores - groups.max(np.where(is_best, -np.inf, scores))
    is_sole_best = is_best & (groups.sum(is_best) == 1) & (groups.size > 1)
    return per_response(
        batch, np.where(is_sole_best, margin, 0) / _std_divisor(groups, scores, config)
    )


@register_estimator("rloo", compares_responses=True, reads=())
def rloo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The score minus the mean score of the other responses in its group."""
    groups = Groups(batch)
    centred = groups.centred(batch.row_sums(batch.rewards))
    return per_response(batch, centred * groups.size / np.maximum(groups.size - 1, 1))


@register_estimator("opo", compares_responses=True, reads=())
def opo(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The score minus its group's mean, in which each response is weighted by its length."""
    return per_response(
        batch, Groups(batch).centred(batch.row_sums(batch.rewards), batch.row_sums(batch.mask))
    )


@register_estimator("gpg", compares_responses=True, reads=())
def gpg(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The score minus its group's mean, divided by the batch's share of nonzero scores."""
    scores = batch.row_sums(batch.rewards)
    return per_response(
        batch, Groups(batch).centred(scores) * len(batch) / max(np.count_nonzero(scores), 1)
    )


@register_estimator("remax", needs_greedy_baseline=True, reads=())
def remax(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The return minus the score of the greedy response to the same prompt."""
    returns = discounted_sums(batch, batch.rewards, 1)
    return returns - batch.spread(batch.baselines.astype(batch.rewards.dtype)), returns


@register_estimator("reinforce_plus_plus", reads=("gamma",))
def reinforce_plus_plus(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The discounted return, whitened over the batch."""
    returns = discounted_sums(batch, batch.rewards, config.gamma)
    return whiten(returns, batch.mask), returns


@register_estimator("reinforce_plus_plus_baseline", compares_responses=True, reads=())
def reinforce_plus_plus_baseline(batch: Batch, config: AlgorithmConfig) -> tuple[Array, Array]:
    """The score minus its group's mean, whitened over the batch."""
    advantages = whiten(
        batch.spread(Groups(batch).centred(batch.row_sums(batch.rewards))), batch.mask
    )
    return advantages, advantages
