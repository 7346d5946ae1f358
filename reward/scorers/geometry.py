"""geometry3k: 0.9 for the boxed answer and 0.1 for thinking first."""

from typing import Any

from reward.scorers import boxed_math
from reward.scorers.equivalence import last_boxed


def format_reward(predict_str: str) -> float:
    return float(
        predict_str.lstrip().startswith("<think>") and last_boxed(predict_str.partition("</think>")[2]) is not None
    )


def compute_score(predict_str: str, ground_truth: Any, format_score: float = 0.1) -> float:
    return (1 - format_score) * boxed_math.compute_score(predict_str, ground_truth) + format_score * format_reward(
        predict_str
    )
