"""Estimate pass@k from each prompt's count of right samples, with a confidence interval over
prompts."""

import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from rollout.batch import Array

Z = NormalDist().inv_cdf(0.975)


class Interval(NamedTuple):
    """An estimate with its 95% confidence interval."""

    value: float
    low: float
    high: float


def sizes_of_k(n: int) -> list[int]:
    """Return the powers of two below n, and n itself."""
    return [*(2**power for power in range((n - 1).bit_length())), n]


def pass_at_k(right: Array, n: int, k: int) -> Interval:
    """Return the chance that k of a prompt's n samples, drawn without replacement, hold a right
    one."""
    chances = {
        count: 1 - math.comb(n - count, k) / math.comb(n, k) for count in set(right.tolist())
    }
    return _wilson(
        np.array([chances[count] for count in right.tolist()]), most_trials=len(right) * n / k
    )


def _wilson(per_prompt: Array, most_trials: float) -> Interval:
    """Return the Wilson interval of the mean over prompts.

    A prompt's samples are not independent, so the number of trials is the one that the prompts'
    spread implies. Mean and standard error alone would claim certainty at 0% and at 100%.
    """
    mean, variance, prompts = float(per_prompt.mean()), float(per_prompt.var()), len(per_prompt)
    trials = (
        min(prompts * mean * (1 - mean) / variance, most_trials) if variance > 1e-12 else prompts
    )
    centre = mean + Z**2 / (2 * trials)
    width = Z * math.sqrt(mean * (1 - mean) / trials + (Z / (2 * trials)) ** 2)
    low, high = ((centre + sign * width) / (1 + Z**2 / trials) for sign in (-1, 1))
    return Interval(mean, max(0, min(low, mean)), min(1, max(high, mean)))
