"""Match dotted keys against patterns, in which `{a,b}` lists alternatives and `*` stands for any
text."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache


@cache
def expand(pattern: str) -> tuple[str, ...]:
    """Return every pattern that the braces stand for, as a shell's brace expansion does."""
    if not (braces := re.search(r"\{([^{}]*)\}", pattern)):
        return (pattern,)
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return tuple(
        dict.fromkeys(
            key for choice in braces[1].split(",") for key in expand(before + choice + after)
        )
    )


def matches(key: str, patterns: Iterable[str]) -> bool:
    """Return whether `key` matches any of the patterns."""
    globs = (glob for pattern in patterns for glob in expand(pattern))
    return any(fnmatchcase(key, glob) if "*" in glob else key == glob for glob in globs)


def is_under(key: str, section: str) -> bool:
    """Return whether `key` is `section` itself or a key inside it."""
    return key == section or key.startswith(f"{section}.")
