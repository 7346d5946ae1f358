"""Patterns over dotted keys: `{a,b}` lists alternatives, and `*` stands for any text."""

import re
from collections.abc import Iterable
from fnmatch import fnmatchcase
from functools import cache


@cache
def expand(pattern: str) -> tuple[str, ...]:
    if not (braces := re.search(r"\{([^{}]*)\}", pattern)):
        return (pattern,)
    before, after = pattern[: braces.start()], pattern[braces.end() :]
    return tuple(dict.fromkeys(key for choice in braces[1].split(",") for key in expand(before + choice + after)))


def matches(key: str, patterns: Iterable[str]) -> bool:
    return any(fnmatchcase(key, one) if "*" in one else key == one for pattern in patterns for one in expand(pattern))


def is_under(key: str, section: str) -> bool:
    return key == section or key.startswith(f"{section}.")
