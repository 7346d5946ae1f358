"""The forms that a reply can be held to, and their translation into llguidance's grammars.

Nothing here needs torch, so the agent service can check a constraint before it asks an engine.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

JSON_OPTIONS = {
    # Flexible whitespace has no limit, and a model can fill its whole budget with it.
    "whitespace_flexible": False,
    "item_separator": ", ?",
    "key_separator": ": ?",
    "coerce_one_of": True,
}
LONGEST_CAUSE = 300
ANY_TEXT = r"/(?s:.*)/"


class ConstraintError(ValueError):
    """A constraint cannot be compiled."""


@dataclass(frozen=True)
class Text:
    """Exactly this text. An added token in it, such as <tool_call>, stands for that token."""

    text: str


@dataclass(frozen=True)
class Regex:
    """Text that matches this pattern, in the syntax of Rust's regex crate."""

    pattern: str


@dataclass(frozen=True)
class Json:
    """A JSON value that this JSON schema accepts, on one line."""

    schema: dict[str, Any]
    is_strict: bool = True
    """Whether a keyword or a format that cannot be enforced is an error, or is ignored."""


@dataclass(frozen=True)
class TextUntil:
    """Any text without added tokens, up to and including the first `ending`, such as </think>."""

    ending: str


@dataclass(frozen=True)
class Series:
    """These parts, one after the other."""

    parts: tuple["Constraint", ...]


@dataclass(frozen=True)
class OneOf:
    """Any one of these."""

    options: tuple["Constraint", ...]


@dataclass(frozen=True)
class Repeat:
    """A part, from `least` to `most` times. With `most=None` there is no upper limit."""

    part: "Constraint"
    least: int = 0
    most: int | None = None


Constraint = Text | Regex | Json | TextUntil | Series | OneOf | Repeat
"""The form of a whole reply. A stop token can follow only where it is complete."""


def check_constraint(constraint: Constraint) -> None:
    """Raise a `ConstraintError` that says why a constraint does not compile, if it does not."""
    from llguidance import LLMatcher

    grammar = grammar_of(constraint, special_tokens={})
    is_error, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if is_error:
        raise ConstraintError(cause_in(messages[0]))


def cause_in(message: str) -> str:
    """Return the cause from one of llguidance's errors, without the grammar that it quotes."""
    cause = re.split(r"\n *\d+ \||\n<state>", message)[0]
    return re.sub(r"^at \d+\(\d+\): ", "", " ".join(cause.split()))[:LONGEST_CAUSE]


def grammar_of(constraint: Constraint, special_tokens: Mapping[str, int]) -> str:
    """Return a Lark grammar. llguidance matches no text with `special_tokens`, so they go by id."""
    writer = _GrammarWriter(special_tokens)
    try:
        start = writer.expression(constraint)
        grammar = "\n".join([f"start: {start}", *writer.rules])
        grammar.encode()  # A lone surrogate would raise inside llguidance.
    except (ValueError, RecursionError) as error:
        raise ConstraintError(f"It cannot be written as a grammar: {error}") from None
    return grammar


class _GrammarWriter:
    def __init__(self, special_tokens: Mapping[str, int]) -> None:
        self.rules: list[str] = []
        self._special_tokens = special_tokens

    def expression(self, constraint: Constraint) -> str:
        match constraint:
            case Text(text):
                return " ".join(map(self._literal, self._pieces(text))) or '""'
            case Regex(pattern):
                from llguidance import regex_to_lark

                return f"/{regex_to_lark(pattern)}/"
            case Json(schema, is_strict):
                with_options = schema | {"x-guidance": JSON_OPTIONS | {"lenient": not is_strict}}
                return self._rule(f"%json {json.dumps(with_options, allow_nan=False)}")
            case TextUntil(ending):
                return self._text_until(ending)
            case Series(parts):
                return self._rule(" ".join(map(self.expression, parts)) or '""')
            case OneOf(options):
                if not options:
                    raise ValueError("a choice has no options")
                return self._rule(" | ".join(map(self.expression, options)))
            case Repeat(part, least, most):
                bounds = f"{least},{'' if most is None else most}"
                return self._rule(f"({self.expression(part)}){{{bounds}}}")

    def _text_until(self, ending: str) -> str:
        first, *rest = self._pieces(ending) or [""]
        if first in self._special_tokens:
            until_first = f"{ANY_TEXT} {self._literal(first)}"
        else:
            until_first = self._rule(f"{ANY_TEXT} {self._literal(first)}", "[lazy]")
        return " ".join([until_first, *map(self._literal, rest)])

    def _pieces(self, text: str) -> list[str]:
        """Split a text before and after each special token."""
        # The pattern tries the longest first, since one token's name may begin another's.
        present = sorted((name for name in self._special_tokens if name in text), key=len)
        pattern = "|".join(map(re.escape, reversed(present))) or "(?!)"
        return [piece for piece in re.split(f"({pattern})", text) if piece]

    def _literal(self, piece: str) -> str:
        if piece in self._special_tokens:
            return f"<[{self._special_tokens[piece]}]>"
        return json.dumps(piece, ensure_ascii=False)

    def _rule(self, body: str, attribute: str = "") -> str:
        name = f"part_{len(self.rules)}"
        self.rules.append(f"{name}{attribute}: {body}")
        return name
