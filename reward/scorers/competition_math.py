"""The scorers of the maths data sets.

They differ in where the answer stands, and in what a right one earns.
"""

import re
from typing import Any

from reward.scorers.boxes import last_boxed
from reward.scorers.equivalence import is_equivalent, normalise

ANSWER_MARKER = re.compile(r"answer[ *]{0,4}:", re.IGNORECASE)


def boxed_score(solution_str: str, ground_truth: Any) -> float:
    """Score MATH: 1 if the last boxed answer is equivalent to the ground truth, and 0 otherwise."""
    answer = last_boxed(solution_str)
    return float(answer is not None and is_equivalent(answer, ground_truth))


def deepscaler_score(solution_str: str, ground_truth: Any) -> float:
    """Score DeepScaleR: as MATH, but only a box after </think> counts."""
    return boxed_score(solution_str.partition("</think>")[2], ground_truth)


def geometry_score(
    predict_str: str, ground_truth: Any, use_boxed: bool = True, format_score: float = 0.1
) -> float:
    """Score geometry3k: a weighted sum of accuracy and format, whose weight is `format_score`."""
    if isinstance(use_boxed, float):  # A third positional argument may also be the format's weight.
        use_boxed, format_score = True, use_boxed
    accuracy = acc_reward(predict_str, ground_truth, use_boxed)
    return (1 - format_score) * accuracy + format_score * format_reward(predict_str)


def acc_reward(predict_str: str, ground_truth: Any, use_boxed: bool = True) -> float:
    """Score the last box, or the whole response."""
    return (
        boxed_score(predict_str, ground_truth)
        if use_boxed
        else float(is_equivalent(predict_str, ground_truth))
    )


def format_reward(predict_str: str) -> float:
    """Return 1 if the response opens with <think> and has a box after </think>, and 0 otherwise."""
    has_box = last_boxed(predict_str.partition("</think>")[2]) is not None
    return float(has_box and predict_str.lstrip().startswith("<think>"))


def dapo_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score DAPO and AIME: +1 if the marked answer is equivalent to the truth, and -1 otherwise."""
    return signed_score(marked_answer(solution_str), ground_truth)


def signed_score(answer: str | None, ground_truth: Any) -> dict[str, Any]:
    """Return DAPO's fields for an answer, which is None if the response has none."""
    correct = answer is not None and is_equivalent(answer, ground_truth)
    return {
        "score": 1.0 if correct else -1.0,
        "acc": correct,
        "pred": normalise(answer) if answer else "[INVALID]",
    }


def marked_answer(solution_str: str) -> str | None:
    """Return what follows the last `Answer:`, without Markdown or a box, or None without one."""
    *before, rest = ANSWER_MARKER.split(solution_str)
    if not before:
        return None
    line = rest.lstrip(" *\t\r\n").partition("\n")[0].strip(" *\t\r").removesuffix(".").rstrip("*")
    return last_boxed(line) if line.count("\\boxed") == 1 else line
