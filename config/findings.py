"""The result type of the checks that run before training."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """One result of a check, which is shown to the user as one row."""

    check: str
    """The name of the check."""
    status: Literal["pass", "warn", "fail"]
    text: str
    """The message, which says what was found and, unless the check passed, how to fix it."""


def findings_for(check: str, problems: Iterable[str], passed: str) -> list[Finding]:
    """Return a failure for each problem or, if there is none, a pass with the text `passed`."""
    failures = [Finding(check, "fail", problem) for problem in problems]
    return failures or [Finding(check, "pass", passed)]
