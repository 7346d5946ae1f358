"""Compare two LaTeX expressions exactly, with Math-Verify."""

import dataclasses
import logging
import re
import threading
from typing import Any

from reward.scorers.boxes import is_balanced

TIMEOUT_S = 5
# Math-Verify takes a difference for zero if it vanishes at this many digits.
DIGITS = 500
FINITE_DECIMAL = re.compile(r"(?<![\d.])(\d*)\.(\d+)(?![\d.]|\s*\\(?:overline|bar|dot))")


def are_equal(answer: str, truth: str) -> bool:
    """Return whether two expressions, equations, intervals or matrices have the same value."""
    if not is_balanced(answer):  # It would close the box below, and the rest would not be read.
        return False
    import math_verify  # It takes seconds to import, and numbers and text do not need it.

    logging.getLogger("math_verify").setLevel(logging.ERROR)  # Its warnings quote the response.
    # Its time limit is an alarm signal, which only the main thread can set.
    timeout_s: Any = TIMEOUT_S if threading.current_thread() is threading.main_thread() else None
    # It would strip letters such as s and t as units, and read 2t as 2.
    normalisation = dataclasses.replace(
        math_verify.LatexExtractionConfig().normalization_config, units=False
    )
    options = (
        [math_verify.LatexExtractionConfig(normalization_config=normalisation)],
        "no_fallback",
        "first_match",
    )
    # The truth comes first, since Math-Verify does not treat its two arguments alike.
    parsed = (
        math_verify.parse(f"$\\boxed{{{_exact(text)}}}$", *options, timeout_s)
        for text in (truth, answer)
    )
    return math_verify.verify(
        *parsed, float_rounding=15, numeric_precision=DIGITS, timeout_seconds=timeout_s
    )


def _exact(latex: str) -> str:
    """Write each decimal as a fraction, since Math-Verify would round it."""
    return FINITE_DECIMAL.sub(
        lambda found: rf"(\frac{{{int(found[1] + found[2])}}}{{{10 ** len(found[2])}}})", latex
    )
