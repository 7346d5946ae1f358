"""Score MATH by the content of the last box."""

from typing import Any

from reward.scorers.equivalence import is_equivalent, last_boxed


def compute_score(solution_str: str, ground_truth: Any) -> float:
    """Score 1 if the last boxed answer is equivalent to the ground truth, and 0 otherwise."""
    answer = last_boxed(solution_str)
    return float(answer is not None and is_equivalent(answer, ground_truth))
