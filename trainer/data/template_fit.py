"""Make sure that all of a row reaches the model through its chat template, or refuse it."""

import functools
import itertools
import json
import re
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from config.errors import UserError
from config.schema import MODEL
from rollout.tokenizer import Messages
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example
from trainer.data.messages import excerpt
from trainer.data.rows import BadRowError, Row

REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
SIMILAR_ROLES = {
    "developer": "system",
    "function": "tool",
    "observation": "tool",
    "ipython": "tool",
}
"""What each role becomes under a template that does not know it."""
OTHER_TEMPLATE = f"set {MODEL}.custom_chat_template"
FIXES = {
    "content": (
        "Use the roles system, user, assistant and tool, merge it into another message, or "
        f"{OTHER_TEMPLATE}"
    ),
    "reasoning": (
        "To keep it, put it at the start of the content, between <think> and </think>. Or remove it"
    ),
    "tool call": f"Write one call per message, write it into the content, or {OTHER_TEMPLATE}",
}
NO_TOOLS: tuple[Any, ...] = (None, [])
MARKER = re.compile(r"MARKER\d+X")
Markers = dict[str, tuple[int, str]]
"""For each marker, the index of its message and the part of that message for which it stands."""


class TemplateFit:
    """A check of rows against the chat template, which is a program and may leave out anything.

    It renders each shape of conversation once, with a marker in place of every text, and looks for
    the markers.
    """

    def __init__(self, encoder: PromptEncoder, is_sft: bool = False) -> None:
        self._encoder = encoder
        self._data = encoder.config
        self._is_sft = is_sft
        template = str(encoder.tokenizer.backend.chat_template)
        self._roles = {
            role: to
            for role, to in SIMILAR_ROLES.items()
            if not re.search(f"[\"']{role}[\"']", template)
        }
        self._problems: dict[Any, str | None] = {}
        # A few templates join a call's arguments into their text, and fail on all but JSON text.
        takes_struct = self._shows_call({"a": "MARKER"})
        self._wants_text_arguments = not takes_struct and self._shows_call('{"a": "MARKER"}')
        shown_fields = (
            name
            for name in REASONING_FIELDS
            if self._shows_marker({"content": "!", name: "MARKER"})
        )
        self._reasoning_field = next(shown_fields, REASONING_FIELDS[0])

    def fitted(self, example: Example, row: Row) -> Example:
        """Return the example as the template needs it, or raise if a part would be lost."""
        messages = self.with_system_column(list(map(self._renamed, example.messages)), row)
        example = example._replace(messages=messages)
        variables = example.extra_info if self._is_sft else {}
        is_templated = self._encoder.uses_template(messages[:1] if self._is_sft else messages)
        shape = (
            *map(_shape, messages),
            is_templated,
            bool(variables.get("tools")),
            variables.get("enable_thinking"),
        )
        if shape not in self._problems:
            self._problems[shape] = next(self._losses(messages, variables, is_templated), None)
        if problem := self._problems[shape]:
            has_messages = self._is_sft and row.get(self._data.messages_key) is not None
            raise BadRowError(
                self._data.messages_key if has_messages else self._data.prompt_key, problem
            )
        return example

    def keeps(self, roles: list[str]) -> bool:
        """Return whether texts that have these roles reach the model as they are."""
        example = Example("", [{"role": role, "content": "?"} for role in roles], "", None, {})
        with suppress(BadRowError):
            return self.fitted(example, {}) == example
        return False

    def _renamed(self, message: dict[str, Any]) -> dict[str, Any]:
        renamed = {name: value for name, value in message.items() if name not in REASONING_FIELDS}
        if reasoning := next(filter(None, map(message.get, REASONING_FIELDS)), None):
            renamed[self._reasoning_field] = reasoning
        if self._wants_text_arguments and "tool_calls" in message:
            renamed["tool_calls"] = list(map(_with_text_arguments, message["tool_calls"]))
        return renamed | {"role": self._roles.get(message["role"], message["role"])}

    def with_system_column(self, messages: Messages, row: Row) -> Messages:
        """Return the messages with the row's own system message in front."""
        system = row.get(column := self._data.system_key or "")
        if not isinstance(system, str) or not system.strip():
            return messages
        first = messages[0]
        is_system = first["role"] in ("system", "developer")
        if not (is_system or self._encoder.is_preformatted([first])):
            return [{"role": "system", "content": system}, *messages]
        if system.strip() not in first["content"]:
            raise BadRowError(
                column,
                "the prompt has another system message, or is finished text. Remove one, or set "
                "data.system_key=null to ignore the column.",
            )
        return messages

    def _losses(
        self, messages: Messages, variables: dict[str, Any], is_templated: bool
    ) -> Iterator[str]:
        marked, markers = _with_markers(messages)
        marked = self._encoder.with_system_prompt(marked)
        added = len(marked) - len(messages)
        last = max(
            index
            for index, message in enumerate(marked)
            if not self._is_sft or message["role"] == "assistant"
        )

        @functools.cache
        def text(end: int) -> str:
            return self._text(marked[: end + 1], variables, is_templated)

        @functools.cache
        def shown(end: int) -> set[str]:
            return set(MARKER.findall(text(end)))

        whole = marked[: last + 1]
        try:
            in_excerpts = self._shown_in_excerpts(whole, variables, is_templated)
            for marker, (index, part) in markers.items():
                # A template may drop earlier thinking by design, so a reply counts as it is written
                # when it is last.
                role = messages[index]["role"]
                counts_as_last = role == "assistant" and (self._is_sft or part != "content")
                end = index + added if counts_as_last else last
                is_settled = index + added > last or marker in in_excerpts.get(end, ())
                if not is_settled and marker not in shown(end):
                    yield (
                        f"the chat template leaves out the {part} of message {index + 1} (role "
                        f"{role!r:.30}). {FIXES[part]}."
                    )
            # A template may have default tools, which only an empty list turns off.
            without_tools = (
                self._text(whole, variables | {"tools": none}, is_templated) for none in NO_TOOLS
            )
            if variables.get("tools") and all(text(last) == one for one in without_tools):
                yield (
                    "the chat template leaves out the tools. Describe them in the system message "
                    f"and drop the column {self._data.tools_key}, or {OTHER_TEMPLATE}."
                )
        except UserError as error:
            yield str(error).removeprefix(": ")

    def _shown_in_excerpts(
        self, messages: Messages, variables: dict[str, Any], is_templated: bool
    ) -> dict[int, set[str]]:
        """Return the markers that an excerpt up to each inner reply shows.

        Whole prefixes take quadratic time.
        """
        replies = [
            index for index, message in enumerate(messages[:-1]) if message["role"] == "assistant"
        ]
        shown = {}
        for start, end in itertools.pairwise(replies):
            with suppress(UserError):
                text = self._text(excerpt(messages, start, end + 1), variables, is_templated)
                shown[end] = set(MARKER.findall(text))
        return shown

    def _text(self, messages: Messages, variables: dict[str, Any], is_templated: bool) -> str:
        if not is_templated:
            return "".join(message["content"] for message in messages)
        return self._encoder.render(messages, "", add_generation_prompt=False, **variables)

    def _shows_call(self, arguments: Any) -> bool:
        call = {
            "id": "123456789",
            "type": "function",
            "function": {"name": "f", "arguments": arguments},
        }
        return self._shows_marker({"content": "", "tool_calls": [call]})

    def _shows_marker(self, reply: dict[str, Any]) -> bool:
        messages = [{"role": "user", "content": "?"}, {"role": "assistant", **reply}]
        with suppress(UserError):
            return "MARKER" in self._text(messages, {}, is_templated=True)
        return False


