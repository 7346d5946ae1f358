"""The formats in which model families write tool calls, described for transformers' parser."""

import re
from dataclasses import dataclass, field
from typing import Any

import regex

from rollout.chat.tool_calls import TOOL_PARSERS, Parser, ToolCall, parse_field

END_OF_THINKING = re.compile(r"</think>|</seed:think>|\[/THINK\]|<channel\|>")
NAME = r"(?P<name>[\w.:-]+)"
FROM_HEADER = {"name": "{name}", "arguments": "{content}"}


@dataclass(frozen=True)
class CallFormat:
    """One way to write a call.

    Each is parsed by itself, so that a malformed call costs no other.
    """

    start: str
    """A pattern that begins an attempt at a call."""
    header: str
    """A pattern for what lies between the start and the arguments."""
    end: str
    example: str
    """A call in this format, for a model whose call was malformed."""
    arguments: dict[str, Any] = field(default_factory=lambda: {"content": "json"})
    """The settings of transformers' parser for the arguments."""

    def __call__(self, text: str) -> list[ToolCall]:
        # A call within the thinking is only considered, so the search begins after that.
        attempts = re.split(f"(?={self.start})", END_OF_THINKING.split(text)[-1])[1:]
        return [call for attempt in attempts for call in self._parse(attempt)]

    def _parse(self, attempt: str) -> list[ToolCall]:
        settings = {
            "open_pattern": self.start + self.header,
            "close_pattern": self.end,
            "transform": FROM_HEADER,
        }
        try:
            parsed = parse_field(attempt, settings | self.arguments)
            calls = [
                ToolCall(**call) for call in (parsed if isinstance(parsed, list) else [parsed])
            ]
            # The parser would take the end of the text for it.
            is_closed = re.search(self.end, attempt)
            has_names = all(isinstance(call.name, str) for call in calls)
            if is_closed and has_names and all(isinstance(call.arguments, dict) for call in calls):
                return calls
        except (ValueError, KeyError, RecursionError):
            pass
        return [ToolCall(error=f"The call cannot be read. Write it like this: {self.example}")]


def _tags(pattern: str) -> dict[str, Any]:
    """Describe arguments that each have a tag.

    They are read as text, and the tool's schema gives them types.
    """
    return {"content": "xml-inline", "content_args": {"tag_pattern": pattern}}


def _function_tags(tag: str) -> CallFormat:
    # Only the template's own line breaks are dropped, since a value may be indented code.
    arguments = _tags(r"<parameter=(?P<key>[^>\n]+)>\n?(?P<value>.*?)\n?</parameter>")
    example = f"<{tag}>\n<function=f>\n<parameter=x>\n1\n</parameter>\n</function>\n</{tag}>"
    return CallFormat(
        f"<{tag}>", rf"\s*<function={NAME}>", rf"</function>\s*</{tag}>", example, arguments
    )


def _invoke_tags(prefix: str = "") -> CallFormat:
    arguments = _tags(
        rf'<{prefix} ?parameter name="(?P<key>[^"]+)"[^>]*>(?P<value>.*?)</{prefix} ?parameter>'
    )
    example = (
        f'<{prefix}invoke name="f"><{prefix}parameter name="x">1</{prefix}parameter>'
        f"</{prefix}invoke>"
    )
    return CallFormat(
        f"<{prefix} ?invoke ", f'name="{NAME}">', f"</{prefix} ?invoke>", example, arguments
    )


def _deepseek(name: str) -> str:
    return f"<\uff5ctool\u2581{name}\uff5c>".replace(" ", "\u2581")


