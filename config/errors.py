"""The errors that users see as a message, without the driver's traceback, and helpers to word
them."""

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
    """A mistake in the user's input, with one or more problems, each a single line that gives cause
    and fix."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunError(RuntimeError):
    """A failure that ends the run, with a message that says why."""


class StopError(RunError):
    """A failure that ends the run while the workers are healthy, so that a checkpoint can be saved
    first."""


class DivergedError(RunError):
    """A model's weights or outputs are no longer finite, so they must not be saved."""


class LostProcessError(RunError):
    """A process that a worker depends on has died or frozen, which counts as the loss of that
    worker."""


class TemporaryError(RunError):
    """An interruption by a signal or a lost node, after which the run resumes if it is started
    again."""


def raise_problems(problems: Iterable[str]) -> None:
    """Raise all the problems together, if there are any."""
    if unique := list(dict.fromkeys(problems)):
        raise UserError(*unique)


def first_line(error: BaseException) -> str:
    """Return the first line of an error's message, or its type's name, to quote in a one-line
    problem."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    """Return " Did you mean X?" for the choice that is closest to `wrong`, or "" if none is
    close."""
    nearest = difflib.get_close_matches(wrong, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """Hide secrets, and escape control characters, so that text from a model or a file cannot
    control the terminal."""
    return CONTROL_CHARACTER.sub(lambda match: ascii(match[0])[1:-1], redacted(text))


def one_line(text: str) -> str:
    """Return `printable` text with its line breaks escaped, so that a name in it cannot pass for
    another line."""
    return printable(text).replace("\n", "\\n")


def indented(text: str) -> str:
    """Return `printable` text whose further lines are indented, so that none can pass for a message
    of its own."""
    return printable(text).replace("\n", "\n  ")
