"""Score geometry3k: 0.9 for the boxed answer, and 0.1 for thinking first."""

from typing import Any

from reward.scorers import boxed_math
from reward.scorers.equivalence import last_boxed


def format_reward(predict_str: str) -> float:
    """Return 1 if the response opens with <think> and has a box after </think>, and 0 otherwise."""
    has_box = last_boxed(predict_str.partition("</think>")[2]) is not None
    return float(has_box and predict_str.lstrip().startswith("<think>"))


def compute_score(predict_str: str, ground_truth: Any, format_score: float = 0.1) -> float:
    """Return the weighted sum of accuracy and format, in which the format has the weight `format_score`."""
    accuracy = boxed_math.compute_score(predict_str, ground_truth)
    return (1 - format_score) * accuracy + format_score * format_reward(predict_str)
