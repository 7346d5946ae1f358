"""Read the chat messages of a row, and give them the roles and fields that chat templates know."""

import re
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from config.errors import UserError, first_line
from rollout.tokenizer import Messages
from trainer.data.images import PLACEHOLDER
from trainer.data.rows import BadRowError, parse_stored, structured

# pandas stores messages in a text column as JSON or as a Python literal.
LIST_OF_OBJECTS = re.compile(r"""\s*\[\s*\{\s*["'](?P<first_key>\w+)["']\s*:""")
MESSAGE_KEYS = (("role", "content"), ("role", "tool_calls"), ("from", "value"))
ROLES = {
    **{role: role for role in ("system", "developer", "user", "assistant", "tool")},
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "ai", "bot", "model", "chatbot"), "assistant"),
}
"""The standard role for each known name. Any other name is left to the chat template."""


def read_messages(prompt: Any, column: str, template: str | None = None) -> Messages:
    """Return a prompt as chat messages.

    It may be plain text, a list of messages, or such a list stored as text.
    """
    if isinstance(prompt, str):
        if template and prompt.strip() and not holds_messages(prompt):
            prompt = _render(template, prompt)
        is_stored = holds_messages(prompt)
        prompt = (
            parse_stored(prompt, column) if is_stored else [{"role": "user", "content": prompt}]
        )
    if not isinstance(prompt, list) or not prompt:
        raise BadRowError(column, f"it must be text or a list of messages, not {prompt!r:.60}.")
    messages = [read_message(message, column) for message in prompt]
    if not any(message["content"].strip() for message in messages):
        raise BadRowError(column, "it is empty. Fill it in, or remove the row.")
    return messages


def holds_messages(text: str) -> bool:
    """Return whether a text is a list of messages, and not a prompt that begins with other JSON."""
    if not (start := LIST_OF_OBJECTS.match(text)):
        return False
    if start["first_key"].lower() in ("role", "content"):
        return True
    try:
        first = parse_stored(text, "")[0]
    except BadRowError:
        return False
    return isinstance(first, dict) and any(
        str(first.get(speaker)).lower() in ROLES and said in first for speaker, said in MESSAGE_KEYS
    )


def excerpt(messages: Messages, start: int, end: int) -> Messages:
    """Return a short conversation: what precedes the first reply, and then the messages of a range.

    The range must start at a reply, so that the roles still alternate.
    """
    first_reply = next(
        index for index, message in enumerate(messages) if message["role"] == "assistant"
    )
    return messages[:first_reply] + messages[start:end]


def is_image(part: Any) -> bool:
    """Return whether a part of a message's content is an image."""
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def read_message(message: Any, column: str) -> dict[str, Any]:
    """Return one message with a standard role, and with its content as text."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRowError(
            column, f"each message needs a role and a content, unlike {message!r:.60}."
        )
    content, calls = message.get("content"), _tool_calls(message, column)
    if isinstance(content, list):
        texts = [
            PLACEHOLDER if is_image(part) else isinstance(part, dict) and part.get("text")
            for part in content
        ]
        if all(isinstance(text, str) for text in texts):
            content = "".join(map(str, texts))
    if content is None and calls:
        content = ""
    if not isinstance(content, str):
        raise BadRowError(column, f"a message's content must be text, not {content!r:.60}.")
    # Parquet gives every message the fields of all others, as nulls.
    fields = message | {
        "role": ROLES.get(message["role"].strip().lower(), message["role"]),
        "content": content,
        "tool_calls": calls or None,
        "function_call": None,
    }
    return {name: value for name, value in fields.items() if value is not None}


def _tool_calls(message: dict[str, Any], column: str) -> list[dict[str, Any]]:
    """Return a message's calls with parsed arguments.

    OpenAI has those as JSON text, which templates quote again.
    """
    calls = structured(message.get("tool_calls"), column) or []
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRowError(column, f"tool_calls must be a list of calls, not {calls!r:.60}.")
    if older := structured(message.get("function_call"), column):
        calls = [*calls, {"function": older}]
    standard = []
    for call in calls:
        function = call.get("function") or {name: call.get(name) for name in ("name", "arguments")}
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise BadRowError(column, f"each tool call needs a name, unlike {call!r:.60}.")
        arguments = structured(function.get("arguments"), column) or {}
        others = {name: value for name, value in call.items() if value is not None}
        standard.append(
            {"type": "function"} | others | {"function": function | {"arguments": arguments}}
        )
    return standard


def _render(file: str, prompt: str) -> str:
    """Return a text prompt inside the Jinja file of `data.format_prompt`, as in EasyR1."""
    try:
        return _template(file).render(content=prompt)
    except (OSError, ValueError, jinja2.TemplateError) as error:
        raise UserError(
            f"data.format_prompt: {file} must be a Jinja file that uses content: "
            f"{first_line(error)}"
        ) from None


@cache
def _template(file: str) -> jinja2.Template:
    text = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
    if "content" not in text:
        raise ValueError("it never mentions content")
    return ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(text)
