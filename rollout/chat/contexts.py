"""Decide on the tokens of a request: those of an earlier turn where possible, or else new ones."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from rollout.chat.encoding import ChatEncoder, Encoded, TooLongError, with_row_images
from rollout.chat.history import Digest, Turn, Written, as_sent
from rollout.chat.interface import RefusedError
from rollout.chat.request import WRITTEN_THINKING, Chat, Message, is_same, text_of
from rollout.chat.template import MARK
from rollout.episodes import Episode
from rollout.replies import PROMPT_END_TOKENS, opened_tags


class Prepared(NamedTuple):
    """A request in tokens."""

    tokens: Encoded
    messages: list[Message]
    replies: dict[int, Written]
    without_thinking: frozenset[int] = frozenset()
    parent: Turn | None = None
    """The turn that the messages extend, even if the template has written it anew."""
    added_ids: tuple[int, ...] = ()
    """The tokens that follow the parent's reply. They count as part of the response."""
    ends_in_reply: bool = False
    """Whether the tokens end inside the last message, so that the model goes on with it."""
    digest: Digest | None = None


class Asked(NamedTuple):
    """A request that is ready for the engine."""

    chat: Chat
    prepared: Prepared
    variables: dict[str, Any]
    stands_alone: bool
    """Whether it is stored whole, and shares nothing with earlier contexts."""
    opening: str
    """The tags with which its tokens have begun the reply."""
    beginning: str
    """The text of the reply that the model goes on with."""


