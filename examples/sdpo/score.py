"""The demo's reward, with feedback.

If `unit` is set, the answer must name it, although the prompt never does.
"""

import re
from typing import Any


def compute_score(solution_str: str, ground_truth: str, unit: str = "") -> dict[str, Any]:
    right_number = re.findall(r"-?\d+", solution_str)[-1:] == [ground_truth]
    wanted = f"{ground_truth} {unit}".strip()
    correct = right_number and wanted in solution_str
    return {
        "score": float(correct),
        "acc": correct,
        "right_number": right_number,
        "feedback": "" if correct else f"The answer is {wanted}.",
    }
