"""Score the tasks of the library reasoning-gym with that library's own scorers."""

import ast
import json
import re
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from typing import Any

from reward.scorers import countdown

SOURCE_PREFIX = "reasoning_gym/"
TIMEOUT_S = 5
_FUNCTIONS = "sqrt|exp|log|ln|pi|Abs|a?(?:sin|cos|tan|sec|csc|cot)h?"
_MATHEMATICS = re.compile(
    rf"(?:\d*\.\d+|[\d\s()+*/^-]|(?:{_FUNCTIONS}|[A-Za-z])(?![A-Za-z]))*+", re.ASCII
)


def _is_data(answer: str) -> bool:
    """Return whether Python would read no variable for this answer.

    The scorer's own hold the right one.
    """
    try:
        tree = ast.parse(answer.strip(), mode="eval")
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return True
    with suppress(ValueError, TypeError, RecursionError):
        ast.literal_eval(tree)
        return True
    return answer.strip().isalpha() and answer.isupper()


EVALUATED_ANSWERS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(("binary_matrix", "n_queens", "spiral_matrix", "string_insertion"), _is_data),
    **dict.fromkeys(("countdown", "puzzle24", "polynomial_multiplication"), _MATHEMATICS.fullmatch),
    **dict.fromkeys(("simple_integration", "intermediate_integration"), _MATHEMATICS.fullmatch),
}
"""These tasks' scorers run the answer as Python, so they are given only an answer of this form."""


@cache
def _task(name: str, options: str) -> Any:
    import reasoning_gym  # It is an extra.

    return reasoning_gym.create_dataset(name, **json.loads(options))


def compute_score(response: str, ground_truth: str) -> dict[str, float]:
    """Score the last answer in <answer> tags.

    The score may give partial credit, and `acc` does not.
    """
    truth = json.loads(ground_truth)
    task = _task(truth["task"], json.dumps(truth["options"]))
    _, is_opened, rest = response.rpartition("</think>")[2].rpartition("<answer>")
    answer, is_closed, _ = rest.partition("</answer>")
    form = EVALUATED_ANSWERS.get(truth["task"])
    if not (is_opened and is_closed) or (form and not form(answer)):
        return {"score": 0.0, "acc": 0.0}
    try:
        with _time_limit():
            score = float(task.score_answer(answer.strip(), truth["entry"]))
    except Exception:
        # Some scorers raise on an answer of the wrong form. `tandem prepare` has tried the right
        # one.
        score = 0.0
    if score == 1 and _breaks_rules(answer, truth):
        score = 0.0
    return {"score": score, "acc": float(score == 1)}


def _breaks_rules(answer: str, truth: dict[str, Any]) -> bool:
    """Return whether a puzzle's answer is wrong in a way that its scorer misses.

    That of puzzle24 takes any four numbers.
    """
    if truth["task"] not in ("countdown", "puzzle24"):
        return False
    task = {"target": 24} | truth["entry"]["metadata"]
    return countdown.compute_score(f"<answer>{answer}</answer>", task) < 1


@contextmanager
def _time_limit() -> Iterator[None]:
    """Raise in a block that takes too long, as 9**9**9 would. Only the main thread can do so."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return

    def interrupt(*_: object) -> None:
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, interrupt)
    # It repeats, since a scorer may catch the error.
    signal.setitimer(signal.ITIMER_VIRTUAL, TIMEOUT_S, 0.1)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
