"""Turn an agent's messages into token ids: a whole context, or only what follows a reply."""

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple, Protocol

from config.errors import first_line
from config.schema import MODEL, ROLLOUT
from rollout.chat.interface import RefusedError
from rollout.chat.message_order import MessageOrder
from rollout.chat.request import (
    COMPLETES_PREVIOUS,
    IMAGE_PLACEHOLDER,
    WRITTEN_THINKING,
    Message,
    text_of,
)
from rollout.chat.template import MARK, CallForm, call_form, continuation
from rollout.chat.tool_calls import as_hermes
from rollout.image_input import ImageInput
from rollout.replies import OPEN, OPENED_BY_PROMPT
from rollout.tokenizer import Tokenizer

READS_THINKING = re.compile(r"""reasoning_content|[.'"](thinking|reasoning)\b""")
# Tokenizing takes hundreds of bytes for each character, so a long text is first counted in pieces.
PIECE_CHARACTERS, CHARACTERS_PER_TOKEN = 2**16, 8
TEMPLATE_REFUSES = "The chat template refuses these messages:"


class TooLongError(Exception):
    """A text is so far over the limit that it was not tokenized to its end."""

    def __init__(self, tokens: int) -> None:
        self.tokens = tokens
        """An estimate."""


class Encoded(NamedTuple):
    """Token ids, and the images among them, whose `places` index those ids."""

    token_ids: list[int]
    images: tuple[ImageInput, ...] = ()

    def followed_by(self, other: "Encoded") -> "Encoded":
        moved = (image.at(image.places + len(self.token_ids)) for image in other.images)
        return Encoded([*self.token_ids, *other.token_ids], (*self.images, *moved))


class ImageEncoder(Protocol):
    """A model's way of showing images."""

    def content_for_template(
        self, content: str | list[dict[str, Any]]
    ) -> str | list[dict[str, Any]]:
        """Return a message's content in the form that the chat template takes."""

    def encode(self, token_ids: list[int], images: Sequence[Any]) -> Encoded:
        """Replace the one token that the template wrote for each image by all of its tokens."""


