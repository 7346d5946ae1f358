"""Score DAPO and AIME by the rest of the line after the last `Answer:`."""

import re
from typing import Any

from reward.scorers.equivalence import is_equivalent, last_boxed, normalise

MARKER = re.compile(r"answer[ *]{0,4}:", re.IGNORECASE)


def marked_answer(solution_str: str) -> str | None:
    """Return what follows the last `Answer:`, without Markdown or a box, or None if there is no such marker."""
    *before, rest = MARKER.split(solution_str)
    if not before:
        return None
    line = rest.lstrip(" *\t\r\n").partition("\n")[0].strip(" *\t\r").removesuffix(".").rstrip("*")
    return last_boxed(line) if line.count("\\boxed") == 1 else line


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score +1 if the marked answer is equivalent to the ground truth, and -1 otherwise."""
    answer = marked_answer(solution_str)
    correct = answer is not None and is_equivalent(answer, ground_truth)
    prediction = normalise(answer[:200]) if answer else "[INVALID]"
    return {"score": 1.0 if correct else -1.0, "acc": correct, "pred": prediction}
