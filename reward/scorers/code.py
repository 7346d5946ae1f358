"""Score a Python answer by running its tests. All must pass, and the first that fails becomes the feedback."""

import json
import math
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from config.schema import CodeConfig
from reward.sandbox import run_program

SOURCES = (
    *("code", "apps", "taco", "codecontests", "code_contests", "codeforces", "livecodebench", "primeintellect"),
    *("kodcode", "leetcode", "humanevalplus"),
)
DISABLED_MESSAGE = (
    "That would run code which the model writes. Read what the limits do not protect against in docs/rewards.md, "
    "and set reward.code_execution.enable=true."
)
BLOCK = re.compile(r"^[ \t]*```[ \t]*(\w*)[ \t]*\r?\n(.*?)(?:^[ \t]*```|\Z)", re.DOTALL | re.MULTILINE)
# Solutions in LeetCode's style take these imports for granted.
PRELUDE = "from typing import *; import math, collections, itertools, functools, heapq, bisect"
CALL = """
import json, sys
function = getattr(Solution(), {name!r}) if "Solution" in globals() else globals()[{name!r}]
print({marker!r}, json.dumps(function(*json.load(sys.stdin)), default=list))
"""
# The marker distinguishes a program that passed from one that exited early with status 0.
CHECK = """
[test() for name, test in list(globals().items()) if name.startswith("test_") and name in {defined!r}]
print({marker!r})
"""
FEEDBACK_CHARS = 500
limits = CodeConfig()
"""The sandbox's limits. The scoring process replaces them with those of the run."""


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the answer's last Python block passes all tests in the ground truth, and 0 otherwise."""
    if not limits.enable:
        raise PermissionError(DISABLED_MESSAGE)
    answer = solution_str.rpartition("</think>")[2]
    blocks = [code for language, code in BLOCK.findall(answer) if language.lower() in ("", "py", "python", "python3")]
    fault = next(_faults(blocks[-1], _parsed(ground_truth)), "") if blocks else "The answer has no ```python block."
    return {"score": float(not fault), "acc": not fault, "feedback": fault}


def _faults(code: str, tests: Any) -> Iterator[str]:
    """Yield a message for each test that fails. The tests run lazily, so a caller can stop at the first."""
    marker = secrets.token_hex(8)
    tests = tests.get("functional", tests) if isinstance(tests, dict) else tests
    if not isinstance(tests, dict | list) or (isinstance(tests, list) and all(isinstance(test, str) for test in tests)):
        yield from _failed_asserts(code, _lines(tests), marker)
        return
    for given, expected, function in _cases(tests):
        if function:
            stdin, expected_text = json.dumps(given), json.dumps(expected)
            outcome = run_program(_with_prelude(code) + CALL.format(name=function, marker=marker), stdin, limits)
            printed = outcome.output.partition(marker)[2].strip()
            returned = _parsed(printed)
            is_right = expected in (returned, [returned])  # Some data sets wrap each expected value in a list.
        else:
            stdin, expected_text = _lines(given), _lines(expected)
            outcome = run_program(code, stdin, limits)
            printed = outcome.output
            is_right = _outputs_match(printed, expected_text)
        if outcome.fault or not is_right:
            mismatch = f"It gave:\n{_excerpt(printed)}\nThe right result is:\n{_excerpt(expected_text)}"
            yield f"The program failed on the input:\n{_excerpt(stdin)}\n{outcome.fault or mismatch}"


def _excerpt(text: str) -> str:
    return text.strip()[:FEEDBACK_CHARS]


def _failed_asserts(code: str, tests: str, marker: str) -> Iterator[str]:
    if not re.search(r"assert|raise", tests):
        raise ValueError("The ground truth is neither JSON with inputs and outputs, nor Python with assertions.")
    tests = re.sub(r"(?m)^from solution import .*", "", tests)
    if "def check(" in tests and not re.search(r"(?m)^check\(", tests):  # HumanEval leaves the call to its harness.
        functions = re.findall(r"(?m)^def (.+?)[(]", code)
        tests += f"\ncheck({functions[-1] if functions else None})"
    closing = CHECK.format(defined=re.findall(r"(?m)^def (test_\w+)\(\)", tests), marker=marker)
    outcome = run_program(f"{_with_prelude(code)}\n{tests}{closing}", "", limits)
    if outcome.fault or marker not in outcome.output:
        yield f"The program failed its tests.\n{outcome.fault or 'It ended before they had run.'}"


def _with_prelude(code: str) -> str:
    return code if "from __future__" in code else f"{PRELUDE}\n{code}"


def _cases(tests: Any) -> list[tuple[Any, Any, str | None]]:
    """Return each test's input, its expected output, and the function to call, or None if it reads stdin."""
    if isinstance(tests, dict):
        cases = [(*pair, tests.get("fn_name")) for pair in zip(tests["inputs"], tests["outputs"], strict=True)]
    else:
        names = [(_parsed(test.get("metadata")) or {}).get("func_name") or test.get("fn_name") for test in tests]
        cases = [(test["input"], test["output"], name) for test, name in zip(tests, names, strict=True)]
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


def _outputs_match(printed: str, expected: str) -> bool:
    """Compare word by word, as online judges do. An expected decimal allows for rounding."""

    def is_close(word: str, wanted: str) -> bool:
        with suppress(ValueError):
            return "." in wanted and math.isclose(float(word), float(wanted), rel_tol=1e-6, abs_tol=1e-6)
        return False

    words, wanted = printed.split(), expected.split()
    return len(words) == len(wanted) and all(a == b or is_close(a, b) for a, b in zip(words, wanted, strict=True))