def _with_text_arguments(call: dict[str, Any]) -> dict[str, Any]:
    text = json.dumps(call["function"]["arguments"], ensure_ascii=False, default=str)
    return call | {"function": call["function"] | {"arguments": text}}


def _shape(message: dict[str, Any]) -> tuple[Any, ...]:
    calls = tuple(
        (*call, bool(call["function"]["arguments"])) for call in message.get("tool_calls", ())
    )
    return message["role"], bool(message["content"].strip()), calls, *message


def _with_markers(messages: Messages) -> tuple[Messages, Markers]:
    """Return a copy of the messages in which every text is a different marker."""
    markers: Markers = {}

    def marker(index: int, part: str) -> str:
        markers[name := f"MARKER{len(markers)}X"] = index, part
        return name

    def marked_call(index: int, call: dict[str, Any]) -> dict[str, Any]:
        arguments = {"text": marker(index, "tool call")} if call["function"]["arguments"] else {}
        marked = call | {"function": {"name": marker(index, "tool call"), "arguments": arguments}}
        has_text = isinstance(call["function"]["arguments"], str)
        return _with_text_arguments(marked) if has_text else marked

    marked = [dict(message) for message in messages]
    for index, message in enumerate(marked):
        if message["content"].strip():
            message["content"] = marker(index, "content")
        message |= {
            name: marker(index, "reasoning") for name in REASONING_FIELDS if name in message
        }
        if "tool_calls" in message:
            message["tool_calls"] = [marked_call(index, call) for call in message["tool_calls"]]
    return marked, markers
