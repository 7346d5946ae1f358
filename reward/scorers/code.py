"""Score a Python answer by running its tests.

All must pass, and the first that fails becomes the feedback.
"""

import json
import math
import re
import secrets
from contextlib import suppress
from typing import Any

from config.schema import CodeConfig
from reward.sandbox import Outcome, run_assertions, run_program
from reward.scorers.code_tests import task_of

SOURCES = (
    *(
        "code",
        "apps",
        "taco",
        "codecontests",
        "code_contests",
        "codeforces",
        "livecodebench",
        "primeintellect",
    ),
    *("kodcode", "leetcode", "humanevalplus"),
)
DISABLED_MESSAGE = (
    "That would run code which the model writes. Read what the limits do not protect against in "
    "docs/rewards.md, and set reward.code_execution.enable=true."
)
BLOCK = re.compile(
    r"^[ \t]*```[ \t]*+(\w*+)[ \t]*+\r?\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE
)
# Solutions in LeetCode's style take these imports for granted.
PRELUDE = "from typing import *; import math, collections, itertools, functools, heapq, bisect"
# LiveCodeBench's grader, like LeetCode, also has their names, and allows a deep recursion.
CALL_PRELUDE = "; ".join(
    [
        f"{PRELUDE}, operator, random, re, string, sys",
        *(
            f"from {name} import *"
            for name in ("math", "collections", "itertools", "functools", "heapq", "bisect")
        ),
        "from string import *; from copy import *; from operator import *; from builtins import "
        "abs, pow",
        "sys.setrecursionlimit(50_000)",
    ]
)
CALL = """
import json, sys
function = getattr(Solution(), {name!r}) if "Solution" in globals() else globals()[{name!r}]
print({marker!r}, json.dumps(function(*json.load(sys.stdin)), default=list))
"""
FEEDBACK_CHARS = 500
NO_BLOCK = "The answer has no ```python block."
limits = CodeConfig()
"""The sandbox's limits. The scoring process replaces them with those of the run."""


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the answer's last Python block passes all tests in the ground truth, or else 0."""
    if not limits.enable:
        raise PermissionError(DISABLED_MESSAGE)
    answer = solution_str.rpartition("</think>")[2]
    blocks = [
        code
        for language, code in BLOCK.findall(answer)
        if language.lower() in ("", "py", "python", "python3")
    ]
    fault = _first_fault(blocks[-1], _parsed(ground_truth)) if blocks else NO_BLOCK
    return {"score": float(not fault), "acc": not fault, "feedback": fault}


def _first_fault(code: str, tests: Any) -> str:
    """Return a message about the first test that fails, or "" if all pass."""
    tests = tests.get("functional", tests) if isinstance(tests, dict) else tests
    has_cases = isinstance(tests, list) and not all(isinstance(test, str) for test in tests)
    if not (has_cases or isinstance(tests, dict)):
        return _failed_assertion(code, _lines(tests))
    cases = _cases(tests)
    # APPS and TACO wrap each expected value of some problems in a list. One reading must hold for
    # all of its tests.
    may_be_wrapped = isinstance(tests, dict) and all(
        isinstance(case[1], list) and len(case[1]) == 1 for case in cases
    )
    readings = {False, may_be_wrapped}
    for given, expected, function in cases:
        if function:
            stdin, expected_text = json.dumps(given), json.dumps(expected)
            outcome = _call(code, function, stdin)
            returned = _parsed(outcome.output)
            readings = {
                wrapped
                for wrapped in readings
                if _is_same([returned] if wrapped else returned, expected)
            }
            is_right = bool(readings)
        else:
            stdin, expected_text = _lines(given), _lines(expected)
            outcome = run_program(code, stdin, limits)
            is_right = _outputs_match(outcome.output, expected_text)
        if outcome.fault or not is_right:
            gave, right = map(_excerpt, (outcome.output, expected_text))
            fault = outcome.fault or f"It gave:\n{gave}\nThe right result is:\n{right}"
            return f"The program failed on the input:\n{_excerpt(stdin)}\n{fault}"
    return ""


def _call(code: str, function: str, arguments: str) -> Outcome:
    """Call the answer's function. The output is what it has returned, as JSON."""
    # The answer may print too, so a marker precedes its result.
    marker = secrets.token_hex(8)
    # Such an import must come first in its file.
    source = code if "from __future__" in code else f"{CALL_PRELUDE}\n{code}"
    outcome = run_program(source + CALL.format(name=function, marker=marker), arguments, limits)
    _, has_returned, rest = outcome.output.partition(marker)
    fault = outcome.fault or (None if has_returned else f"It ended before {function} had returned.")
    return Outcome(rest.partition("\n")[0].strip(), fault)


def _is_same(value: Any, expected: Any) -> bool:
    """Compare two values of JSON.

    Unlike in Python, true is not 1, and an expected decimal allows for rounding.
    """
    if isinstance(value, list) and isinstance(expected, list):
        return len(value) == len(expected) and all(map(_is_same, value, expected))
    if isinstance(value, dict) and isinstance(expected, dict):
        return value.keys() == expected.keys() and all(
            _is_same(value[key], expected[key]) for key in value
        )
    if isinstance(value, bool) != isinstance(expected, bool):
        return False
    return (
        _is_close(value, expected)
        if isinstance(value, float) and isinstance(expected, float)
        else value == expected
    )


def _excerpt(text: str) -> str:
    return text.strip()[:FEEDBACK_CHARS]


def _failed_assertion(code: str, tests: str) -> str:
    task, shared = task_of(tests, code)
    answer = {"source": code, "prelude": f"{PRELUDE}\n{shared}"}
    fault = run_assertions(answer, task | {"prelude": PRELUDE}, limits).fault
    return f"The program failed its tests.\n{fault}" if fault else ""


def _cases(tests: Any) -> list[tuple[Any, Any, str | None]]:
    """Return each test's input, its expected output, and the function to call, if there is one."""
    if isinstance(tests, dict):
        cases = [
            (*pair, tests.get("fn_name"))
            for pair in zip(tests["inputs"], tests["outputs"], strict=True)
        ]
    else:
        names = [
            (_parsed(test.get("metadata")) or {}).get("func_name") or test.get("fn_name")
            for test in tests
        ]
        cases = [
            (test["input"], test["output"], name) for test, name in zip(tests, names, strict=True)
        ]
    if not cases:
        raise ValueError("The ground truth holds no test.")
    return [
        ([_parsed(line) for line in given.splitlines()], _parsed(expected), name)
        if name and isinstance(given, str)
        else (given, expected, name)
        for given, expected, name in cases
    ]


def _parsed(value: Any) -> Any:
    with suppress(ValueError, TypeError, RecursionError):
        return json.loads(value)
    return value


def _lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)


def _is_close(number: float, expected: float) -> bool:
    return math.isclose(number, expected, rel_tol=1e-6, abs_tol=1e-6)


def _outputs_match(printed: str, expected: str) -> bool:
    """Compare word by word, as online judges do. An expected decimal allows for rounding."""

    def is_close(word: str, wanted: str) -> bool:
        with suppress(ValueError):
            return "." in wanted and _is_close(float(word), float(wanted))
        return False

    words, wanted = printed.split(), expected.split()
    return len(words) == len(wanted) and all(
        a == b or is_close(a, b) for a, b in zip(words, wanted, strict=True)
    )
