"""Find the boxed answers in a text."""

import re

BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
BARE_BOX = re.compile(r"\\boxed ([^$\n]{1,1000}+)\$")
BRACE = re.compile(r"\\.|[{}]", re.DOTALL)


def last_boxed(text: str) -> str | None:
    """Return the content of the last box, or None if there is none or it was never closed."""
    boxes = list(BOX.finditer(text))
    return _content(boxes[-1]) if boxes else next(reversed(BARE_BOX.findall(text)), None)


def all_boxed(text: str) -> list[str]:
    """Return the different contents of the innermost boxes, in order."""
    contents = [_content(box) for box in BOX.finditer(text)] or BARE_BOX.findall(text)
    return list(
        dict.fromkeys(
            content.strip() for content in contents if content and not BOX.search(content)
        )
    )


def is_balanced(text: str) -> bool:
    """Return whether a box would hold exactly this text."""
    box = BOX.match(f"\\boxed{{{text}}}")
    return box is not None and _content(box) == text


def _content(box: re.Match[str]) -> str | None:
    depth = 1
    for brace in BRACE.finditer(box.string, box.end()):
        # `BRACE` also matches an escaped character, so that an escaped brace does not count.
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return box.string[box.end() : brace.start()]
    return None
