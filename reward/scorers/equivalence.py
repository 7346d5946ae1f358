"""Find a boxed answer, and decide whether two answers have exactly the same value."""

import logging
import re
import threading
from decimal import Decimal
from fractions import Fraction
from typing import Any

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
BARE_BOX = re.compile(r"\\boxed ([^$\n]+)\$")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)
PLAIN_NUMBER = re.compile(r"-?(\d{1,3}(,\d{3})+|\d+)(\.\d+)?")
NUMBER = re.compile(rf"(?P<digits>{PLAIN_NUMBER.pattern}([eE][-+]?\d{{1,3}})?)\s*(?P<percent>\\?%)?")
VARIABLE = re.compile(r"\s*\\?[A-Za-z]+(_\{?\w+\}?)?\s*")
MAGNITUDES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
MAGNITUDE = re.compile(rf"(?<=\d)\s*(\\text\s*\{{)?\s*(?P<word>{'|'.join(MAGNITUDES)})\b(?(1)[A-Za-z ]*\}})")
DECORATION = re.compile(r"\\(left|right)(?![a-z])|\\[!,;:$]|\^\s*\{?\\circ\}?|\N{DEGREE SIGN}|\$|\\\(|\\\)")
TEXT = re.compile(r"\\(?:text|textbf|mathrm|mathbf|mbox)\s*\{([^{}]*)\}")
SECOND_CANDIDATE = re.compile(r"\b(or|and|to)\b")
UNIT = re.compile(
    r"(?<=[\d}])\s*\\(?:text|mbox)\s*\{[A-Za-z .]+\}(\^\{?[23]\}?)?\s*$|(?<=\d)\s+[A-Za-z]{3,}( [A-Za-z]{3,})?$"
)
MAX_ANSWER_LENGTH = 1000
VERIFY_TIMEOUT_S = 5


def last_boxed(text: str) -> str | None:
    """Return the content of the last box, or None if there is no box or the last one was never closed."""
    boxes = list(BOX.finditer(text))
    if not boxes:
        return next(reversed(BARE_BOX.findall(text)), None)
    start, depth = boxes[-1].end(), 1
    for brace in BRACE.finditer(text, start):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return None


def is_equivalent(answer: str, ground_truth: Any) -> bool:
    """Return whether the answer equals the ground truth, which may be boxed or may be a list of accepted forms."""
    if isinstance(ground_truth, list | tuple):
        return any(is_equivalent(answer, form) for form in ground_truth)
    truth = format(Decimal(repr(ground_truth)), "f") if isinstance(ground_truth, float) else str(ground_truth)
    if len(answer) > max(MAX_ANSWER_LENGTH, 2 * len(truth)):
        return False
    answer, truth = normalise(answer), normalise(last_boxed(truth) or truth)
    if not answer or len(SECOND_CANDIDATE.findall(answer)) > len(SECOND_CANDIDATE.findall(truth)) + truth.count(","):
        return False
    if _without_spacing(answer) == _without_spacing(truth):
        return True
    if answer.count("=") > max(truth.count("="), 1):  # In a chain, every value must be the truth.
        steps = [step for step in answer.split("=") if not VARIABLE.fullmatch(step)]
        return bool(steps) and all(is_equivalent(step, truth) for step in steps)
    answer_number, true_number = NUMBER.fullmatch(answer), NUMBER.fullmatch(truth)
    if answer_number and true_number:
        # Where only one has a percent sign, that sign may be a unit or may mean a hundredth.
        return any(_value(answer_number, scale) == _value(true_number, scale) for scale in (1, 100))
    return _verify(answer, truth)


def normalise(answer: str) -> str:
    """Strip LaTeX decoration and a trailing unit from an answer, and write "5 million" as "5e6"."""
    answer = DECORATION.sub("", answer.replace("{,}", ",")).strip().removesuffix(".").strip()
    answer = MAGNITUDE.sub(lambda match: f"e{MAGNITUDES[match['word']]}", answer)
    return answer if SECOND_CANDIDATE.search(answer) else UNIT.sub("", answer).strip()


def _value(number: re.Match[str], percent_divisor: int) -> Fraction:
    value = Fraction(number["digits"].replace(",", ""))
    return value / percent_divisor if number["percent"] else value


def _without_spacing(answer: str) -> str:
    bare = TEXT.sub(r"\1", answer).strip()
    # A space between digits separates two numbers.
    return re.sub(r"(?<!\d)\s+|\s+(?!\d)", "", bare.lower() if re.fullmatch(r"[A-Za-z ]{3,}", bare) else bare)


def _verify(answer: str, truth: str) -> bool:
    """Compare two LaTeX expressions symbolically, with Math-Verify."""
    import math_verify  # It takes seconds to import, and plain numbers do not need it.

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # Its warnings quote the response.
    # Its time limit is an alarm signal, which only the main thread can set.
    timeout_s: Any = VERIFY_TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    options = [math_verify.LatexExtractionConfig()], "no_fallback", "first_match", timeout_s
    parsed_truth, parsed_answer = (math_verify.parse(f"$\\boxed{{{text}}}$", *options) for text in (truth, answer))
    return math_verify.verify(parsed_truth, parsed_answer, float_rounding=15, timeout_seconds=timeout_s)
