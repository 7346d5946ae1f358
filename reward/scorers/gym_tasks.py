"""Score the tasks of the library reasoning-gym with that library's own scorers."""

import json
import re
from functools import cache
from typing import Any

SOURCE_PREFIX = "reasoning_gym/"
_NO_CALL_OR_ATTRIBUTE = re.compile(r"[^(.]*")
_FUNCTIONS = "sqrt|exp|log|ln|pi|Abs|a?(?:sin|cos|tan|sec|csc|cot)h?"
_MATHEMATICS = re.compile(rf"(?:\d*\.\d+|[\d\s()+*/^-]|(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z]))*+", re.ASCII)
EVALUATED_ANSWERS = {
    **dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), _NO_CALL_OR_ATTRIBUTE),
    **dict.fromkeys(("countdown", "puzzle24", "polynomial_multiplication"), _MATHEMATICS),
    **dict.fromkeys(("simple_integration", "intermediate_integration"), _MATHEMATICS),
}
"""These tasks' scorers run the answer as Python, so they are given only an answer of this form."""


@cache
def _task(name: str, options: str) -> Any:
    import reasoning_gym  # It is an extra.

    return reasoning_gym.create_dataset(name, **json.loads(options))


def compute_score(response: str, ground_truth: str) -> dict[str, float]:
    """Score the last answer in <answer> tags. The score may give partial credit, and `acc` does not."""
    truth = json.loads(ground_truth)
    task = _task(truth["task"], json.dumps(truth["options"]))
    _, is_opened, rest = response.rpartition("</think>")[2].rpartition("<answer>")
    answer, is_closed, _ = rest.partition("</answer>")
    form = EVALUATED_ANSWERS.get(truth["task"])
    if not (is_opened and is_closed) or (form and not form.fullmatch(answer)):
        return {"score": 0.0, "acc": 0.0}
    try:
        score = float(task.score_answer(answer.strip(), truth["entry"]))
    except Exception:  # Some scorers raise on an answer of the wrong form. `tandem prepare` has tried the right one.
        score = 0.0
    return {"score": score, "acc": float(score == 1)}
