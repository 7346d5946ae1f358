"""Score GSM8K by the number after the last `####`."""

import re
from fractions import Fraction
from typing import Any

from reward.scorers.numbers import MAGNITUDES

_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)"
NUMBER = rf"-?\$?(?:{_DIGITS}(?:\.\d+)?|\.\d+)(?:\s?/\s?\d+)?"
MARKED = re.compile(rf"####[ \t*]*(?:\\?\$[ \t]?)?({NUMBER})(.*)")
# A number is only part of the answer if a second candidate, more of an expression or a magnitude
# follows it.
CONTINUED = re.compile(
    r"\s*(?:(?:or|to|and)\s+|[-+*/^,:x=\N{MULTIPLICATION SIGN}]\s*|e| )-?\$?\d"
    r"|\.\d|[kKM]\b|\^|\s*\\(?:pi|sqrt|frac)"
    r"|[\N{SUPERSCRIPT TWO}\N{SUPERSCRIPT THREE}\u00bc-\u00be]"
    rf"|\s*(?i:{'|'.join(MAGNITUDES)}|squared|and a half)"
)
MAX_NUMBER_LENGTH = 200


def extract_solution(solution_str: str, method: str = "strict") -> str | None:
    """Return the answer's number, or None.

    `strict` needs the marker, and `flexible` takes the last number.
    """
    solution_str = solution_str.replace("\N{MINUS SIGN}", "-")
    if method == "flexible":
        numbers = re.findall(NUMBER, solution_str)
        return _bare(numbers[-1]) if numbers else None
    for piece in reversed(solution_str.split("####")[1:]):
        if marked := MARKED.match(f"####{piece}"):
            return "" if CONTINUED.match(marked[2]) else _bare(marked[1])
    return None


def compute_score(
    solution_str: str,
    ground_truth: Any,
    method: str = "strict",
    format_score: float = 0.0,
    score: float = 1.0,
) -> float:
    """Return `score` for the right number, `format_score` for a wrong one, and 0 without one."""
    answer = extract_solution(solution_str, method)
    if answer is None:
        return 0.0
    truth = str(ground_truth).rpartition("####")[2]
    value = _value(answer)
    return score if value is not None and value == _value(_bare(truth)) else format_score


def _bare(number: str) -> str:
    return re.sub(r"[$,\s]", "", number)


def _value(number: str) -> Fraction | None:
    try:
        return Fraction(number) if len(number) <= MAX_NUMBER_LENGTH else None
    except (ValueError, ZeroDivisionError):
        return None
