"""The demo's arithmetic, with feedback. With a `form`, the response must follow a rule that the prompt never states."""

import re
from typing import Any


def compute_score(solution_str: str, ground_truth: str, form: str | None = None) -> dict[str, Any]:
    right_number = re.findall(r"-?\d+", solution_str)[-1:] == [ground_truth]
    wanted = (form or "The answer is N.").replace("N", ground_truth)
    correct = solution_str.strip() == wanted if form else right_number
    return {
        "score": float(correct),
        "acc": correct,
        "right_number": right_number,
        "feedback": "" if correct else f"Reply with exactly these words and nothing else: {wanted}",
    }
