"""The demo's reward: 1 if the last number of the response is the answer."""

import re


def compute_score(solution_str: str, ground_truth: str) -> float:
    numbers = re.findall(r"-?\d+", solution_str)
    return float(bool(numbers) and numbers[-1] == ground_truth)
