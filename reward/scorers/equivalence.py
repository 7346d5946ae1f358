"""Decide whether an answer is the ground truth.

The ground truth decides how they are compared: as several parts, as a number or quantity, as text,
or as an expression.
"""

import re
import unicodedata
from decimal import Decimal
from typing import Any, NamedTuple

from reward.scorers import expressions
from reward.scorers.boxes import all_boxed
from reward.scorers.numbers import DECIMAL, TEXT, number_in, quantity_in

MAX_ANSWER_LENGTH = 1000
SPELLINGS = {
    r"\N{MINUS SIGN}|\N{EN DASH}": "-",
    r",\\!\s*|\{,\}": ",",
    r"(?<=\d)\\,(?=\d{3}\b)|\\(left|right)(?![a-z])|\\displaystyle|\\!|\\[()\[\]]": "",
    r"(?<!\\)\\[,;: ]|\\q?quad|~": " ",
    r"\^\s*(\{\s*\\circ\s*\}|\\circ)|\\degree": "\N{DEGREE SIGN}",
    r"\N{SUPERSCRIPT TWO}": "^2",
    r"\N{SUPERSCRIPT THREE}": "^3",
    r"(?<!\\)\$++((?:\\\$|[^$])*[^$\\])\$+(?!\d)": r"\1",
    r"\\([$%])": r"\1",
    r"^\s*(\*\*|[\"'`])(.*)\1\.?\s*$": r"\2",
}
"""Patterns that have no effect on an answer's meaning, each with its replacement."""
ASSIGNMENT = re.compile(r"(\\?[A-Za-z]+(?:_\{?\w+\}?)?)\s*=([^=]*)")
SEPARATOR = re.compile(
    rf"(?P<number>{DECIMAL})|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
    r"|(?P<separator>[,;]?\s*(?:\\text\s*\{\s*,?\s*(?:and|or)\s*\}|\b(?:and|or)\b)|[,;])|\\[A-Za-z]+"
)
BRACKETED = re.compile(r"(\\?\{|[(\[])(.*?)(\\?\}|[)\]])")
# Dates, times, versions, ranges and identifiers are not arithmetic.
CODE = re.compile(
    r"\d+(-\d+)+|\d+([/.:])\d+(\2\d+)+|\d\d?:\d\d|[\w-]*[A-Za-z]\d[\w-]*|\d*[A-Z]{2,}|[A-Z]+-\d+"
)
OPERATOR = re.compile(r"[\\^_=+*<>|]|\w\(")
FUNCTION = re.compile(
    r"\\(?:begin|end|operatorname)\{\w+\}|\\[A-Za-z]+|(arc)?(sin|cos|tan|cot|sec|csc)h?|log|exp|sqrt"
)
SHORT_WORDS = re.compile(
    r"\b(a[mnst]|b[ey]|do|go|h[ei]|i[fnst]|m[ey]|no|o[fhknrx]|so|to|u[ps]|we)\b"
)
ALPHABET = "abcdefghijklmnopqrstuvwxyz"


class Parts(NamedTuple):
    """The items of a list, a set, a tuple or an interval, with its brackets."""

    items: list[str]
    brackets: str


def is_equivalent(answer: str, ground_truth: Any, is_maths: bool = True) -> bool:
    """Return whether the answer equals the ground truth, which may be boxed or a list of forms.

    In maths, "ab" is a product, "007" is a number and a plain list has no order. Elsewhere none of
    that is assumed.
    """
    if isinstance(ground_truth, list | tuple):
        return any(is_equivalent(answer, form, is_maths) for form in ground_truth)
    truth = as_text(ground_truth)
    if boxes := all_boxed(truth):
        truth = boxes[0] if len(boxes) == 1 else rf"\{{{', '.join(boxes)}\}}"
    if len(answer) > max(MAX_ANSWER_LENGTH, 2 * len(truth)):
        return False
    return _matches(cleaned(answer), cleaned(truth), is_maths)


def as_text(ground_truth: Any) -> str:
    """Return a ground truth as text, with a float in plain digits."""
    return (
        format(Decimal(repr(ground_truth)), "f")
        if isinstance(ground_truth, float)
        else str(ground_truth)
    )


