"""Match dotted keys against patterns, where `{a,b}` lists alternatives and `*` is any text."""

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
    keys = (key for choice in braces[1].split(",") for key in expand(before + choice + after))
    return tuple(dict.fromkeys(keys))


def matches(key: str, patterns: Iterable[str]) -> bool:
    globs = (glob for pattern in patterns for glob in expand(pattern))
    return any(fnmatchcase(key, glob) if "*" in glob else key == glob for glob in globs)


def is_under(key: str, section: str) -> bool:
    """Return whether `key` is `section` itself or a key inside it."""
    return key == section or key.startswith(f"{section}.")


def renamed(key: str, names: Iterable[tuple[str, str]]) -> str:
    """Return a key under the new name of the first of these pairs whose old name covers it."""
    return next((new + key.removeprefix(old) for old, new in names if is_under(key, old)), key)
