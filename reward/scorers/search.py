"""Score Search-R1's question answering by exact match, with the normalisation of SQuAD."""

import re
import string
from typing import Any

# A response with more answer tags than this keeps a quarter of its score.
MOST_TAGS = 10


def normalize_answer(text: str) -> str:
    """Return text in lower case, without punctuation, articles or extra spaces."""
    letters = text.lower().translate(dict.fromkeys(map(ord, string.punctuation)))
    return " ".join(re.sub(r"\b(?:an?|the)\b", " ", letters).split())


def extract_solution(solution_str: str) -> str | None:
    """Return the content of the last complete answer tag, or None."""
    before, closed, _ = solution_str.rpartition("</answer>")
    _, opened, answer = before.rpartition("<answer>")
    return answer.strip() if opened and closed else None


def em_check(prediction: str, golden_answers: Any) -> int:
    """Return 1 if the prediction equals one of the accepted answers."""
    return int(_comparable(prediction) in _normalized(golden_answers))


def subem_check(prediction: str, golden_answers: Any) -> int:
    """Return 1 if the prediction contains one of the accepted answers."""
    return int(
        any(answer and answer in _comparable(prediction) for answer in _normalized(golden_answers))
    )


def compute_score(
    solution_str: str,
    ground_truth: Any,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """Return `score` for an answer in `ground_truth["target"]`, and `format_score` for another.

    A response without tags scores 0.
    """
    if (answer := extract_solution(solution_str)) is None:
        return 0.0
    if not (answer and em_check(answer, ground_truth["target"])):
        return format_score
    return (
        score / 4 if max(map(solution_str.count, ("<answer>", "</answer>"))) > MOST_TAGS else score
    )


def compute_score_subem(
    solution_str: str,
    ground_truth: Any,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """Score as `compute_score` does, but accept an answer that merely contains a right one."""
    if (answer := extract_solution(solution_str)) is None:
        return 0.0
    return score if subem_check(answer, ground_truth["target"]) else format_score


def _comparable(answer: str) -> str:
    """Return the normal form, unless nothing is left of it: "The The" is not "?"."""
    return normalize_answer(answer) or answer.strip().lower()


def _normalized(answers: Any) -> list[str]:
    return [
        _comparable(str(answer)) for answer in ([answers] if isinstance(answers, str) else answers)
    ]
