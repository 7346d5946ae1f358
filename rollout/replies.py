"""Separate a reply's thinking from its answer, in whichever way the model family marks them."""

import re
from typing import Any

# A template's generation prompt opens its tags within this many tokens of the end.
PROMPT_END_TOKENS = 32
OPEN, CLOSE = "<think>", "</think>"
OTHER_OPENINGS = re.compile(
    r"\[THINK\]|<seed:think>|<\|channel>thought\n?|\N{WHITE LEFT-POINTING TRIANGLE}think."
)
OTHER_CLOSINGS = re.compile(
    r"\[/THINK\]|</seed:think>|<channel\|>|\N{WHITE LEFT-POINTING TRIANGLE}/think."
)
CHANNEL = re.compile(
    r"<\|channel\|>(\w+)[^<]*(?:<\|constrain\|>\w+)?<\|message\|>(.*?)(?:<\|end\|>|\Z)", re.DOTALL
)
OPENED_BY_PROMPT = re.compile(rf"(?:{OPEN}\s*(?:{CLOSE}\s*)?)?(?:<answer>\s*)?\Z")
TOOL_CALL = re.compile(r"<tool_call>.*?(?:</tool_call>|\Z)", re.DOTALL)


def with_think_tags(reply: str) -> str:
    """Return a reply with its thinking between <think> and </think>."""
    if channels := CHANNEL.findall(reply):
        thinking = "\n".join(text for name, text in channels if name == "analysis")
        answers = [text for name, text in channels if name == "final"]
        return f"{OPEN}{thinking}{CLOSE}{answers[-1]}" if answers else OPEN + thinking
    return OTHER_CLOSINGS.sub(CLOSE, OTHER_OPENINGS.sub(OPEN, reply))


def opened_tags(prompt_end: str) -> str:
    """Return the tags with which the end of a prompt has begun the reply, such as <think>."""
    opening = OPENED_BY_PROMPT.search(with_think_tags(prompt_end))
    return opening[0] if opening else ""


def written_text(replies: list[str], opening: str) -> str:
    """Return what a built-in scorer reads: `opening`, and the replies without their tool calls."""
    return opening + "\n".join(TOOL_CALL.sub("", with_think_tags(reply)) for reply in replies)


def as_message(message: dict[str, Any], opening: str) -> dict[str, Any]:
    """Return an assistant message with its thinking moved from `content` to `reasoning_content`."""
    text = with_think_tags(message["content"])
    text = TOOL_CALL.sub("", text) if message.get("tool_calls") else text
    thinking, is_closed, answer = text.rpartition(CLOSE)
    if not is_closed:
        is_thinking = text.lstrip().startswith(OPEN) or opening.rstrip().endswith(OPEN)
        if not is_thinking:
            return message | {"content": text}
        thinking, answer = text, ""
    return message | {
        "content": answer.strip(),
        "reasoning_content": thinking.strip().removeprefix(OPEN).strip(),
    }
