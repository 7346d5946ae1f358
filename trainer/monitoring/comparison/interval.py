"""The mean of paired differences, with its 95% interval."""

import math
from collections.abc import Sequence
from statistics import NormalDist, fmean, pvariance
from typing import NamedTuple

Z = NormalDist().inv_cdf(0.975)


class Difference(NamedTuple):
    """An estimated difference with its 95% confidence interval."""

    value: float
    low: float
    high: float

    @property
    def sign(self) -> int:
        """1 or -1 if the interval lies on that side of zero, and else 0."""
        return (self.low > 0) - (self.high < 0)


def paired_difference(per_prompt: Sequence[float], largest: float = 1.0) -> Difference:
    """Return the mean of one difference for each prompt, none of which can exceed `largest`.

    A prompt's samples are not independent, so each prompt counts once. The usual interval claims
    certainty when few prompts have changed. So, as in Bonett and Price's interval for paired
    proportions, the largest rise and the largest fall are each added once. Student's t
    takes the place of their z, with which four prompts could decide.
    """
    adjusted = [*per_prompt, largest, -largest]
    mean, centre = fmean(per_prompt), fmean(adjusted)
    width = student_t(len(adjusted) - 1) * math.sqrt(pvariance(adjusted) / len(adjusted))
    low, high = max(-largest, centre - width), min(largest, centre + width)
    return Difference(mean, min(low, mean), max(high, mean))


def student_t(degrees: int) -> float:
    """Return the 97.5% quantile of Student's t, by the first terms of its series."""
    first = (Z**3 + Z) / 4
    second = (5 * Z**5 + 16 * Z**3 + 3 * Z) / 96
    third = (3 * Z**7 + 19 * Z**5 + 17 * Z**3 - 15 * Z) / 384
    return Z + first / degrees + second / degrees**2 + third / degrees**3
