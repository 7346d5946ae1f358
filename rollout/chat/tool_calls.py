"""Find the tool calls in what a model wrote."""

import ast
import json
import re
import warnings
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tandem_internal.registry import Registry


@dataclass(frozen=True)
class ToolCall:
    """A tool call that a model wrote, or a failed attempt at one."""

    name: str = ""
    arguments: dict[str, Any] = field(default_factory=dict)
    error: str | None = None
    """Why the call cannot be parsed, as a message for the model."""

    def problem(self, names: Sequence[str]) -> tuple[str, str] | None:
        """Return a message for the model and the kind of fault, unless it calls one of `names`."""
        if self.error:
            return self.error, "malformed"
        if self.name not in names:
            return (
                f"There is no tool named {self.name:.50}. There are: {', '.join(names) or 'none'}.",
                "unknown",
            )
        return None


Parser = Callable[[str], list[ToolCall]]
TOOL_PARSERS: Registry[Parser] = Registry()
register_tool_parser = TOOL_PARSERS.register


@register_tool_parser("hermes")
def hermes(text: str) -> list[ToolCall]:
    """Parse the JSON in each <tool_call> tag.

    Calls before the end of the model's thinking are ignored.
    """
    return [
        _hermes_call(piece.lstrip())
        for piece in text.rpartition("</think>")[2].split("<tool_call>")[1:]
    ]


def as_hermes(functions: Iterable[dict[str, Any]]) -> str:
    """Write calls as `hermes` reads them. Each has a `name` and `arguments`."""
    return "".join(
        f"<tool_call>{json.dumps(call, ensure_ascii=False)}</tool_call>" for call in functions
    )


def _hermes_call(piece: str) -> ToolCall:
    with suppress(ValueError, KeyError, AttributeError, RecursionError):
        call, end = json.JSONDecoder(strict=False).raw_decode(piece)
        arguments = call.get("arguments") or {}
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
        is_closed = re.match(r"\s*</tool_call>", piece[end:])
        if is_closed and isinstance(call["name"], str) and isinstance(arguments, dict):
            return ToolCall(call["name"], arguments)
    return ToolCall(
        error='The call cannot be read. Write JSON such as {"name": "f", "arguments": {"x": 1}} '
        "in its tags."
    )


def with_schema_types(calls: list[ToolCall], schemas: list[dict[str, Any]]) -> list[ToolCall]:
    """Convert the arguments that were read as text to the types in their tool's schema."""

    def typed(tool: str, name: str, value: Any) -> Any:
        for text in _spellings(value) if isinstance(value, str) else ():
            written = json.dumps({"function": {"name": tool, "arguments": {name: text}}})
            with suppress(RecursionError):
                parsed = parse_field(written, {"content": "json"}, schemas)
                if not isinstance(converted := parsed["function"]["arguments"][name], str):
                    return converted
        return value

    return [
        replace(
            call,
            arguments={
                name: typed(call.name, name, value) for name, value in call.arguments.items()
            },
        )
        for call in calls
    ]


def _spellings(text: str) -> list[str]:
    """Return the text and, if it is a list or a mapping as Python writes it, the same in JSON.

    Qwen3-Coder has both.
    """
    # Parsing any text fails in many ways.
    with suppress(Exception), warnings.catch_warnings(action="ignore"):
        if text.startswith(("[", "{")):
            return [text, json.dumps(ast.literal_eval(text))]
    return [text]


def parse_field(text: str, settings: dict[str, Any], schemas: Sequence[dict[str, Any]] = ()) -> Any:
    """Read one field with transformers' response parser, or raise `ValueError` or `KeyError`."""
    # Checking a config must not import transformers.
    from transformers.utils.chat_parsing import parse_response

    template = {"start_anchor": "\n", "fields": {"field": settings}}
    return parse_response(text, template, prefix="", tools=list(schemas))["field"]


def selected_tools(
    schemas: list[dict[str, Any]], extra_info: dict[str, Any]
) -> list[dict[str, Any]]:
    """Return the schemas of the tools in a row's `tool_selection`, or else of all tools."""
    by_name = {schema["function"]["name"]: schema for schema in schemas}
    return [
        by_name[name] for name in extra_info.get("tool_selection") or by_name if name in by_name
    ]