_GPT_OSS = CallFormat(
    # The recipient is named in a message's header. Thinking may mention it too.
    r"to=functions\.(?=(?:(?!<\|end\|>)[^\n])*?<\|message\|>)",
    rf"{NAME}.*?<\|message\|>",
    r"<\|call\|>|<\|end\|>|\Z",
    '<|channel|>commentary to=functions.f<|message|>{"x": 1}<|call|>',
)
_LLAMA3 = CallFormat(
    r'\A\s*(?:<\|python_tag\|>\s*|(?=\{\s*"(?:name|type)"))',
    "",
    r"\Z",
    '{"name": "f", "parameters": {"x": 1}}',
    {
        "content": "json",
        "transform": {"name": "{content.name}", "arguments": "{content.parameters}"},
    },
)
_MISTRAL = CallFormat(
    r"\[TOOL_CALLS\](?!\s*\[)",
    rf"\s*{NAME}(?:\[CALL_ID\]\w*)?\[ARGS\]",
    r"\Z",
    '[TOOL_CALLS]f[ARGS]{"x": 1}',
)
_MISTRAL_NEMO = CallFormat(
    r"\[TOOL_CALLS\](?=\s*\[)",
    "",
    r"\Z",
    '[TOOL_CALLS][{"name": "f", "arguments": {"x": 1}}]',
    {
        "content": "json",
        "transform_each": True,
        "transform": {"name": "{name}", "arguments": "{arguments}"},
    },
)
# Each parser has verl's name if there is one, and then vLLM's.
_PARSERS: dict[tuple[str, ...], Parser] = {
    ("qwen3_coder", "qwen3_xml"): _function_tags("tool_call"),
    ("glm", "glm45", "glm47"): CallFormat(
        "<tool_call>",
        rf"\s*{NAME}\s*(?=<arg_key>|</tool_call>)",
        "</tool_call>",
        "<tool_call>f<arg_key>x</arg_key><arg_value>1</arg_value></tool_call>",
        _tags(r"<arg_key>(?P<key>.*?)</arg_key>\s*<arg_value>(?P<value>.*?)</arg_value>"),
    ),
    ("gpt-oss", "openai"): _GPT_OSS,
    ("gemma4",): CallFormat(
        r"<\|tool_call>",
        rf"call:{NAME}",
        r"<tool_call\|>",
        '<|tool_call>call:f{x:1,y:<|"|>text<|"|>}<tool_call|>',
        {
            "content": "json",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
        },
    ),
    ("llama3_json",): _LLAMA3,
    ("mistral",): lambda text: _MISTRAL(text) + _MISTRAL_NEMO(text),
    ("seed", "seed_oss"): _function_tags("seed:tool_call"),
    ("minimax", "minimax_m2"): _invoke_tags(),
    ("kimi", "kimi_k2"): CallFormat(
        r"<\|tool_call_begin\|>",
        r"\s*functions\.(?P<name>[\w.-]+):\d+\s*<\|tool_call_argument_begin\|>",
        r"<\|tool_call_end\|>",
        '<|tool_call_begin|>functions.f:0<|tool_call_argument_begin|>{"x": 1}<|tool_call_end|>',
    ),
    ("deepseek_v3", "deepseek_v31"): CallFormat(
        _deepseek("call begin"),
        rf"(?:function{_deepseek('sep')})?{NAME}(?:{_deepseek('sep')}|\s*```json)",
        rf"(?:```)?{_deepseek('call end')}",
        f'{_deepseek("call begin")}f{_deepseek("sep")}{{"x": 1}}{_deepseek("call end")}',
    ),
    ("deepseek_v4",): _invoke_tags("\uff5cDSML\uff5c"),
}
_CALL_STARTS = [one.start for one in (_GPT_OSS, _LLAMA3, _invoke_tags())]
CALL_MARK = regex.compile(
    "|".join([r"<[^<>\s]*(?:tool.call|DSML)[^<>]*>", r"\[TOOL_CALLS\]", *_CALL_STARTS])
)
"""A tag of a call in any of these formats. A stream needs partial matches, which `re` lacks."""


def text_before_calls(answer: str) -> str:
    """Return what a model says before its first tool call, in any of these formats."""
    return CALL_MARK.split(answer, maxsplit=1)[0].rstrip()


def tool_parsers() -> dict[str, Parser]:
    """Return every parser by its name in `multi_turn.format`.

    A plugin's replaces a built-in one of that name.
    """
    return {name: parser for names, parser in _PARSERS.items() for name in names} | TOOL_PARSERS
