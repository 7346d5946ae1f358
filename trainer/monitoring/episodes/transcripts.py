"""Describe an episode as the model saw it: as text, and as messages."""

import json
from collections.abc import Iterator
from typing import Any

import numpy as np

from rollout.batch import Array, Batch
from rollout.chat.exchanges import request_of
from rollout.chat.request import Message, text_of
from rollout.chat.trace import Trace
from rollout.replies import as_message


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
