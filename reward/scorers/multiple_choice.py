"""Score SciKnowEval by the letter in the last `<answer>` tag."""

from typing import Any


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the last `<answer>` tag holds exactly the ground truth, and 0 otherwise."""
    _, tag, rest = solution_str.rpartition("<answer>")
    answer = rest.partition("</answer>")[0].strip()[:200] if tag else ""
    correct = answer == str(ground_truth).strip()
    return {"score": float(correct), "acc": correct, "pred": answer}
