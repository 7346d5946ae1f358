"""Name the fields of SFT's messages that neither Tandem nor the chat template reads."""

from typing import Any

from config.errors import UserError
from config.log import log
from rollout.tokenizer import Messages
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example
from trainer.data.marks import MARKS, is_marked_untrained
from trainer.data.template_fit import REASONING_FIELDS

READ_BY_TANDEM = frozenset({"role", "content", "tool_calls", *REASONING_FIELDS})
# These only pair a tool's answer with its call, which most templates do by position.
OF_TOOL_ANSWERS = ("tool_call_id", "name")
MOST_FIELDS_TRIED = 32


class UnreadFields:
    """A check that tries each field once for each role, and warns if it changes nothing."""

    def __init__(self, encoder: PromptEncoder) -> None:
        self._encoder = encoder
        self._tried: set[tuple[str, str]] = set()

    def observe(self, example: Example) -> None:
        for index, message in enumerate(example.messages):
            role = message["role"]
            for name in message:
                if _is_accounted_for(name, message) or (role, name) in self._tried:
                    continue
                if len(self._tried) == MOST_FIELDS_TRIED:
                    return
                self._tried.add((role, name))
                if not self._template_reads(name, index, example):
                    log.warning("warning: %s: %s", example.location, _described(name, role))

    def _template_reads(self, name: str, index: int, example: Example) -> bool:
        """Return whether the field's value, or another, changes the text up to there or in all."""
        messages, message = example.messages, example.messages[index]
        without = {other: value for other, value in message.items() if other != name}
        forms = (without, message, message | {name: "MARKER"})
        return any(
            len({self._text([*messages[:index], form, *later], example) for form in forms}) > 1
            for later in ([], messages[index + 1 :])
        )

    def _text(self, messages: Messages, example: Example) -> str | None:
        try:
            return self._encoder.render(
                messages, "", add_generation_prompt=False, **example.extra_info
            )
        except UserError:
            return None


def _is_accounted_for(name: str, message: dict[str, Any]) -> bool:
    if name in MARKS:
        return message["role"] == "assistant" or is_marked_untrained(message)
    return name in READ_BY_TANDEM or (name in OF_TOOL_ANSWERS and message["role"] == "tool")


def _described(name: str, role: str) -> str:
    field = f"the field {name!r:.60} of a message with the role {role!r:.30}"
    if name in MARKS:
        return f"{field} has no effect, since only the assistant's turns are trained."
    cure = ' To leave a turn untrained, give it "weight": 0.' if role == "assistant" else ""
    return f"neither Tandem nor the chat template reads {field}, so it has no effect.{cure}"
