"""Choose tokens by the covariance of advantage and log-prob, which predicts falling entropy.

Each function gets the trained tokens of one mini-batch, and returns the indices of those that it
chooses.
"""

from collections.abc import Callable

import numpy as np

from config.schema import ActorConfig
from rollout.batch import Array

Selector = Callable[[Array, Array, ActorConfig, np.random.Generator], Array]


def random_within_bounds(
    advantages: Array, log_probs: Array, config: ActorConfig, random: np.random.Generator
) -> Array:
    """Choose Clip-Cov's tokens at random, from those with a covariance within the bounds."""
    settings, covariance = config.policy_loss, _covariance(advantages, log_probs)
    eligible = np.flatnonzero(
        (settings.clip_cov_lb < covariance) & (covariance < settings.clip_cov_ub)
    )
    return random.permutation(eligible)[: _count(settings.clip_cov_ratio, covariance)]


def highest_covariance(
    advantages: Array, log_probs: Array, config: ActorConfig, random: np.random.Generator
) -> Array:
    """Choose KL-Cov's tokens: those with the highest covariance."""
    covariance = _covariance(advantages, log_probs)
    count = _count(config.policy_loss.kl_cov_ratio, covariance)
    return np.argpartition(covariance, -count)[-count:]


def _covariance(advantages: Array, log_probs: Array) -> Array:
    return (advantages - advantages.mean()) * (log_probs - log_probs.mean())


def _count(fraction: float, tokens: Array) -> int:
    return max(1, int(fraction * len(tokens)))
