"""The turns of an episode as messages: which one a request extends, or why it extends none.

A turn knows how many messages it shares with an earlier one. So a request is compared with each
message of the episode once, and not once for every turn that holds it.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

from rollout.chat.encoding import Encoded
from rollout.chat.request import Message, difference, is_same, text_of
from rollout.chat.tree import Context

Digest = tuple[int, int]
"""A text's length and hash, which are enough to tell whether another begins with it."""


class Written(NamedTuple):
    """A reply of the model's own."""

    text: str
    """All of it, with its thinking, its calls and its stop sequence."""
    other_forms: tuple[Message, ...]
    """The other messages as which an agent may send it back, such as without its stop sequence."""
    whole: str
    """The text after that of any message that it continues."""


@dataclass(frozen=True, eq=False)
class Turn:
    """A request with its reply."""

    messages: list[Message]
    """The request's messages, followed by the reply."""
    variables: dict[str, Any]
    """The variables of the chat template, the tools among them."""
    replies: dict[int, Written]
    """Each reply that the model wrote, by its index in `messages`."""
    context: Context
    length: int
    """How many of the context's tokens are this turn's request and reply."""
    base: int | None
    """The index of the earlier turn that the request begins most like."""
    kept: int
    """How many of that turn's messages the request begins with."""
    parent: "Turn | None"
    """The turn that the request extends, even if the template has written it anew."""
    added_ids: list[int]
    """The tokens that follow the parent's reply, up to the end of this one."""
    without_thinking: frozenset[int]
    """The indices of the replies whose thinking the request has left out."""
    has_ended: bool
    """Whether the model ended the reply itself."""
    has_withheld_calls: bool
    """Whether the reply has more calls than the request allowed, so that its message lacks some."""
    digest: Digest | None
    """That of the request as the template writes it, if known. It saves rendering it again."""

    def tokens(self) -> Encoded:
        images = tuple(image for image in self.context.images if image.places[0] < self.length)
        return Encoded(self.context.token_ids[: self.length].tolist(), images)

    def agreement(self, messages: list[Message], start: int = 0) -> int:
        """Return how many of this turn's messages the given ones begin with, if `start` do."""
        end = min(len(self.messages), len(messages))
        for index in range(start, end):
            others = self.replies[index].other_forms if index in self.replies else ()
            if not any(is_same(held, messages[index]) for held in (self.messages[index], *others)):
                return index
        return end

    def thinking_left_out_of(self, messages: list[Message]) -> frozenset[int]:
        """Return the indices of the replies that these messages repeat without their thinking."""
        return frozenset(
            index
            for index in self.replies
            if (thinking := self.messages[index].get("reasoning_content"))
            and "reasoning_content" not in messages[index]
            and not _has_thinking_in_content(messages[index], self.messages[index], thinking)
        )

    def as_written(self) -> list[Message]:
        """Return the messages as text, in which the model's have their thinking and their calls."""
        written = []
        for index, message in enumerate(self.messages):
            calls = [
                {"type": "function", "function": call["function"]}
                for call in message.get("tool_calls", ())
            ]
            content = self.replies[index].text if index in self.replies else text_of(message)
            written.append(
                {"role": message["role"], "content": content}
                | ({"tool_calls": calls} if calls else {})
            )
        return written


def _has_thinking_in_content(sent: Message, held: Message, thinking: str) -> bool:
    return (
        len(sent["content"].strip()) > len(held["content"].strip()) and thinking in sent["content"]
    )


def as_sent(messages: list[Message], without_thinking: frozenset[int]) -> list[Message]:
    """Return the messages without the thinking that the agent has left out."""
    sent = list(messages)
    for index in without_thinking:
        sent[index] = {
            name: value for name, value in sent[index].items() if name != "reasoning_content"
        }
    return sent


def _agreements(turns: list[Turn], messages: list[Message]) -> list[int]:
    """Return for each turn how many of its messages the given ones begin with."""
    counts: list[int] = []
    for turn in turns:
        known = 0 if turn.base is None else counts[turn.base]
        # If the messages leave this turn's base before the turn does, they leave the turn there
        # too.
        counts.append(known if known < turn.kept else turn.agreement(messages, start=turn.kept))
    return counts


def extended_turn(turns: list[Turn], messages: list[Message]) -> Turn | None:
    """Return the longest turn that the messages begin with, and the newest of equals."""

    def rank(turn: Turn) -> tuple[int, bool]:
        # The ids of the calls tell equal replies apart.
        calls = messages[len(turn.messages) - 1].get("tool_calls")
        return len(turn.messages), calls == turn.messages[-1].get("tool_calls")

    counts = zip(turns, _agreements(turns, messages), strict=True)
    extended = [turn for turn, count in counts if count == len(turn.messages)]
    return max(reversed(extended), key=rank, default=None)


def base_of(turns: list[Turn], messages: list[Message]) -> tuple[int, int | None]:
    """Return the most messages that a turn shares with these, and the newest such turn's index."""
    return max(zip(_agreements(turns, messages), range(len(turns)), strict=True), default=(0, None))


def cause_of_branch(turn: Turn, earlier: list[Turn], choice: int) -> str:
    """Say why a turn, which is this choice of its request, continues no earlier context."""
    if choice:
        return "it is another choice for the same request"
    if turn.base is None:
        return "it restarts"
    nearest = earlier[turn.base]
    index, held, messages = turn.kept, nearest.messages, turn.messages[:-1]
    if index < min(len(held), len(messages)):
        return (
            f"message {index} ({messages[index]['role']}) "
            f"{difference(held[index], messages[index])}"
        )
    names = {*turn.variables, *nearest.variables}
    changed = [name for name in names if turn.variables.get(name) != nearest.variables.get(name)]
    if changed:
        return f"it changes {', '.join(sorted(changed))}"
    if index < len(held):
        return "it repeats an earlier request, as a retry does"
    if nearest.has_withheld_calls:
        return "the model wrote more calls than the request allowed"
    if turn.without_thinking != nearest.without_thinking and messages[-1]["role"] != "user":
        return "it leaves out the model's earlier thinking"
    return "the chat template writes the earlier turns anew"
