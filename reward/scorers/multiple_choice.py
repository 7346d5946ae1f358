"""SciKnowEval: the letter in the last `<answer>`."""

from typing import Any


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    _, tag, rest = solution_str.rpartition("<answer>")
    answer = rest.partition("</answer>")[0].strip()[:200] if tag else ""
    correct = answer == str(ground_truth).strip()
    return {"score": float(correct), "acc": correct, "pred": answer}
