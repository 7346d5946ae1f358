"""Describe an episode as the model saw it: as text, as messages, and as requests and replies."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollout.batch import Array, Batch
from rollout.chat.exchanges import request_of
from rollout.chat.request import Message, text_of
from rollout.chat.trace import Trace
from rollout.replies import as_message

Part = dict[str, str]
"""A piece of an episode in the report, with its `kind` (model, environment or note), its `text` and
a `label`."""


def output_contexts(batch: Batch) -> Iterator[Array]:
    """Yield the tokens that the model saw before each row's text.

    An agent may never have shown it the row's prompt.
    """
    rows = zip(
        batch.groups.tolist(),
        batch.branches(),
        batch.split(batch.token_ids),
        batch.split(batch.sampled),
        strict=True,
    )
    for group_id, [*_, last], token_ids, sampled in rows:
        prompt, indices = batch.prompts[group_id].token_ids, last.indices
        given = indices[: np.append(sampled[indices], True).argmax()]
        yield np.concatenate([prompt if last.sees_prompt else prompt[:0], token_ids[given]])


def opens_with_prompt(batch: Batch) -> list[bool]:
    """Return for each row whether its first reply answers its own prompt and nothing more."""
    rows = zip(batch.branches(), batch.split(batch.sampled), strict=True)
    return [bool(first.sees_prompt and sampled[:1].all()) for [first, *_], sampled in rows]


def single_turn(prompt: list[Message], text: str, opening: str) -> dict[str, Any]:
    """Return the `messages` of a response to a prompt, in SFT's format."""
    reply = as_message({"role": "assistant", "content": text}, opening)
    return {"messages": [*map(_untrained, prompt), reply]}


def last_conversation(trace: Trace) -> dict[str, Any]:
    """Return the `messages` and `tools` of an agent's last request and reply, in SFT's format."""
    asked, tools = request_of(trace.exchanges, len(trace.exchanges) - 1)
    written = {_identity(exchange["reply"]) for exchange in trace.exchanges}
    messages = [
        message if _identity(message) in written else _untrained(message) for message in asked
    ]
    messages.append(trace.exchanges[-1]["reply"])
    return {"messages": messages, "tools": tools} if tools else {"messages": messages}


def _identity(message: Message) -> str:
    functions = [call.get("function") for call in message.get("tool_calls") or ()]
    return json.dumps(
        [message["role"], text_of(message).strip(), functions], sort_keys=True, default=str
    )


def _untrained(message: Message) -> Message:
    """Mark a reply that the model was only shown, so that SFT does not train on it."""
    return message | {"weight": 0} if message["role"] == "assistant" else message


def parts_of(trace: Trace, shows_first_request: bool) -> Iterator[Part]:
    """Yield each request's new messages and its reply, with a note wherever the context changes."""
    lengths: list[int] = []
    for index, exchange in enumerate(trace.exchanges):
        parent, kept = exchange["parent"], exchange["kept"]
        lengths.append(kept + len(exchange["messages"]) + 1)
        if index or shows_first_request:
            if not kept:
                yield _part("note", f"Request {index + 1} begins a context.")
            elif parent != index - 1 or kept != lengths[parent]:
                yield _part(
                    "note",
                    f"Request {index + 1} goes back to {kept} message(s) of request {parent + 1}.",
                )
            if "tools" in exchange:
                names = [str(tool.get("function", tool).get("name")) for tool in exchange["tools"]]
                yield _part("environment", ", ".join(names) or "none", "tools")
            for message in exchange["messages"]:
                yield _part("environment", _shown(message), message["role"])
        reward = "" if exchange["reward"] is None else f", reward {exchange['reward']:g}"
        yield _part("model", exchange["text"], f"reply {index + 1}{reward}")


def _shown(message: Message) -> str:
    calls = [
        json.dumps(call.get("function"), ensure_ascii=False)
        for call in message.get("tool_calls") or ()
    ]
    return "\n".join(filter(None, [message.get("reasoning_content"), text_of(message), *calls]))


def _part(kind: str, text: str, label: str = "") -> Part:
    return {"kind": kind, "label": label, "text": text}
