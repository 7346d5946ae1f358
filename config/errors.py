"""The errors that users see as a message without a traceback, and helpers to word them."""

import difflib
import re
from collections.abc import Iterable

from config.secrets import redacted

# These include Unicode's line separators, and the marks that reverse the direction of the text
# after them.
CONTROL_CHARACTER = re.compile(
    r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]"
)


class UserError(Exception):
    """A mistake in the user's input. Each problem is one line that gives its cause and fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunError(RuntimeError):
    """A failure that ends the run, with a message that says why."""


class StopError(RunError):
    """A failure that leaves the workers healthy, so that the run can save before it ends."""


class DivergedError(RunError):
    """A model's weights or outputs are no longer finite, so they must not be saved."""


class LostProcessError(RunError):
    """A process that a worker depends on has died or frozen, so that worker counts as lost."""


class TemporaryError(RunError):
    """An interruption by a signal or a lost node, after which starting again resumes the run."""


def raise_problems(problems: Iterable[str]) -> None:
    """Raise all the problems together, if there are any."""
    if unique := list(dict.fromkeys(problems)):
        raise UserError(*unique)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or else the name of its type."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice closest to `wrong`, or "" if none is close."""
    nearest = difflib.get_close_matches(wrong, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """Hide secrets, and escape control characters, so that no text can control the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], redacted(text))


def one_line(text: str) -> str:
    """Return `printable` text with its line breaks escaped, so that it stays on its line."""
    return printable(text).replace("\n", "\\n")


def indented(text: str) -> str:
    """Return `printable` text with later lines indented, so that none passes for a message."""
    return printable(text).replace("\n", "\n  ")
