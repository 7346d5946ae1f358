"""Tell a reply's thinking from its answer while reading from left to right, as a stream must.

Nothing that follows changes what a text has been read as. So a reply has thinking only if it
begins with it, and the first closing tag ends that thinking.
"""

import regex

from rollout.replies import CHANNEL, CLOSE, OPEN, OTHER_CLOSINGS, OTHER_OPENINGS, with_think_tags

OPENING = regex.compile(rf"\s*(?:{OPEN}|{OTHER_OPENINGS.pattern})")
CLOSING = regex.compile(rf"{CLOSE}|{OTHER_CLOSINGS.pattern}")
FIRST_CHANNEL = regex.compile(r"\s*(?:to=\S+?\s*)?<\|channel\|>")
END_OF_CHANNEL = regex.compile(r"<\|end\|>")


def is_left_open(text: str) -> bool:
    """Return whether a text ends inside thinking."""
    text = with_think_tags(text)
    return text.rfind(OPEN) > text.rfind(CLOSE)


def begins_in_tags(text: str, is_open: bool) -> bool:
    """Return whether a reply begins with thinking that a closing tag ends."""
    return not FIRST_CHANNEL.match(text) and bool(is_open or OPENING.match(text))


def split_thinking(text: str, is_open: bool, is_whole: bool = True) -> tuple[str | None, str]:
    """Return a reply's thinking, or None if it has none, and its answer.

    `is_open` says that the prompt has begun the thinking. Of a text that is not whole, what may
    still turn out to be a tag is left out.
    """
    if not is_whole and any(_may_begin_with(tag, text) for tag in (OPENING, FIRST_CHANNEL)):
        return None, ""
    if FIRST_CHANNEL.match(text):
        return _split_channels(text, is_whole)
    opening = OPENING.match(text)
    if not (opening or is_open):
        return None, text
    start = opening.end() if opening else 0
    closing = CLOSING.search(text, start, partial=not is_whole)
    if not closing:
        return text[start:].strip(), ""
    return text[start : closing.start()].strip(), text[closing.end() :].strip()


def _may_begin_with(tag: regex.Pattern[str], text: str) -> bool:
    match = tag.match(text, partial=True)
    return bool(match and match.partial)


def _split_channels(text: str, is_whole: bool) -> tuple[str, str]:
    """Read gpt-oss's channels. The first final one is the answer."""
    last_tag = END_OF_CHANNEL.match(text, max(text.rfind("<"), 0), partial=True)
    if not is_whole and last_tag and last_tag.partial:
        text = text[: last_tag.start()]
    thoughts: list[str] = []
    for name, content in CHANNEL.findall(text):
        if name == "final":
            return "\n".join(thoughts).strip(), content.strip()
        if name == "analysis":
            thoughts.append(content)
    return "\n".join(thoughts).strip(), ""
