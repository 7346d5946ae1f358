"""The result of a check."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    status: Literal["pass", "warn", "fail"]
    text: str
    """What was found and, unless it passed, the cure."""


def verdict(check: str, problems: Iterable[str], passed: str) -> list[Finding]:
    return [Finding(check, "fail", problem) for problem in problems] or [Finding(check, "pass", passed)]
