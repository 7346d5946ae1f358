"""Score the final answer, however it is marked.

This is for rows that name no data source, and so no format.
"""

import re
from typing import Any

from reward.scorers.boxes import last_boxed
from reward.scorers.competition_math import marked_answer
from reward.scorers.equivalence import as_text, cleaned, is_equivalent, normalise
from reward.scorers.numbers import (
    CURRENCIES,
    MOST_UNIT_WORDS,
    NOT_A_UNIT,
    NUMBER,
    UNITS,
    number_in,
    quantity_in,
)

NUMBER_IN_PROSE = re.compile(rf"-?[{''.join(CURRENCIES)}]?(?=[-+\d.\\]){NUMBER.pattern}")
# Next to these, a number is only a piece of a code, a date or an expression, or is one of two
# candidates.
PIECE_BEFORE = re.compile(
    r"(?:[A-Za-z\d^_{]|\d[-+*/:,.]|\w\(|[\^/]\(?|\d\s+or\s+|\b(?:not|minus|negative)\s+)$"
)
PIECE_AFTER = re.compile(r"[\^_]|\s*\\[a-z]|[A-Za-z]\b")
PROSE_SEARCHED = 2000


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the final answer is equivalent to the ground truth, or to any item of a list."""
    forms = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    truths = [as_text(form).rpartition("####")[2] for form in forms]
    answer = _final_answer(solution_str.rpartition("</think>")[2], truths)
    correct = is_equivalent(answer, truths, is_maths=False)
    return {"score": float(correct), "acc": correct, "pred": normalise(answer)}


def _final_answer(reply: str, truths: list[str]) -> str:
    """Return the marked answer.

    Without one, return the last number if the truth is one, and else the last line.
    """
    quantities = [quantity_in(cleaned(truth[:PROSE_SEARCHED])) for truth in truths]
    is_number = all(number_in(quantity.value) is not None for quantity in quantities)
    unit_words = max((len(quantity.unit) for quantity in quantities), default=0)
    tagged = re.match(r"(.*?)</answer>", reply.rpartition("<answer>")[2], re.DOTALL)
    for answer in (
        last_boxed(reply),
        tagged and tagged[1],
        _after_hashes(reply, is_number),
        marked_answer(reply),
    ):
        if answer is not None:
            return answer
    return _last_number(reply, unit_words) if is_number else reply.strip().rpartition("\n")[2]


def _after_hashes(reply: str, is_number: bool) -> str | None:
    """Return the rest of the line after the last `####`.

    If a number is wanted, a line without one is a heading.
    """
    lines = [
        piece.lstrip(" \t*").partition("\n")[0].strip(" \t\r*") for piece in reply.split("####")[1:]
    ]
    if not is_number:
        return lines[-1] if lines and marked_answer(reply.rpartition("####")[2]) is None else None
    for line in (cleaned(whole[:PROSE_SEARCHED]) for whole in reversed(lines)):
        numbers = list(NUMBER_IN_PROSE.finditer(line))
        if numbers and not numbers[0].start():
            is_bare = len(numbers) == 1 and not quantity_in(line).unit
            return _last_number(line, unit_words=0) if is_bare else line
    return None


def _last_number(reply: str, unit_words: int) -> str:
    """Return the last number with its unit, or nothing if it is only a piece of something else."""
    end = max(map(reply.rfind, "0123456789"))
    text = cleaned(reply[max(0, end - PROSE_SEARCHED) : end + 100])
    if not (numbers := list(NUMBER_IN_PROSE.finditer(text))):
        return ""
    last = numbers[-1]
    if PIECE_BEFORE.search(text[: last.start()]):
        return ""
    after = text[last.end() :]
    following = re.match(r"[^.,;:!?*()\n]*", after)[0]  # type: ignore[index]
    words = re.findall(r"\s*(?:[\w^]+|[^\w\s])", following)
    if words and (unit := quantity_in(last[0] + words[0]).unit):
        if not unit_words and unit != ("percent",):
            return last[0]
        counts = range(min(len(words), MOST_UNIT_WORDS), 0, -1)
        longest_first = [last[0] + "".join(words[:count]) for count in counts]
        whole = (found for found in longest_first if _has_whole_unit(found, unit_words))
        return next(whole, longest_first[-1])
    word = words[0].strip() if words else ""
    changes_value = NOT_A_UNIT.fullmatch(word) and word not in ("and", "to", "may")
    return "" if changes_value or PIECE_AFTER.match(after) else last[0]


def _has_whole_unit(text: str, unit_words: int) -> bool:
    """Return whether this ends with its unit, and holds none of the sentence's other words."""
    unit = quantity_in(text).unit
    return bool(unit) and all(word in UNITS for word in unit[max(unit_words, 1) :])