def cleaned(answer: str) -> str:
    """Return an answer without its LaTeX and Markdown decoration, and without a full stop."""
    for pattern, replacement in SPELLINGS.items():
        answer = re.sub(pattern, replacement, answer)
    return unicodedata.normalize("NFC", answer).strip().removesuffix(".").strip()


def normalise(answer: str) -> str:
    """Return the form by which responses vote: an answer's value, without decoration or unit."""
    return quantity_in(cleaned(answer[:200])).value


def _matches(answer: str, truth: str, is_maths: bool) -> bool:
    if not answer or answer == truth or max(len(answer), len(truth)) > MAX_ANSWER_LENGTH:
        return bool(answer) and _plain(answer) == _plain(truth)
    given, expected = _parts(answer), _parts(truth)
    if len(expected.items) > 1 and _parts_match(given, expected, is_maths):
        return True
    if len(expected.items) > 1 or len(given.items) > 1:
        return _is_other_notation(answer, truth, given, expected, is_maths)
    if answer.count("=") > max(truth.count("="), 1):  # In a chain, every value must be the truth.
        steps = [
            step.strip()
            for step in answer.split("=")
            if not ASSIGNMENT.fullmatch(f"{step.strip()}=")
        ]
        return bool(steps) and all(_matches(step, truth, is_maths) for step in steps)
    (answer_name, answer_value), (true_name, true_value) = _assigned(answer), _assigned(truth)
    if "=" in answer_value + true_value or (answer_name and true_name and answer_name != true_name):
        return _values_match(answer, truth, is_maths)
    return _quantities_match(answer_value, true_value, is_maths)


def _assigned(text: str) -> tuple[str, str]:
    """Split "x = 5" into its variable and its value. Any other text is all value."""
    assignment = ASSIGNMENT.fullmatch(text)
    return (assignment[1], assignment[2].strip()) if assignment else ("", text)


def _quantities_match(answer: str, truth: str, is_maths: bool) -> bool:
    expected = quantity_in(truth, letters_are_variables=is_maths)
    if _is_text(expected.value, is_maths):
        return _plain(answer) == _plain(truth)
    given = quantity_in(answer, letters_are_variables=number_in(expected.value) is None)
    if given.unit and expected.unit and given.unit != expected.unit:
        return False
    given_number, true_number = number_in(given.value), number_in(expected.value)
    if given_number is None or true_number is None:
        is_same_text = _plain(answer) == _plain(truth)
        return is_same_text or _values_match(given.value, expected.value, is_maths)
    # Where only one has a percent sign, that sign may be a unit or may mean a hundredth.
    given_scale, true_scale = (
        100 if quantity.unit == ("percent",) else 1 for quantity in (given, expected)
    )
    return given_number == true_number or given_number / given_scale == true_number / true_scale


def _values_match(answer: str, truth: str, is_maths: bool) -> bool:
    if _plain(answer) == _plain(truth):
        return True
    if _is_text(truth, is_maths) or _is_text(answer, is_maths=True, is_answer=True):
        return False
    return expressions.are_equal(
        *(re.sub(r"[$\N{DEGREE SIGN}]", "", text) for text in (answer, truth))
    )


def _is_text(text: str, is_maths: bool, is_answer: bool = False) -> bool:
    """Return whether this holds words, a date or a code, which algebra would reorder or compute."""
    if number_in(text) is not None:
        return not is_maths and bool(re.fullmatch(r"0\d+", text))
    # A letter in \mathrm or \mathbf is a constant or a vector.
    in_commands = (found[1] for found in TEXT.finditer(text) if not found[0].startswith("\\math"))
    if CODE.fullmatch(text) or re.search(r"[^\W\d_]", "".join(in_commands)):
        return True
    words = re.findall(r"[^\W\d_]+", FUNCTION.sub(" ", text))
    if any(not (word.isascii() or re.fullmatch(r"[a-z\u0370-\u03ff]+", word)) for word in words):
        return True
    longest = max(map(len, words), default=0)
    if OPERATOR.search(text) or FUNCTION.match(text):
        return longest > 3 or not re.search(r"[\w)\]}|]$", text)
    if is_answer:
        return longest > 3
    if not re.search(r"[\d/-]", text):  # It has letters alone.
        is_product = (
            is_maths and text.islower() and (len(text.replace(" ", "")) <= 2 or text in ALPHABET)
        )
        return len(text) > 1 and not (is_product and not SHORT_WORDS.search(text))
    return (
        longest > (3 if is_maths else 2)
        or bool(SHORT_WORDS.search(text))
        or (":" in text and not is_maths)
    )


