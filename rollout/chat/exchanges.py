"""The record of each request and reply, for `Trace.exchanges`. Shared history is stored once.

A request is the first `kept` messages of the exchange `parent`, counting that one's reply as its
last message, and then its own `messages`. It has the parent's `tools` unless it lists its own.
"""

from typing import Any

from rollout.chat.history import Turn
from rollout.chat.request import COMPLETES_PREVIOUS, Message, text_of

Exchange = dict[str, Any]
FIELDS = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")


def exchange_of(turn: Turn, earlier: list[Turn], **facts: Any) -> Exchange:
    """Return the record of a turn, with these facts about its reply."""
    parent, kept = turn.base
    *request, reply = turn.messages
    if reply.get(COMPLETES_PREVIOUS):  # The request holds its beginning already.
        reply = {"role": "assistant", "content": turn.replies[len(request)].text}
    record = {"parent": parent, "kept": kept, "messages": list(map(_plain, request[kept:]))}
    tools = turn.variables.get("tools", [])
    if tools != ([] if parent is None else earlier[parent].variables.get("tools", [])):
        record["tools"] = tools
    return _encodable(record | {"reply": _plain(reply)} | facts | {"reward": None})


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


def _encodable(value: Any) -> Any:
    """Replace lone surrogates, which JSON can carry and a file in UTF-8 cannot."""
    if isinstance(value, str):
        return value.encode(errors="replace").decode()
    if isinstance(value, dict):
        return {_encodable(name): _encodable(item) for name, item in value.items()}
    return list(map(_encodable, value)) if isinstance(value, list) else value
