"""Score Countdown, whose answer must use each number once and reach the target.

It is parsed, and never run.
"""

import ast
import json
import operator
import re
from collections.abc import Callable
from fractions import Fraction
from typing import Any

from reward.scorers.search import extract_solution

OPERATORS: dict[type, Callable[[Fraction, Fraction], Fraction]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: operator.truediv,
}
EXPRESSION = re.compile(r"[0-9+\-*/() ]{1,300}")


def compute_score(
    solution_str: str, ground_truth: Any, format_score: float = 0.1, score: float = 1.0
) -> float:
    """Return `score` for a right expression, `format_score` for another, and 0 without tags."""
    if (answer := extract_solution(solution_str)) is None:
        return 0.0
    task = json.loads(ground_truth) if isinstance(ground_truth, str) else ground_truth
    numbers, target = sorted(task["numbers"]), task["target"]
    expression = " ".join(answer.split())
    written = map(int, re.findall(r"\d+", expression))
    if not EXPRESSION.fullmatch(expression) or sorted(written) != numbers:
        return format_score
    try:
        return score if _value(ast.parse(expression, mode="eval").body) == target else format_score
    except (SyntaxError, ValueError, ZeroDivisionError, MemoryError):
        return format_score


def _value(node: ast.expr) -> Fraction:
    match node:
        case ast.Constant(int(number)):
            return Fraction(number)
        case ast.UnaryOp(ast.USub(), operand):
            return -_value(operand)
        case ast.BinOp(left, sign, right) if type(sign) in OPERATORS:
            return OPERATORS[type(sign)](_value(left), _value(right))
    raise ValueError("Only the four operators are allowed.")
