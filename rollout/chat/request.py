"""A request for one reply, in the form to which every API is translated, and its messages."""

import json
import os
from contextlib import suppress
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field, ValidationError, field_validator

from rollout.chat.interface import RefusedError
from rollout.chat.tool_values import describe_error
from rollout.engines.base import MAX_TOP_LOG_PROBS

Message = dict[str, Any]
"""It has a `role` and a `content`, and may have `reasoning_content`, `tool_calls` and
`tool_call_id`.

The content is text or, if it has images, a list of parts with `text` or `image`. A call's arguments
are a dict.
"""
IMAGE_PLACEHOLDER = "<image>"
EXCERPT_CHARACTERS = 40
MAX_CHOICES = 32
# Deeper values would exhaust the stack in a template, or when they are pickled.
MAX_NESTING = 100
WRITTEN_THINKING = "_written_thinking"
"""In a reply of the model's own, the key of its thinking with the tags and spaces that it wrote."""
COMPLETES_PREVIOUS = "_completes_previous"
"""This key marks a reply that begins with the message before it, which the model has continued."""


class _Function(BaseModel):
    name: str
    arguments: dict[str, Any] = {}

    @field_validator("arguments", mode="before")
    @classmethod
    def _parse(cls, value: Any) -> Any:
        with suppress(TypeError, ValueError):
            value = json.loads(value or "{}")
        if is_nested_deeper(value, MAX_NESTING):
            raise ValueError(f"they are nested more than {MAX_NESTING} deep")
        return value


class _Call(BaseModel):
    id: str | None = None
    type: Literal["function"] = "function"
    function: _Function


class _Message(BaseModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[dict[str, Any]] | None = None
    reasoning_content: str | None = None
    reasoning: str | None = None
    tool_calls: list[_Call] | None = None
    tool_call_id: str | None = None

    def canonical(self) -> Message:
        optional = {
            "reasoning_content": self.reasoning_content or self.reasoning,
            "tool_calls": [call.model_dump() for call in self.tool_calls or ()],
            "tool_call_id": self.tool_call_id,
        }
        message = {
            "role": "system" if self.role == "developer" else self.role,
            "content": _content(self.content),
        }
        return message | {name: value for name, value in optional.items() if value}


class Chat(BaseModel):
    """The messages to answer, and how."""

    messages: Annotated[list[Any], Field(min_length=1)]
    tools: list[dict[str, Any]] = []
    variables: dict[str, Any] = {}
    """Variables for the chat template, beyond the run's."""
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=256)]], Field(max_length=16)
    ] = []
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_calls: int | None = None
    """The most tool calls that the reply's message may have."""
    forced_tools: list[str] | None = None
    """If set, the reply must call tools, and only these."""
    json_schema: dict[str, Any] | None = None
    """If set, the reply's answer must be JSON of this schema."""
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    top_log_probs: Annotated[int, Field(ge=0, le=MAX_TOP_LOG_PROBS)] | None = None
    """If set, the reply lists its tokens' log-probs, each with this many of the likeliest."""
    continues: bool | None = None
    """Whether the last message begins the reply, as by default an unfinished assistant's does."""
    is_streamable: bool = False
    """Whether the reply is read from left to right, so that a stream can give the same result."""
    sampling: dict[str, Any] = {}
    """The sampling parameters that the agent asked for. Those of the run hold regardless."""

    @staticmethod
    def of(**fields: Any) -> "Chat":
        """Validate a request whose messages and tools are in OpenAI's form.

        A field that is None is left out.
        """
        if isinstance(fields.get("stop"), str):
            fields["stop"] = [fields["stop"]]
        try:
            chat = Chat(**{name: value for name, value in fields.items() if value is not None})
        except ValidationError as error:
            raise RefusedError(describe_error(error)) from None
        chat.messages, chat.tools = read_messages(chat.messages), list(map(_tool, chat.tools))
        return chat


def read_messages(messages: list[Any]) -> list[Message]:
    """Validate messages in OpenAI's form."""
    read = []
    for index, message in enumerate(messages):
        try:
            read.append(_Message.model_validate(message).canonical())
        except ValidationError as error:
            raise RefusedError(f"Message {index}: {describe_error(error)}") from None
    return read


def _tool(tool: dict[str, Any]) -> dict[str, Any]:
    match tool:
        case {"function": {"name": str()}} if tool.get("type", "function") == "function":
            return tool  # SFT hands a row's tools to the template as they are, too.
    raise RefusedError(
        f"Only function tools, each with a name, are offered. This is none: {tool!r:.100}"
    )


def _content(content: str | list[dict[str, Any]] | None) -> str | list[dict[str, Any]]:
    if not isinstance(content, list):
        return content or ""
    parts = list(map(_part, content))
    has_image = any("image" in part for part in parts)
    return parts if has_image else "\n".join(part["text"] for part in parts)


def _part(part: dict[str, Any]) -> dict[str, Any]:
    match part:
        case {"type": "text", "text": str(text)}:
            return {"type": "text", "text": text}
        case {"type": "image_url", "image_url": {"url": str(url)} | str(url)} if url[:5] == "data:":
            return {"type": "image", "image": url}
        case {"type": "image_url"}:
            raise RefusedError(
                "An image is not fetched from a URL or a file. Send its bytes in base64."
            )
    raise RefusedError(
        f"A message can hold text and images, and no part of the type {part.get('type')!r:.60}."
    )


def is_nested_deeper(value: Any, limit: int) -> bool:
    """Return whether lists and dicts lie more than `limit` deep in a value."""
    # It goes level by level, since recursion would fail on the very values that it is to find.
    level = [value] if isinstance(value, dict | list) else []
    for _ in range(limit):
        children = (one.values() if isinstance(one, dict) else one for one in level)
        level = [item for items in children for item in items if isinstance(item, dict | list)]
        if not level:
            return False
    return True


def text_of(message: Message) -> str:
    """Return a message's content, with a placeholder for each image."""
    content = message["content"]
    return (
        content
        if isinstance(content, str)
        else "".join(part.get("text", IMAGE_PLACEHOLDER) for part in content)
    )


def is_same(held: Message, sent: Message) -> bool:
    """Return whether an agent has sent a message back unchanged.

    Clients drop thinking, trim text and renew ids.
    """

    def essence(message: Message) -> tuple[Any, ...]:
        content = message["content"]
        calls = [call["function"] for call in message.get("tool_calls", ())]
        return message["role"], content.strip() if isinstance(content, str) else content, calls

    if held is sent:
        return True
    thinking = held.get("reasoning_content", "")
    return (
        essence(held) == essence(sent)
        and str(sent.get("reasoning_content", thinking)).strip() == thinking.strip()
    )


def difference(held: Message, sent: Message) -> str:
    """Say how a message has changed."""
    if held["role"] != sent["role"]:
        return f"has the role {sent['role']}, and had {held['role']}"
    before, now = text_of(held).strip(), text_of(sent).strip()
    if before == now:
        return "has other tool calls, thinking or images"
    shared = os.path.commonprefix([before, now])  # noqa: RUF071
    start = max(0, len(shared) - EXCERPT_CHARACTERS // 4)
    return (
        f"reads {now[start:][:EXCERPT_CHARACTERS]!r} where it read "
        f"{before[start:][:EXCERPT_CHARACTERS]!r}"
    )
