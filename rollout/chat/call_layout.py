"""Learn from a chat template the text around a call's name and arguments, to force calls in it."""

import json
import os
import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from rollout.chat.template import PROBE
from rollout.chat.thinking import CLOSING
from rollout.chat.tool_calls import Parser, ToolCall
from rollout.chat.tool_formats import CALL_MARK
from rollout.engines.constraints import Constraint, Json, OneOf, Repeat, Series, Text, TextUntil

Write = Callable[[list[dict[str, Any]]], str | None]
"""It writes a reply that calls the probe's tool with each of these arguments."""
FIRST, SECOND = KEYS = "first_key", "second_key"
TEXTS, NUMBERS = {FIRST: "FIRST-VALUE", SECOND: "SECOND-VALUE"}, {FIRST: 1234, SECOND: 5678}
AS_JSON = re.compile(r"\s*".join(map(re.escape, json.dumps(TEXTS).split())))


@dataclass(frozen=True)
class _Tags:
    """The text of arguments that each have a tag, instead of being one JSON object."""

    joint: str
    """What leads from the end of one argument to the name of the next."""
    around_text: tuple[str, str]
    """What lies between a name and a value that is text, and what closes that value."""
    around_json: tuple[str, str]
    without_arguments: str
    """What follows the tool's name if there is no argument."""

    def arguments(self, opening: Constraint, schema: dict[str, Any]) -> Constraint:
        """Return the required arguments in their order, followed by any of the others."""
        properties, required = schema.get("properties") or {}, schema.get("required") or ()
        names = [*dict.fromkeys([*(name for name in properties if name in required), *required])]
        needed = [self._argument(name, properties.get(name), schema) for name in names]
        others = [
            self._argument(name, own, schema)
            for name, own in properties.items()
            if name not in names
        ]
        if not (needed or others):
            return Text(self.without_arguments)
        parts = [opening, needed[0] if needed else OneOf(tuple(others))]
        parts += [Series((Text(self.joint), argument)) for argument in needed[1:]]
        if others:
            parts.append(Repeat(Series((Text(self.joint), OneOf(tuple(others)))), most=len(others)))
        arguments = Series(tuple(parts))
        return arguments if needed else OneOf((arguments, Text(self.without_arguments)))

    def _argument(self, name: str, schema: Any, root: dict[str, Any]) -> Constraint:
        schema = _resolved(schema if isinstance(schema, dict) else {}, root)
        before, close = self.around_text
        allowed = [schema["const"]] if "const" in schema else schema.get("enum")
        if allowed and all(isinstance(value, str) for value in allowed):
            return Series((Text(name + before), OneOf(tuple(map(Text, allowed))), Text(close)))
        if not allowed and _may_be_text(schema):
            return Series((Text(name + before), TextUntil(close)))
        before, close = self.around_json
        definitions = {key: root[key] for key in ("$defs", "definitions") if key in root}
        return Series(
            (Text(name + before), Json(schema | definitions, is_strict=False), Text(close))
        )


@dataclass(frozen=True)
class CallLayout:
    """A reply is `head`, a name, `opening`, the arguments and `tail`.

    `between` leads to another.
    """

    head: str
    opening: str
    tail: str
    between: str | None = None
    tags: _Tags | None = None

    def calls(self, functions: list[dict[str, Any]], allows_several: bool) -> Constraint:
        """Return the form of a reply that calls these functions, as their schemas allow."""
        call = OneOf(tuple(map(self._call, functions)))
        parts: list[Constraint] = [Text(self.head), call]
        if allows_several and self.between is not None:
            parts.append(Repeat(Series((Text(self.between), call))))
        return Series((*parts, Text(self.tail)))

    def _call(self, function: dict[str, Any]) -> Constraint:
        name = function["name"]
        schema = (function.get("parameters") or {"additionalProperties": False}) | {
            "type": "object"
        }
        opening = self.opening.replace(PROBE.name, name)
        if self.tags:
            return Series((Text(name), self.tags.arguments(Text(opening), schema)))
        return Series((Text(name + opening), Json(schema, is_strict=False)))


def layout_of(write: Write, parser: Parser) -> CallLayout | None:
    """Return the layout of the calls that `write` gives, if the parser reads those."""

    def read_back(calls: list[dict[str, Any]]) -> str:
        answer = CLOSING.split(write(calls) or "")[-1].strip()
        text = answer[mark.start() :] if (mark := CALL_MARK.search(answer)) else answer
        with suppress(Exception):  # A plugin's parser may not expect another format.
            if [call.name for call in parser(text)] == [PROBE.name] * len(calls):
                return text
        return ""

    single = read_back([TEXTS])
    head, _, rest = single.partition(PROBE.name)
    if not single or parser(single) != [ToolCall(PROBE.name, TEXTS)]:
        return None
    if match := AS_JSON.search(rest):
        opening, tail, tags = rest[: match.start()], rest[match.end() :], None
    else:
        numbers, empty = (read_back([one]).partition(PROBE.name)[2] for one in (NUMBERS, {}))
        opening, tail, tags = _tagged(rest, numbers, empty)
    # Whatever a reply with two calls has before the second name leads from one call to the next.
    first, double = single.removesuffix(tail), read_back([TEXTS, TEXTS])
    between = double[len(first) :].partition(PROBE.name)[0] if double.startswith(first) else None
    return CallLayout(head, opening, tail, between, tags)


def _tagged(texts: str, numbers: str, empty: str) -> tuple[str, str, _Tags]:
    """Return the opening, the tail and the tags, given what follows the name in three calls."""
    marks = "|".join(map(str, [*KEYS, *TEXTS.values(), *NUMBERS.values()]))
    opening, before_text, separator, _, ending = re.split(marks, texts)
    _, before_json, json_separator, _, _ = re.split(marks, numbers)
    # The next tag begins alike after either value, so the common part is cut at the last whole tag.
    common = os.path.commonprefix([separator, ending])  # noqa: RUF071
    close = common[: common.rfind(">") + 1] or common
    joint, tail = separator.removeprefix(close), ending.removeprefix(close)
    around_json = before_json, json_separator.removesuffix(joint)
    return opening, tail, _Tags(joint, (before_text, close), around_json, empty.removesuffix(tail))


def _resolved(schema: dict[str, Any], root: dict[str, Any]) -> dict[str, Any]:
    """Follow a reference to one of the root's definitions, as pydantic writes it for an enum."""
    match str(schema.get("$ref")).split("/"):
        case ["#", section, name] if name in root.get(section, ()):
            return root[section][name]
    return schema


def _may_be_text(schema: dict[str, Any]) -> bool:
    if options := schema.get("anyOf") or schema.get("oneOf"):
        return any(map(_may_be_text, options))
    is_object = "$ref" in schema or "properties" in schema
    return "string" in schema.get("type", "object" if is_object else "string")
