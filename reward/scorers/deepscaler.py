"""DeepScaleR: the last box after the thinking has ended."""

from typing import Any

from reward.scorers import boxed_math


def compute_score(solution_str: str, ground_truth: Any) -> float:
    return boxed_math.compute_score(solution_str.partition("</think>")[2], ground_truth)
