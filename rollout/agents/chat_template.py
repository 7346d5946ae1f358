"""Learn from a chat template how its model writes a tool call, and which tokens lead from a reply to the next."""

import itertools
import json
from contextlib import suppress
from typing import Any

from rollout.agents.tool_calls import ToolCall, with_schema_types
from rollout.agents.tool_formats import tool_parsers
from rollout.tokenizer import Messages, Tokenizer

QUESTION, MARK = "THE-QUESTION", "THE-REPLY-ENDS-HERE"
PROBE = ToolCall("probe_tool", {"count": 3, "text": MARK})
PROBE_SCHEMA = {
    "type": "function",
    "function": {
        "name": PROBE.name,
        "description": "",
        "parameters": {
            "type": "object",
            "properties": {
                "count": {"type": "integer", "description": ""},
                "text": {"type": "string", "description": ""},
            },
            "required": list(PROBE.arguments),
        },
    },
}
# Kimi's template takes the tool's name from the id, and Mistral's demands nine characters.
CALL_IDS = ("functions.{name}:{number}", "call{number:05d}")


def written_call(tokenizer: Tokenizer, variables: dict[str, Any]) -> str | None:
    """Return a reply that calls a tool, as the template writes it, or None if the template cannot write one."""
    variables = variables | {"tools": [PROBE_SCHEMA]}
    if not (text := _with_calls(tokenizer, [PROBE.name], [], variables)):
        return None
    prompt = tokenizer.render([{"role": "user", "content": QUESTION}], **variables)
    opening, _, ending = (text.removeprefix(prompt).rpartition(QUESTION)[2]).partition(MARK)
    [ids] = tokenizer.encode_rendered([MARK + ending])
    return opening + tokenizer.backend.decode(ids[: _turn_end(tokenizer, ids)])


def format_of(call: str) -> str | None:
    """Return the name of the first parser that reads a `written_call` back."""
    for name, parser in tool_parsers().items():
        with suppress(Exception):  # A plugin's parser may not expect another format.
            if with_schema_types(parser(call), [PROBE_SCHEMA]) == [PROBE]:
                return name
    return None


def continuation(
    tokenizer: Tokenizer, messages: Messages, variables: dict[str, Any], called: list[str] | None = None
) -> list[int]:
    """Return the tokens that follow a reply's text: its end of turn, these messages, and the generation prompt.

    `called` has the names of the tools that the reply called, which some templates repeat with their answers.
    """
    answers = sum(1 for _ in itertools.takewhile(lambda message: message["role"] == "tool", messages))
    names = [name or "tool" for name, _ in itertools.zip_longest((called or [])[:answers], range(answers))]
    for calls in (names, names[:1]) if names else ():  # Llama's template allows only one call in a reply.
        texts = [_with_calls(tokenizer, calls, following, variables) for following in ([], messages)]
        if texts[0] and texts[1]:
            alone, answered = tokenizer.encode_rendered([text.partition(MARK)[2] for text in texts if text])
            if (end := _turn_end(tokenizer, answered[: len(alone) + 1])) is not None:
                return answered[end:]
    exchange = [{"role": "user", "content": QUESTION}, {"role": "assistant", "content": MARK}]
    return tokenizer.encode_rendered([tokenizer.render([*exchange, *messages], **variables).partition(MARK)[2]])[0]


def _turn_end(tokenizer: Tokenizer, ids: list[int]) -> int | None:
    """Return the index of the first token at which a reply ends."""
    ends = {*tokenizer.stop_ids, *tokenizer.turn_end_ids[:1], *tokenizer.next_turn_ids["tool"][-1:]}
    return next((index for index, token in enumerate(ids) if token in ends), None)


def _with_calls(tokenizer: Tokenizer, names: list[str], following: Messages, variables: dict[str, Any]) -> str | None:
    """Render a reply with these calls, the last of which ends in `MARK`, and the messages that follow it.

    Templates differ in the form of a call that they accept, so each is tried.
    """
    for call_id, content, encode in itertools.product(CALL_IDS, ("", None), (dict, json.dumps)):
        ids = [call_id.format(name=name, number=number) for number, name in enumerate(names)]
        arguments: list[Any] = [*[{}] * (len(names) - 1), PROBE.arguments]
        calls = [
            {"type": "function", "id": own_id, "function": {"name": name, "arguments": encode(own)}}
            for own_id, name, own in zip(ids, names, arguments, strict=True)
        ]
        answers = [
            message | {"name": name, "tool_call_id": own_id}
            for message, name, own_id in zip(following, names, ids, strict=False)
        ]
        reply = {"role": "assistant", "content": content, "tool_calls": calls}
        messages = [{"role": "user", "content": QUESTION}, reply, *answers, *following[len(answers) :]]
        with suppress(Exception):  # A template is a program, and may raise anything.
            if MARK in (text := tokenizer.render(messages, add_generation_prompt=bool(following), **variables)):
                return text
    return None
