"""Fit an agent's messages to the order of roles that a chat template can write."""

from collections.abc import Callable
from functools import cache

from rollout.chat.request import Message
from rollout.chat.template import MARK

USER, REPLY = {"role": "user", "content": "?"}, {"role": "assistant", "content": "!"}
SYSTEM = {"role": "system", "content": "."}
MARKED_USER, MARKED_SYSTEM = USER | {"content": MARK}, SYSTEM | {"content": MARK}
PROBES = {
    "first system": [[MARKED_SYSTEM, USER]],
    "later system": [
        [SYSTEM, MARKED_SYSTEM, USER],
        [MARKED_SYSTEM, USER, SYSTEM],
        [SYSTEM, USER, MARKED_SYSTEM],
        [USER, REPLY, MARKED_SYSTEM, USER],
    ],
    "repeated user": [[MARKED_USER, USER], [USER, MARKED_USER]],
}
"""A template takes such a message if it writes the mark in each of these conversations."""
REPEATED = {"system": "later system", "user": "repeated user"}
"""The probe for a message that has the role of the one before it."""


class MessageOrder:
    """Harnesses send several system messages, and anywhere. Many templates refuse or drop those.

    `shows_mark` tells whether the template writes the `MARK` that is in some messages.
    """

    def __init__(self, shows_mark: Callable[[list[Message]], bool]) -> None:
        self._takes = cache(lambda kind: all(map(shows_mark, PROBES[kind])))

    def fitted(self, messages: list[Message], is_start: bool) -> list[Message]:
        """Change only what the template cannot write. `is_start` says that no message precedes."""
        fitted: list[Message] = []
        for message in messages:
            is_start = is_start and message["role"] == "system"
            kind = "first system" if is_start else "later system"
            if message["role"] == "system" and not self._takes(kind):
                message = message | {"role": "user"}
            repeats = fitted and fitted[-1]["role"] == message["role"]
            if repeats and (probe := REPEATED.get(message["role"])) and not self._takes(probe):
                fitted[-1] = _joined(fitted[-1], message)
            else:
                fitted.append(message)
        return fitted


def _joined(first: Message, second: Message) -> Message:
    contents = [first["content"], "\n\n", second["content"]]
    if all(isinstance(content, str) for content in contents):
        return first | {"content": "".join(contents)}
    lists = [[{"type": "text", "text": one}] if isinstance(one, str) else one for one in contents]
    return first | {"content": [part for parts in lists for part in parts]}
