"""Say which samples are right, and estimate pass@k with an interval over prompts."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from config.schema import RewardConfig
from rollout.batch import Array, Batch, as_numbers
from trainer.episodes.failed_episodes import of_kind
from trainer.episodes.reward_terms import AGENT, JUDGE, RULE

RIGHT_FROM = 0.5
Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


def are_right(batch: Batch, config: RewardConfig, right_from: float = RIGHT_FROM) -> Array:
    """Return which rows have an `acc`, or else a main reward, of at least `right_from`.

    One that has failed is never right.
    """
    # The sum of several rewards says little about whether an answer is right, so the first of them
    # decides.
    first_function = [entry.rpartition(":")[2] for entry in config.functions[:1]]
    has_rule_field = config.judge.is_on or config.rule_weight is not None
    unweighted = [RULE, JUDGE] if has_rule_field else []
    values = np.full(len(batch), np.nan)
    for name in ("acc", AGENT, *first_function, *unweighted, "score"):
        if name in batch.extras:
            values = np.where(np.isnan(values), as_numbers(batch.extras[name]), values)
    return (values >= right_from) & of_kind(batch, None)


def sizes_of_k(n: int) -> list[int]:
    """Return the powers of two below n, and n itself."""
    return [*(2**power for power in range((n - 1).bit_length())), n]


def pass_at_k(right: Array, n: int, k: int) -> Interval:
    """Return the chance of a right one among k of n samples, drawn without replacement."""
    counts = right.tolist()
    chances = {count: 1 - math.comb(n - count, k) / math.comb(n, k) for count in set(counts)}
    return _wilson(np.array([chances[count] for count in counts]), most_trials=len(right) * n / k)


def _wilson(per_prompt: Array, most_trials: float) -> Interval:
    """Return the Wilson interval of the mean over prompts.

    A prompt's samples are not independent, so the number of trials is the one that the prompts'
    spread implies. Mean and standard error alone would claim certainty at 0% and at 100%.
    """
    mean, variance, prompts = float(per_prompt.mean()), float(per_prompt.var()), len(per_prompt)
    trials: float = prompts
    if variance > 1e-12:
        trials = min(prompts * mean * (1 - mean) / variance, most_trials)
    centre = mean + Z**2 / (2 * trials)
    width = Z * math.sqrt(mean * (1 - mean) / trials + (Z / (2 * trials)) ** 2)
    low, high = ((centre + sign * width) / (1 + Z**2 / trials) for sign in (-1, 1))
    return Interval(mean, max(0, min(low, mean)), min(1, max(high, mean)))
