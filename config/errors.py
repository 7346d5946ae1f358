"""The errors that are shown as a message, without the driver's traceback."""

import difflib
import re
from collections.abc import Iterable


class UserError(Exception):
    """One or more problems, each a single line that gives its cause and cure."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(self.problems)


class RunError(RuntimeError):
    """A run cannot go on, and the message says why."""


class StopError(RunError):
    """The same, but the workers are sound, so what has been learnt can be saved first."""


class TemporaryError(RunError):
    """The run was stopped from outside or lost a node. Started again, it goes on."""


def raise_problems(problems: Iterable[str]) -> None:
    """Raise all the problems together, if there are any."""
    if found := list(dict.fromkeys(problems)):
        raise UserError(*found)


def first_line(error: BaseException) -> str:
    """A library's error, short enough to be the cause in a one-line problem."""
    lines = str(error).strip().splitlines()
    return lines[0] if lines else type(error).__name__


def suggestion(wrong: str, choices: Iterable[str]) -> str:
    nearest = difflib.get_close_matches(wrong, list(choices), n=1, cutoff=0.6)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def printable(text: str) -> str:
    """Text from a model or a data file must not steer the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: ascii(match[0])[1:-1], text)