@dataclass(frozen=True)
class ContextWriter:
    """The contexts of one episode. A text far over `limit` tokens raises `TooLongError`."""

    episode: Episode
    encoder: ChatEncoder
    row_messages: list[Message]
    row_tools: list[dict[str, Any]]
    keeps_thinking: bool
    limit: int | None
    note: Callable[[str], None]

    def variables_of(self, chat: Chat) -> dict[str, Any]:
        return (
            self.encoder.variables | chat.variables | ({"tools": chat.tools} if chat.tools else {})
        )

    def asked(self, chat: Chat, prepared: Prepared, stands_alone: bool) -> Asked:
        # The template may have begun the reply, as with an opening <think>.
        prompt_end = prepared.tokens.token_ids[-PROMPT_END_TOKENS:]
        opening, beginning = opened_tags(self.encoder.tokenizer.backend.decode(prompt_end)), ""
        if prepared.ends_in_reply:
            own = prepared.replies.get(len(prepared.messages) - 1)
            beginning = own.whole if own else text_of(prepared.messages[-1])
        return Asked(chat, prepared, self.variables_of(chat), stands_alone, opening, beginning)

    def require_plausible_size(self, messages: list[Message]) -> None:
        """Raise if there is so much that even comparing and rendering it would be a waste."""
        characters = sum(len(text_of(message)) for message in messages)
        fewest = max(len(messages), characters // self.encoder.tokenizer.longest_token)
        if self.limit and fewest > self.limit:
            raise TooLongError(fewest)

    def anew(self, chat: Chat, messages: list[Message]) -> Prepared:
        """Encode messages that keep nothing of the episode."""
        return Prepared(
            self._encode(chat, messages), messages, {}, ends_in_reply=bool(chat.continues)
        )

    def first(self, chat: Chat, messages: list[Message]) -> Prepared:
        """Encode messages that extend no turn. If they are the row's, its prompt's tokens stay."""
        if not self.is_the_prompt(chat, messages):
            return self.anew(chat, messages)
        prompt = self.episode.prompt
        tokens = Encoded(prompt.token_ids.tolist(), prompt.image_inputs)
        return Prepared(tokens, messages, {}, ends_in_reply=is_unfinished(messages))

    def is_the_prompt(self, chat: Chat, messages: list[Message]) -> bool:
        own = self.row_messages
        has_its_options = chat.tools == self.row_tools and not chat.variables
        return has_its_options and len(own) == len(messages) and all(map(is_same, own, messages))

    def rest_of(self, turn: Turn) -> Prepared:
        """Go on with a reply that was cut off or stopped."""
        known = turn.messages, turn.replies, turn.without_thinking
        return Prepared(turn.tokens(), *known, parent=turn, ends_in_reply=True)

    def after(self, chat: Chat, messages: list[Message], parent: Turn) -> Prepared:
        """Encode messages that extend a turn. Its tokens stay, unless the template would differ."""
        added, variables = messages[len(parent.messages) :], self.variables_of(chat)
        left_out = frozenset() if self.keeps_thinking else parent.thinking_left_out_of(messages)
        held = [*parent.messages, *added]
        sent, earlier, new = as_sent(held, left_out), parent.tokens(), None
        if variables == parent.variables and not chat.continues:
            last_id = earlier.token_ids[-1]
            # This is None if the added messages cannot be written without those before them.
            new = self.encoder.after_reply(
                parent.messages[-1], last_id, added, variables, self.limit
            )
        known = held, parent.replies, left_out
        if new is None:
            return Prepared(self._encode(chat, sent), *known, ends_in_reply=bool(chat.continues))
        is_kept, digest = (True, None) if self.keeps_thinking else self._compare(parent, sent)
        if not is_kept and self._has_own_prompt(earlier):
            self.note(
                "A row's prompt is not what the chat template writes, as when it is formatted "
                "already or truncated. So its episode keeps the earlier thinking that the template "
                "would drop."
            )
            is_kept = True
        tokens = earlier.followed_by(new) if is_kept else self._encode(chat, sent)
        return Prepared(tokens, *known, parent, tuple(new.token_ids), digest=digest)

    def _compare(self, parent: Turn, sent: list[Message]) -> tuple[bool, Digest | None]:
        """Return whether the template still writes the parent as it was, and the new text's digest.

        Within the reply only its thinking counts, since other spacing is no reason for a branch.
        """
        index = len(parent.messages) - 1
        reply = sent[index]
        # The mark shows whether the template still writes this reply's thinking.
        marks = {
            name: MARK + reply[name]
            for name in ("reasoning_content", WRITTEN_THINKING)
            if name in reply
        }
        try:
            text = self.encoder.rendered(
                [*sent[:index], reply | marks, *sent[index + 1 :]], parent.variables
            )
            length, value = parent.digest or self._digest_of_request(parent)
        except RefusedError:  # The template has no other way to write these messages.
            return True, None
        has_thought = "reasoning_content" in parent.messages[index]
        has_changed_reply = parent.has_withheld_calls or (has_thought and MARK not in text[length:])
        is_kept = hash(text[:length]) == value and not has_changed_reply
        return is_kept, _digest_of(text.replace(MARK, ""))

    def _has_own_prompt(self, tokens: Encoded) -> bool:
        """Return whether the tokens begin with a prompt that writing them anew would change."""
        prompt = self.episode.prompt.token_ids.tolist()
        return tokens.token_ids[: len(prompt)] == prompt and not self._is_prompt_templated

    @cached_property
    def _is_prompt_templated(self) -> bool:
        messages = self.row_messages
        chat = Chat(messages=messages, tools=self.row_tools, continues=is_unfinished(messages))
        ids = self._encode(chat, messages).token_ids
        return self.episode.prompt.token_ids[-len(ids) :].tolist() == ids

    def _digest_of_request(self, turn: Turn) -> Digest:
        request = as_sent(turn.messages[:-1], turn.without_thinking)
        return _digest_of(self.encoder.rendered(request, turn.variables))

    def _encode(self, chat: Chat, messages: list[Message]) -> Encoded:
        messages = with_row_images(messages, self.episode.images)
        return self.encoder.whole(
            messages, self.variables_of(chat), bool(chat.continues), self.limit
        )


def _digest_of(text: str) -> Digest:
    return len(text), hash(text)


def is_unfinished(messages: list[Message]) -> bool:
    """Return whether the last message can be the beginning of a reply."""
    return (
        len(messages) > 1
        and messages[-1]["role"] == "assistant"
        and "tool_calls" not in messages[-1]
    )
