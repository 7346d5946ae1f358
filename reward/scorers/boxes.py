"""Find the boxed answers in a text."""

import re

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
BARE_BOX = re.compile(r"\\boxed ([^$\n]{1,1000}+)\$")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_boxed(text: str) -> str | None:
    """Return the content of the last box, or None if there is none or it was never closed."""
    boxes = list(BOX.finditer(text))
    return (
        _content(text, boxes[-1].end()) if boxes else next(reversed(BARE_BOX.findall(text)), None)
    )


def all_boxed(text: str) -> list[str]:
    """Return the different contents of the innermost boxes, in order."""
    contents = [_content(text, box.end()) for box in BOX.finditer(text)] or BARE_BOX.findall(text)
    return list(
        dict.fromkeys(
            content.strip() for content in contents if content and not BOX.search(content)
        )
    )


def is_balanced(text: str) -> bool:
    """Return whether a box would hold exactly this text."""
    return _content(text + "}", start=0) == text


def _content(text: str, start: int) -> str | None:
    """Return the text up to the brace that closes a box which is open at `start`."""
    depth = 1
    for brace in BRACE.finditer(text, start):
        # `BRACE` also matches an escaped character, so that an escaped brace does not count.
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return text[start : brace.start()]
    return None
