"""The turns of an episode as messages: which one a new request extends, or else why it extends none."""

from dataclasses import dataclass, field
from typing import Any

from rollout.agents.chat import Message, difference, is_same, text_of
from rollout.agents.encoding import Encoded
from rollout.agents.tree import Context


@dataclass(frozen=True)
class Turn:
    """A request with its reply."""

    messages: list[Message]
    """The request's messages, followed by the reply."""
    variables: dict[str, Any]
    """The variables of the chat template, the tools among them."""
    replies: dict[int, str]
    """The whole text of each reply that the model wrote, by its index in `messages`."""
    context: Context
    length: int
    """How many of the context's tokens a request keeps that extends this turn."""
    ending: list[int] = field(default_factory=list)
    """If a stop sequence began inside a token, these tokens spell the part before it."""
    was_stopped: bool = False

    def tokens(self) -> Encoded:
        return self.context.start(self.length).followed_by(Encoded(self.ending))

    def agreement(self, messages: list[Message]) -> int:
        """Return how many of this turn's messages the given ones begin with."""
        for index, (held, sent) in enumerate(zip(self.messages, messages, strict=False)):
            as_written = {"role": "assistant", "content": self.replies.get(index)}
            if not (is_same(held, sent) or (index in self.replies and is_same(as_written, sent))):
                return index
        return min(len(self.messages), len(messages))

    def as_written(self) -> list[Message]:
        """Return the messages as text, and the model's with their thinking and their calls in that text."""
        written = []
        for index, message in enumerate(self.messages):
            calls = [{"type": "function", "function": call["function"]} for call in message.get("tool_calls", ())]
            content = self.replies.get(index, text_of(message))
            written.append({"role": message["role"], "content": content} | ({"tool_calls": calls} if calls else {}))
        return written


def extended_turn(turns: list[Turn], messages: list[Message]) -> Turn | None:
    """Return the longest turn that the messages begin with, and the newest of equals."""
    for turn in reversed(sorted(turns, key=lambda turn: (len(turn.messages), _has_ids_of(turn, messages)))):  # noqa: C413
        if len(turn.messages) <= len(messages) and turn.agreement(messages) == len(turn.messages):
            return turn
    return None


def _has_ids_of(turn: Turn, messages: list[Message]) -> bool:
    """Return whether the messages hold the turn's calls with their ids, which tells equal replies apart."""
    index = len(turn.messages) - 1
    return index < len(messages) and messages[index].get("tool_calls") == turn.messages[index].get("tool_calls")


def cause_of_branch(turns: list[Turn], messages: list[Message], variables: dict[str, Any]) -> str:
    """Say why a request does not continue the end of any earlier context."""
    nearest = max(reversed(turns), key=lambda turn: turn.agreement(messages))
    index, held = nearest.agreement(messages), nearest.messages
    if index < min(len(held), len(messages)):
        return f"message {index} ({messages[index]['role']}) {difference(held[index], messages[index])}"
    if changed := sorted(
        name for name in {*variables, *nearest.variables} if variables.get(name) != nearest.variables.get(name)
    ):
        return f"it changes {', '.join(changed)}"
    if index < len(held):
        return "it repeats an earlier request, as a retry does"
    if nearest.was_stopped:
        return "the history leaves out the stop sequence that the model wrote"
    return "the chat template writes the earlier turns anew"
