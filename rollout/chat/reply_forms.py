"""Hold a reply to what its request demands: calls in the model's format, or JSON of a schema."""

from functools import cached_property, partial
from typing import Any

from config.errors import first_line
from config.schema import MODEL, ROLLOUT
from rollout.chat.call_layout import CallLayout, layout_of
from rollout.chat.interface import RefusedError
from rollout.chat.request import Chat
from rollout.chat.template import PROBE, written_call
from rollout.chat.tool_calls import Parser, as_hermes
from rollout.engines.constraints import (
    Constraint,
    ConstraintError,
    Json,
    OneOf,
    Regex,
    Repeat,
    Series,
    Text,
    TextUntil,
    check_constraint,
)
from rollout.replies import CLOSE, OPEN
from rollout.tokenizer import Tokenizer

THINKING_TAGS = (
    ("[THINK]", "[/THINK]"),
    ("<seed:think>", "</seed:think>"),
    ("<|channel>thought", "<channel|>"),
    (OPEN, CLOSE),
)
SPACE = Regex(r"[ \n]{0,4}")
# gpt-oss writes a call's header in another order than its template does.
CHANNEL_CALLS = CallLayout(
    "<|channel|>commentary to=functions.", " <|constrain|>json<|message|>", ""
)
CHANNEL_THINKING = Series(
    (Text("<|channel|>analysis<|message|>"), TextUntil("<|end|>"), Text("<|start|>assistant"))
)
CHANNEL_ANSWER = Text("<|channel|>final<|message|>")


class ReplyForms:
    """The forms of one model's replies. A model that thinks may do so before it answers."""

    def __init__(self, tokenizer: Tokenizer, parser: Parser, variables: dict[str, Any]) -> None:
        self._tokenizer, self._parser, self._variables = tokenizer, parser, variables
        self._template = str(tokenizer.backend.chat_template)
        self._has_channels = "<|channel|>" in self._template

    def constraint(self, chat: Chat, opening: str) -> Constraint | None:
        """Return the reply's form, if it must have one, after the prompt's `opening` tags."""
        if chat.forced_tools is None and chat.json_schema is None:
            return None
        if chat.continues:
            raise RefusedError("A reply cannot both continue a message and be held to a form.")
        try:
            constraint = Series((*self._thinking(opening), self._answer(chat)))
            check_constraint(constraint)
        except (ConstraintError, TypeError, AttributeError, KeyError) as error:
            raise RefusedError(
                f"The request's schema cannot be used: {first_line(error)}"
            ) from None
        return constraint

    def _answer(self, chat: Chat) -> Constraint:
        if chat.forced_tools is not None:
            return self._calls(chat, chat.forced_tools)
        answer: Constraint = Json(chat.json_schema or {}, is_strict=False)
        if self._has_channels:
            answer = Series((CHANNEL_ANSWER, answer))
        if not chat.tools or chat.max_calls == 0:
            return answer
        return OneOf((answer, self._calls(chat, [tool["function"]["name"] for tool in chat.tools])))

    def _calls(self, chat: Chat, names: list[str]) -> Constraint:
        functions = {tool["function"]["name"]: tool["function"] for tool in chat.tools}
        if not names:
            raise RefusedError(
                "tool_choice demands a call, but the request has no function to call."
            )
        if unknown := [name for name in names if name not in functions]:
            raise RefusedError(f"tool_choice names {unknown[0]!r:.60}, which is none of the tools.")
        if not self._layout:
            raise RefusedError(
                "A call cannot be forced, since the chat template writes none in the format that "
                f"{ROLLOUT}.multi_turn.format reads. Leave that unset, or set "
                f"{MODEL}.custom_chat_template."
            )
        return self._layout.calls([functions[name] for name in names], chat.max_calls != 1)

    def _thinking(self, opening: str) -> tuple[Constraint, ...]:
        if self._has_channels:
            return (Repeat(CHANNEL_THINKING, most=1),)
        tags = next((pair for pair in THINKING_TAGS if pair[1] in self._template), None)
        if CLOSE in opening or not (tags or OPEN in opening):
            return ()
        start, end = tags or (OPEN, CLOSE)
        if OPEN in opening:
            return TextUntil(end), SPACE
        return (Repeat(Series((Text(start), TextUntil(end), SPACE)), most=1),)

    @cached_property
    def _layout(self) -> CallLayout | None:
        if self._has_channels:
            return CHANNEL_CALLS
        own = partial(written_call, self._tokenizer, self._variables)
        return layout_of(own, self._parser) or layout_of(_hermes_calls, self._parser)


def _hermes_calls(calls: list[dict[str, Any]]) -> str:
    """Write calls in the default format, for a model whose template writes none."""
    return as_hermes({"name": PROBE.name, "arguments": arguments} for arguments in calls)
