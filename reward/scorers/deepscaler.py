"""Score DeepScaleR by the last box after the thinking has ended."""

from typing import Any

from reward.scorers import boxed_math


def compute_score(solution_str: str, ground_truth: Any) -> float:
    """Score 1 if the last box after </think> is equivalent to the ground truth, and 0 otherwise."""
    return boxed_math.compute_score(solution_str.partition("</think>")[2], ground_truth)