def _plain(text: str) -> str:
    """Return text in the form in which it is compared, where case and most spaces do not count."""
    is_formula = OPERATOR.search(TEXT.sub("", text))
    text = " ".join(TEXT.sub(r" \1", text).split()).removesuffix(".")
    text = re.sub(r"^\(([A-Za-z])\)$", r"\1", re.sub(r"\b([A-Za-z])\.(?=[A-Za-z]\b)", r"\1", text))
    # A space between two digits or between two letters separates them.
    text = re.sub(r"(?<=\d) (?=\d)|(?<=[^\W\d_]) (?=[^\W\d_])", "\n", text).replace(" ", "")
    return text if is_formula else text.casefold()


def _parts(text: str) -> Parts:
    """Split at the commas, "and" and "or" outside brackets, or inside the pair around it all."""
    items = _split(text)
    bracketed = BRACKETED.fullmatch(text) if len(items) == 1 else None
    if bracketed and len(inner := _split(bracketed[2])) > 1:
        return Parts(inner, (bracketed[1] + bracketed[3]).replace("\\", ""))
    return Parts(items, "")


def _split(text: str) -> list[str]:
    depth, start, items = 0, 0, []
    for token in SEPARATOR.finditer(text):
        depth += bool(token["open"]) - bool(token["close"])
        if depth < 0:
            return [text]
        if token["separator"] and not depth:
            items.append(text[start : token.start()].strip())
            start = token.end()
    return [*items, text[start:].strip()]


def _parts_match(answer: Parts, truth: Parts, is_maths: bool) -> bool:
    given = [signed for item in answer.items for signed in _both_signs(item)]
    expected = [signed for item in truth.items for signed in _both_signs(item)]
    is_set = {answer.brackets, truth.brackets} <= {"", "{}"}
    if len(given) != len(expected) or not (is_set or answer.brackets == truth.brackets):
        return False
    true_names, given_names = (
        {_assigned(item)[0] for item in items} for items in (expected, given)
    )
    is_named = len(true_names) > 1 and "" not in true_names | given_names
    lists_values = (
        is_maths and len(true_names) == 1 and not any(_is_text(item, is_maths) for item in expected)
    )
    if not (is_set and (truth.brackets or is_named or lists_values)):
        return all(
            _matches(one, other, is_maths) for one, other in zip(given, expected, strict=True)
        )
    for item in expected:
        found = next((other for other in given if _matches(other, item, is_maths)), None)
        if found is None:
            return False
        given.remove(found)
    return True


def _both_signs(item: str) -> list[str]:
    return [item.replace(r"\pm", sign) for sign in "+-"] if item.count(r"\pm") == 1 else [item]


def _is_other_notation(
    answer: str, truth: str, given: Parts, expected: Parts, is_maths: bool
) -> bool:
    r"""Return whether a list equals an answer of another form.

    For example, (1, 2) equals 1 < x < 2, and 1, -1 equals \pm 1.
    """
    if _plain(answer) == _plain(truth):
        return True
    if r"\pm" in truth and len(expected.items) == 1:
        return _parts_match(given, expected, is_maths=True)
    brackets = {given.brackets, expected.brackets}
    if re.search(r"[<>=]|\\(?:in|[lg]eq?|cup)\b", answer + truth):  # It is a relation.
        has_other_form = len(brackets) == 2 and brackets != {"", "{}"}
        return has_other_form and _values_match(answer, truth, is_maths)
    if brackets == {"", "()"} and len(given.items) == len(expected.items):
        return _parts_match(Parts(given.items, "()"), Parts(expected.items, "()"), is_maths)
    return False