class ChatEncoder:
    """The chat template of a run, applied to text that an agent wrote.

    That text never becomes a special token.
    """

    def __init__(
        self, tokenizer: Tokenizer, variables: dict[str, Any], images: ImageEncoder | None = None
    ) -> None:
        self.tokenizer, self.variables, self._images = tokenizer, variables, images
        self._order = MessageOrder(self._shows_mark)
        self._reads_thinking = bool(READS_THINKING.search(str(tokenizer.backend.chat_template)))

    def whole(
        self,
        messages: list[Message],
        variables: dict[str, Any],
        continues: bool = False,
        limit: int | None = None,
    ) -> Encoded:
        """Encode a context up to where the reply begins.

        If `continues` is set, the last message begins the reply.
        """
        *earlier, last = messages
        if not continues:
            text = self.rendered(messages, variables)
        elif OPEN in last["content"]:  # Templates rewrite or drop the thinking of a turn.
            text = OPENED_BY_PROMPT.sub("", self.rendered(earlier, variables), count=1)
        else:
            # Templates trim a message's text, so it is added below, where the mark stood.
            marked = [*earlier, last | {"content": MARK}]
            text = self.rendered(marked, variables, opens_reply=False).rpartition(MARK)[0]
        text += self._escaped(text_of(last)) if continues else ""
        self._require_countable(text, limit)
        return self._with_images(self.tokenizer.encode_rendered([text])[0], messages)

    def rendered(
        self, messages: list[Message], variables: dict[str, Any], opens_reply: bool = True
    ) -> str:
        """Return a context as text."""
        prepared = self._for_template(self._order.fitted(messages, is_start=True))
        try:
            return self.tokenizer.render(prepared, opens_reply, **self._escaped(variables))
        except Exception as error:  # A template is a program, and may raise anything.
            raise RefusedError(f"{TEMPLATE_REFUSES} {first_line(error)}") from None

    def takes(self, variables: dict[str, Any]) -> bool:
        """Return whether the template runs with these variables."""
        return self._shows_mark([{"role": "user", "content": MARK}], **variables)

    def after_reply(
        self,
        reply: Message,
        last_id: int,
        messages: list[Message],
        variables: dict[str, Any],
        limit: int | None = None,
    ) -> Encoded | None:
        """Encode what leads from a reply that ended in `last_id`, through messages, to the next.

        Return None if only the whole context would be right, as when the template moves a system
        message to the top.
        """
        names = {call["id"]: call["function"]["name"] for call in reply.get("tool_calls", [])}
        answered = [
            names[key] for message in messages if (key := message.get("tool_call_id")) in names
        ]
        prepared = self._for_template(self._order.fitted(messages, is_start=False))
        variables = self._escaped(variables)
        self._require_countable(str(prepared), limit)
        try:
            ids = continuation(
                self.tokenizer, prepared, variables, answered or list(names.values())
            )
        except Exception as error:
            raise RefusedError(f"{TEMPLATE_REFUSES} {first_line(error)}") from None
        instructions = [
            text_of(message).strip() for message in messages if message["role"] == "system"
        ]
        # A template that moves or drops a later system message has not written it here.
        written = self.tokenizer.backend.decode(ids) if instructions else ""
        if not ids or any(text not in written for text in instructions):
            return None
        start = 1 if self._has_ended_turn(last_id, ids[0]) else 0
        return self._with_images(ids[start:], messages)

    def require_visible(self, messages: list[Message], tools: list[dict[str, Any]]) -> None:
        """Raise if the template would leave out an agent's tools, or their answers."""
        if not self._shows_answers and any(message["role"] == "tool" for message in messages):
            raise RefusedError(
                "The chat template writes no message of the role tool. Send it with the role user."
            )
        names = () if self._shows_tools else [tool["function"]["name"] for tool in tools]
        text = "\n".join(map(text_of, messages)) if names else ""
        if hidden := next((name for name in names if name not in text), None):
            raise RefusedError(
                "The chat template does not show the model its tools, and no message names "
                f"{hidden!r:.60}. Describe them in the system message, or set "
                f"{MODEL}.custom_chat_template."
            )

    def _require_countable(self, text: str, limit: int | None) -> None:
        """Raise as soon as the beginning of a very long text has twice the limit's tokens."""
        if not limit or len(text) <= PIECE_CHARACTERS + CHARACTERS_PER_TOKEN * limit:
            return
        tokens = 0
        for end in range(PIECE_CHARACTERS, len(text), PIECE_CHARACTERS):
            tokens += len(self.tokenizer.encode_rendered([text[end - PIECE_CHARACTERS : end]])[0])
            if tokens > 2 * limit:
                raise TooLongError(tokens * len(text) // end)

    def _shows_mark(self, messages: list[Message], /, **variables: Any) -> bool:
        with suppress(Exception):
            prepared = self._for_template(messages)
            return MARK in self.tokenizer.render(prepared, True, **self.variables | variables)
        return False

    @cached_property
    def _shows_tools(self) -> bool:
        tool = {"name": MARK, "description": "", "parameters": {"type": "object", "properties": {}}}
        tools = [{"type": "function", "function": tool}]
        return self._shows_mark([{"role": "user", "content": "?"}], tools=tools)

    @cached_property
    def _shows_answers(self) -> bool:
        with suppress(Exception):
            ids = continuation(
                self.tokenizer, [{"role": "tool", "content": "OUTPUT"}], self.variables
            )
            return "OUTPUT" in self.tokenizer.backend.decode(ids)
        return False

    @cached_property
    def _call_form(self) -> CallForm | None:
        return call_form(self.tokenizer, self.variables)

    def _for_template(self, messages: list[Message]) -> list[Message]:
        """Return the messages escaped, with thinking and calls in the template's own form."""
        prepared: list[Message] = []
        calls: dict[str | None, dict[str, Any]] = {}
        unanswered: Iterator[dict[str, Any]] = iter(())
        for message in messages:
            own = self._escaped(message, with_markup=message["role"] == "tool")
            if own.pop(COMPLETES_PREVIOUS, False):
                del prepared[-1:]
            # A template that has no place for thinking is served with the thinking in the content.
            if (written := own.pop(WRITTEN_THINKING, None)) and not self._reads_thinking:
                own["content"] = written + own["content"]
            sent_calls = own.pop("tool_calls", [])
            if sent_calls and (form := self._call_form):
                own["tool_calls"] = [
                    form.call(len(calls) + number, **call["function"])
                    for number, call in enumerate(sent_calls)
                ]
                calls |= {
                    sent.get("id"): call
                    for sent, call in zip(sent_calls, own["tool_calls"], strict=True)
                }
                own["content"] = own["content"] or form.no_content
                unanswered = iter(own["tool_calls"])
            elif sent_calls:
                # The template writes no calls, so the model has learnt the default format.
                own["content"] = text_of(own) + as_hermes(call["function"] for call in sent_calls)
            if message["role"] == "tool":
                in_order = next(unanswered, None)  # The answers of Tandem's own loop have no ids.
                if call := calls.get(own["tool_call_id"]) if "tool_call_id" in own else in_order:
                    own |= {"name": call["function"]["name"], "tool_call_id": call["id"]}
            if "reasoning_content" in own:
                own["reasoning"] = own["reasoning_content"]
                # This is gpt-oss's name for it, whose template refuses a call that has both
                # thinking and content.
                if not (sent_calls and own["content"]):
                    own["thinking"] = own["reasoning_content"]
            if self._images and own["content"] is not None:
                own["content"] = self._images.content_for_template(own["content"])
            elif isinstance(own["content"], list):
                raise RefusedError(
                    f"A message holds an image. Set {ROLLOUT}.agent.images=true, if the model "
                    "takes any."
                )
            prepared.append(own)
        return prepared

    def _escaped(self, value: Any, with_markup: bool = False) -> Any:
        if isinstance(value, str):
            # Encoding replaces lone surrogates, which JSON can carry and the tokenizer refuses.
            return self.tokenizer.escape_special_tokens(
                value.encode(errors="replace").decode(), with_markup
            )
        if isinstance(value, list):
            return [self._escaped(item, with_markup) for item in value]
        if isinstance(value, dict) and value.keys() == {"type", "image"}:
            # The template needs only to know where an image stands.
            return {"type": "image"}
        if isinstance(value, dict):
            return {
                self._escaped(name): self._escaped(item, with_markup)
                for name, item in value.items()
            }
        return value

    def _with_images(self, token_ids: list[int], messages: list[Message]) -> Encoded:
        contents = [
            message["content"] for message in messages if isinstance(message["content"], list)
        ]
        images = [part["image"] for content in contents for part in content if "image" in part]
        if not (self._images and images):
            return Encoded(token_ids)
        try:
            return self._images.encode(token_ids, images)
        except Exception as error:  # A model's shell can send any bytes, so this is no outage.
            raise RefusedError(f"An image cannot be shown: {first_line(error)}") from None

    def _has_ended_turn(self, sampled: int, written: int) -> bool:
        """Return whether a reply's last token does the job of the one that the template writes.

        A family may have several, such as Llama's <|eom_id|> and <|eot_id|>. GLM's open the next
        turn instead.
        """
        turn_ends = self.tokenizer.turn_end_ids
        endings = {*self.tokenizer.stop_ids} if turn_ends else set()
        return sampled == written or (
            sampled in endings and (written in endings or sampled in turn_ends)
        )


def with_row_images(messages: list[Message], images: Sequence[Any]) -> list[Message]:
    """Put the row's images in place of the first placeholders that an agent has passed on."""
    left, replaced = list(images), []
    for message in messages:
        content = message["content"]
        has_placeholder = isinstance(content, str) and IMAGE_PLACEHOLDER in content
        if left and has_placeholder and message["role"] != "assistant":
            pieces = re.split(f"({IMAGE_PLACEHOLDER})", content, maxsplit=len(left))
            # The split keeps the placeholders, as every second piece.
            parts = [
                {"type": "image", "image": left.pop(0)}
                if index % 2
                else {"type": "text", "text": piece}
                for index, piece in enumerate(pieces)
                if piece
            ]
            message = message | {"content": parts}
        replaced.append(message)
    return replaced
