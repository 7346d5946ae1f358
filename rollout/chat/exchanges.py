"""The record of each request and reply, for `Trace.exchanges`. Shared history is stored once.

A request is the first `kept` messages of the exchange `parent`, counting that one's reply as its
last message, and then its own `messages`. It has the parent's `tools` unless it lists its own.
"""

import json
from typing import Any

from rollout.chat.history import Turn
from rollout.chat.request import COMPLETES_PREVIOUS, Message, text_of

Exchange = dict[str, Any]
FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")


def exchange_of(turn: Turn, earlier: list[Turn], **facts: Any) -> Exchange:
    """Return the record of a turn, with these facts about its reply."""
    *request, reply = turn.messages
    if reply.get(COMPLETES_PREVIOUS):  # The request holds its beginning already.
        reply = {"role": "assistant", "content": turn.replies[len(request)].text}
    record = {
        "parent": turn.base,
        "kept": turn.kept,
        "messages": list(map(_plain, request[turn.kept :])),
    }
    tools = turn.variables.get("tools", [])
    if tools != ([] if turn.base is None else earlier[turn.base].variables.get("tools", [])):
        record["tools"] = tools
    text = json.dumps(
        record | {"reply": _plain(reply), **facts, "reward": None}, ensure_ascii=False, default=str
    )
    # Encoding replaces lone surrogates, which JSON can carry and a file in UTF-8 cannot.
    return json.loads(text.encode(errors="replace"))


def request_of(exchanges: list[Exchange], index: int) -> tuple[list[Message], list[dict[str, Any]]]:
    """Return all messages and the tools of one request."""
    chain = [exchanges[index]]
    while (parent := chain[-1]["parent"]) is not None:
        chain.append(exchanges[parent])
    messages: list[Message] = []
    for exchange in reversed(chain):
        messages[exchange["kept"] :] = [*exchange["messages"], exchange["reply"]]
    return messages[:-1], next((one["tools"] for one in chain if "tools" in one), [])


def _plain(message: Message) -> Message:
    fields = {name: message[name] for name in FIELDS if name in message}
    return fields | {"content": text_of(message)}
