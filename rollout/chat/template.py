"""Learn from a chat template how its model writes tool calls, and what follows a reply."""

import itertools
import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from rollout.chat.tool_calls import ToolCall, with_schema_types
from rollout.chat.tool_formats import tool_parsers
from rollout.tokenizer import Messages, Tokenizer

QUESTION, MARK = "THE-QUESTION", "THE-REPLY-ENDS-HERE"
ASKED = {"role": "user", "content": QUESTION}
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


class CallForm(NamedTuple):
    """One way to hand a tool call to a chat template. Templates differ in which they accept."""

    call_id: str
    no_content: str | None
    arguments_as_text: bool

    def call(self, number: int, name: str, arguments: dict[str, Any]) -> dict[str, Any]:
        written = json.dumps(arguments, ensure_ascii=False) if self.arguments_as_text else arguments
        call_id = self.call_id.format(name=name, number=number)
        return {"type": "function", "id": call_id, "function": {"name": name, "arguments": written}}


CALL_FORMS = [
    CallForm(*choice) for choice in itertools.product(CALL_IDS, ("", None), (False, True))
]


def written_call(
    tokenizer: Tokenizer,
    variables: dict[str, Any],
    calls: Sequence[dict[str, Any]] = (PROBE.arguments,),
) -> str | None:
    """Return a reply that calls the probe's tool with each of these arguments, if it can be had."""
    variables = variables | {"tools": [PROBE_SCHEMA]}
    if not (form := _with_calls(tokenizer, [PROBE.name], [], variables)[0]):
        return None
    written = [form.call(number, PROBE.name, arguments) for number, arguments in enumerate(calls)]
    reply = {"role": "assistant", "content": form.no_content, "tool_calls": written}
    with suppress(Exception):  # A template is a program, and may raise anything.
        text = tokenizer.render([ASKED, reply], add_generation_prompt=False, **variables)
        text = text.removeprefix(tokenizer.render([ASKED], **variables)).rpartition(QUESTION)[2]
        # The turn ends after the last call, and the text before that may hold other stop tokens.
        opening, name, ending = text.rpartition(PROBE.name)
        [ids] = tokenizer.encode_rendered([name + ending])
        return opening + tokenizer.backend.decode(ids[: _turn_end(tokenizer, ids)])
    return None


def format_of(call: str) -> str | None:
    """Return the name of the first parser that reads a `written_call` back."""
    for name, parser in tool_parsers().items():
        with suppress(Exception):  # A plugin's parser may not expect another format.
            if with_schema_types(parser(call), [PROBE_SCHEMA]) == [PROBE]:
                return name
    return None


def continuation(
    tokenizer: Tokenizer,
    messages: Messages,
    variables: dict[str, Any],
    called: list[str] | None = None,
) -> list[int]:
    """Return the tokens after a reply's text: its end of turn, messages and generation prompt.

    `called` has the names of the tools that the reply called, which some templates repeat with
    their answers.
    """
    answers = list(itertools.takewhile(lambda message: message["role"] == "tool", messages))
    padded = itertools.zip_longest((called or [])[: len(answers)], answers)
    names = [name or "tool" for name, _ in padded]
    # Llama's template allows only one call in a reply.
    for calls in (names, names[:1]) if names else ():
        texts = [_with_calls(tokenizer, calls, after, variables)[1] for after in ([], messages)]
        if all(texts):
            alone, answered = tokenizer.encode_rendered([text.partition(MARK)[2] for text in texts])
            if (end := _turn_end(tokenizer, answered[: len(alone) + 1])) is not None:
                return answered[end:]
    text = tokenizer.render([ASKED, {"role": "assistant", "content": MARK}, *messages], **variables)
    return tokenizer.encode_rendered([text.partition(MARK)[2]])[0]


def _turn_end(tokenizer: Tokenizer, ids: list[int]) -> int | None:
    """Return the index of the first token at which a reply ends."""
    ends = {*tokenizer.stop_ids, *tokenizer.turn_end_ids[:1], *tokenizer.next_turn_ids["tool"][-1:]}
    return next((index for index, token in enumerate(ids) if token in ends), None)


def _with_calls(
    tokenizer: Tokenizer, names: list[str], following: Messages, variables: dict[str, Any]
) -> tuple[CallForm | None, str]:
    """Render a reply with these calls, the last of which ends in `MARK`, and what follows it.

    Return the first form that the template takes, with its text, or else None and no text.
    """
    arguments: list[Any] = [*[{}] * (len(names) - 1), PROBE.arguments]
    for form in CALL_FORMS:
        calls = [form.call(number, name, arguments[number]) for number, name in enumerate(names)]
        answers = [
            message | {"name": name, "tool_call_id": call["id"]}
            for message, name, call in zip(following, names, calls, strict=False)
        ]
        reply = {"role": "assistant", "content": form.no_content, "tool_calls": calls}
        messages: list[Any] = [ASKED, reply, *answers, *following[len(answers) :]]
        with suppress(Exception):  # A template is a program, and may raise anything.
            text = tokenizer.render(messages, add_generation_prompt=bool(following), **variables)
            if MARK in text:
                return form, text
    return None, ""


def call_form(tokenizer: Tokenizer, variables: dict[str, Any]) -> CallForm | None:
    """Return the first form in which the template writes a call and its answer, if there is one."""
    answer = {"role": "tool", "content": ""}
    return _with_calls(tokenizer, [PROBE.name], [answer], variables | {"tools": [PROBE_SCHEMA]})[0]
