"""What a judge is shown of an episode: the policy's words, and what they answer."""

import json
from collections.abc import Iterator
from typing import Any, NamedTuple

from rollout.chat.exchanges import Exchange
from rollout.chat.request import text_of
from rollout.replies import CLOSE, OPEN, with_think_tags
from rollout.tokenizer import Messages

ANSWER, THINKING, TOOL_CALL = OF_POLICY = ("model", "model's thinking", "model's tool call")
"""The sources of the turns that the policy has written. Any other is a message's role."""


class Turn(NamedTuple):
    """One piece of text, with who has written it."""

    source: str
    text: str


Response = tuple[Turn, ...]


def plain_response(text: str, opening: str, shows_thinking: bool) -> Response:
    """Return a single reply. `opening` holds the tags with which its prompt has begun it."""
    thinking, answer = _split(text, opening.rstrip().endswith(OPEN))
    reply = {"content": answer, "reasoning_content": thinking}
    return tuple(_written_turns(reply, shows_thinking))


def agents_response(exchanges: list[Exchange], task: Response, shows_thinking: bool) -> Response:
    """Return every request and reply of an episode, also of the branches that it has left."""
    turns: list[Turn] = []
    known = {turn.text for turn in task}
    for index, exchange in enumerate(exchanges):
        given = list(given_turns(exchange["messages"]))
        # A new context repeats the task, and often some of the history.
        if exchange["parent"] != index - 1 or not exchange["kept"]:
            given = [turn for turn in given if turn.text not in known]
        new = [*given, *_written_turns(exchange["reply"], shows_thinking)]
        known.update(turn.text for turn in new)
        turns += new
    return tuple(turns)


def given_turns(messages: Messages) -> Iterator[Turn]:
    """Yield the turns of messages that the policy was only shown."""
    for message in messages:
        texts = [text_of(message).strip(), *_tool_calls(message)]
        yield from (Turn(message["role"], text) for text in texts if text)


def has_answer(response: Response) -> bool:
    return any(turn.source in (ANSWER, TOOL_CALL) for turn in response)


def shortened(response: Response, limit: int) -> Response:
    """Cut the middle out of each long turn, except those of the policy, which are all graded."""

    def fitted(turn: Turn) -> Turn:
        text, half = turn.text, limit // 2
        if turn.source in OF_POLICY or len(text) <= limit:
            return turn
        gap = f"[{len(text) - limit} characters are left out]"
        return turn._replace(text=text[:half] + gap + text[-half:])

    return tuple(map(fitted, response))


def _split(reply: str, is_opened: bool) -> tuple[str, str]:
    """Return the thinking and the answer.

    A later closing tag must not hide a part of the answer.
    """
    text = with_think_tags(reply).lstrip()
    if not (is_opened or text.startswith(OPEN)):
        return "", text
    thinking, _, answer = text.removeprefix(OPEN).partition(CLOSE)
    return thinking, answer


def _written_turns(reply: dict[str, Any], shows_thinking: bool) -> Iterator[Turn]:
    thinking = (shows_thinking and reply.get("reasoning_content")) or ""
    turns = [Turn(THINKING, thinking.strip()), Turn(ANSWER, reply["content"].strip())]
    turns += [Turn(TOOL_CALL, call) for call in _tool_calls(reply)]
    return (turn for turn in turns if turn.text)


def _tool_calls(message: dict[str, Any]) -> list[str]:
    functions = [call.get("function", call) for call in message.get("tool_calls") or ()]
    return [json.dumps(function, ensure_ascii=False, default=str) for function in functions]
