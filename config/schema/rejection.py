"""Parse the rejection sampling rules in `rollout_rs` and `rollout_rs_threshold`."""

import math
from dataclasses import dataclass

from config.errors import UserError
from config.key_patterns import expand
from config.schema import RolloutCorrectionConfig

KEY = "algorithm.rollout_correction.rollout_rs"
NAMES = expand("{{token,seq_sum,seq_mean}_k{1,2,3},seq_max_k{2,3}}")


@dataclass(frozen=True)
class RejectionRule:
    """A rule that masks each token or sequence whose statistic is outside `low` and `high`."""

    level: str
    statistic: str
    low: float
    high: float


def rejection_rules(config: RolloutCorrectionConfig) -> list[RejectionRule]:
    """Return the configured rules, or raise a `UserError` if a name or a threshold is invalid."""
    names, bounds = _split_commas(config.rollout_rs), _split_commas(config.rollout_rs_threshold)
    if unknown := [name for name in names if name not in NAMES]:
        raise UserError(f"{KEY}: {unknown[0]} is unknown. Choose from: {', '.join(sorted(NAMES))}.")
    if names and len(bounds) not in (1, len(names)):
        raise UserError(
            f"{KEY}_threshold needs one value for all {len(names)} rule(s), or one for each."
        )
    return [_rule(name, bounds[index % len(bounds)]) for index, name in enumerate(names)]


def _split_commas(items: list[str]) -> list[str]:
    return [part.strip() for item in items for part in item.split(",")]


def _rule(name: str, bound: str) -> RejectionRule:
    level, _, statistic = name.rpartition("_")
    try:
        numbers = [float(part) for part in bound.split("_")]
    except ValueError:
        numbers = []
    max_count = 2 if statistic == "k1" else 1
    if not 1 <= len(numbers) <= max_count or not all(number > 0 for number in numbers):
        form = (
            "a positive ratio, or two as low_high" if statistic == "k1" else "one positive number"
        )
        raise UserError(f"{KEY}_threshold: {name} needs {form}, not {bound!r}.")
    if statistic != "k1":
        return RejectionRule(level, statistic, -math.inf, numbers[0])
    low, high = sorted(numbers if len(numbers) == 2 else [1 / numbers[0], numbers[0]])
    return RejectionRule(level, statistic, math.log(low) if low else -math.inf, math.log(high))
