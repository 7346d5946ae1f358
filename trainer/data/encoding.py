"""Turn a row's messages into the token ids that the model sees."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from config.errors import UserError, first_line
from config.schema import MODEL, DataConfig
from rollout.chat.tool_calls import selected_tools
from rollout.environments.tools.client import Schemas
from rollout.image_input import ImageInput
from rollout.tokenizer import Messages, Tokenizer
from tandem_internal.machine import usable_cores
from trainer.data.examples import Example
from trainer.data.image_processing import ImageProcessing
from trainer.data.images import PLACEHOLDER, StoredImage

Items = TypeVar("Items", list[int], str)
# TinyZero's prompts for base models are dialogues that break off inside the assistant's turn.
OPEN_DIALOGUE = re.compile(r"(^|\n)User:.*\nAssistant:([^\n]*\n?<think>)?\s*\Z", re.DOTALL)
CHATML_TURN = "<|im_start|>assistant"
PREFORMATTED = (
    "hold finished prompt text, so the chat template is not applied to them "
    "(data.apply_chat_template=auto)"
)
CONTINUED = "end in an assistant message, which the model continues"
THINK_OPEN, THINK_CLOSE = "<think>", "</think>"
REPLY_MARK = "THE-REPLY-STANDS-HERE"
NO_TEMPLATE = "are given as plain text, since the model has no chat template"


@dataclass
class PromptEncoder:
    """An encoder that applies the system prompt and the chat template, and then tokenizes."""

    config: DataConfig
    tokenizer: Tokenizer
    images: ImageProcessing | None = None
    tools: Schemas | None = None

    def __post_init__(self) -> None:
        self.notes: Counter[str] = Counter()
        """The number of prompts that did not simply go through the chat template, by reason."""
        self._has_template = bool(self.tokenizer.backend.chat_template)
        if self.config.apply_chat_template and not self._has_template:
            raise UserError(
                "data.apply_chat_template=true, but the model has no chat template. Set "
                f"{MODEL}.custom_chat_template, or data.apply_chat_template=false for plain text."
            )
        self._special_tokens = [
            token for token in self.tokenizer.backend.get_added_vocab() if "think" not in token
        ]
        self._turn_ends = ["<|im_end|>", *self._special_tokens]
        self._turn_openers = [CHATML_TURN, *self._template_turn_opener()]

    def encode(self, examples: list[Example]) -> list[list[int]]:
        """Return each example's token ids, without truncation."""
        return self._encoded(examples, [self._text(example) for example in examples])

    def token_counts(self, examples: list[Example], exact_above: int) -> list[int]:
        """Return each example's number of tokens, or an upper bound of at most `exact_above`."""
        texts = [self._text(example) for example in examples]
        # No character of ASCII takes more than one token, and a tokenizer may put a space in front
        # of the text.
        added = len(self.tokenizer.start_ids) + 1
        counts = [len(text) + added for text, _ in texts]
        unknown = [
            row
            for row, (text, _) in enumerate(texts)
            if counts[row] > exact_above or not text.isascii() or examples[row].images
        ]
        encoded = self._encoded([examples[row] for row in unknown], [texts[row] for row in unknown])
        for row, ids in zip(unknown, encoded, strict=True):
            counts[row] = len(ids)
        return counts

    def _encoded(self, examples: list[Example], texts: list[tuple[str, bool]]) -> list[list[int]]:
        encoded = self.tokenizer.encode_rendered([text for text, _ in texts]) if texts else []
        start = self.tokenizer.start_ids
        for ids, (_, templated) in zip(encoded, texts, strict=True):
            if not templated and ids[: len(start)] != start:
                ids[:0] = start
            while len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.backend.bos_token_id:
                del ids[0]
        return [
            self.with_image_tokens(ids, row.images, row.location)
            for ids, row in zip(encoded, examples, strict=True)
        ]

    def with_image_tokens(
        self, ids: list[int], images: Sequence[StoredImage], location: str
    ) -> list[int]:
        """Return `ids` with each image's placeholder expanded to all of that image's tokens."""
        return self.images.expand(ids, images, location) if self.images and images else ids

    def image_inputs(self, examples: list[Example]) -> list[list[ImageInput]]:
        """Return the pixels of each example's images.

        This is the only place where images are decoded.
        """
        if not self.images:
            return [[] for _ in examples]
        with ThreadPoolExecutor(min(usable_cores(), 16)) as threads:
            return list(threads.map(self.images.image_inputs, examples))

    def with_positions(
        self, image_inputs: list[ImageInput], ids: list[int], images: Sequence[StoredImage]
    ) -> tuple[ImageInput, ...]:
        """Return the image inputs with the positions of their tokens in `ids` filled in."""
        positions = self.images.positions(ids, images) if self.images else []
        return tuple(
            image.at(places) for image, places in zip(image_inputs, positions, strict=False)
        )

    def with_system_prompt(self, messages: Messages) -> Messages:
        """Return the messages with `data.system_prompt` in front, unless they have their own."""
        if self.config.system_prompt and messages[0]["role"] not in ("system", "developer"):
            return [{"role": "system", "content": self.config.system_prompt}, *messages]
        return messages

    def render(self, messages: Messages, location: str, **options: Any) -> str:
        """Return the chat template's text for the messages.

        `location` names the row if the template fails.
        """
        images = self.images
        has_parts = images and (
            images.NEEDS_CONTENT_PARTS or any(PLACEHOLDER in one["content"] for one in messages)
        )
        if has_parts:
            messages = [
                message | {"content": _content_parts(message["content"])} for message in messages
            ]
        try:
            text = self.tokenizer.render(
                messages, **self.config.apply_chat_template_kwargs | options
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"{location}: the chat template fails: {first_line(error)}") from None
        return images.with_markers(text) if images and has_parts else text

    def uses_template(self, messages: Messages) -> bool:
        """Return whether the chat template is applied to these messages."""
        if self.config.apply_chat_template is not None:
            return self.config.apply_chat_template
        return self._has_template and not self.is_preformatted(messages)

    def _text(self, example: Example) -> tuple[str, bool]:
        """Return an example's prompt as text, and whether the chat template wrote it."""
        config, messages = self.config, example.messages
        templated = self.uses_template(messages)
        if not templated and config.apply_chat_template is None:
            self.notes[PREFORMATTED if self.is_preformatted(messages) else NO_TEMPLATE] += 1
        messages = self.with_system_prompt(messages)
        location = f"{example.location}, column {config.prompt_key}"
        if templated:
            tools = (
                selected_tools(self.tools or [], example.extra_info) if example.uses_tools else None
            )
            variables = {} if tools is None else {"tools": tools}
            return self._prompt_text(messages, location, variables), True
        if sum(message["role"] != "system" for message in messages) > 1:
            raise UserError(
                f"{location}: a multi-turn conversation needs a chat template. Leave "
                f"data.apply_chat_template on, or set {MODEL}.custom_chat_template."
            )
        return "\n\n".join(message["content"] for message in messages), False

    def _prompt_text(self, messages: Messages, location: str, variables: dict[str, Any]) -> str:
        """Return the template's prompt.

        If the last message is the assistant's, the model continues it.
        """
        *earlier, last = messages
        if last["role"] != "assistant" or "tool_calls" in last or not earlier:
            return self.render(messages, location, **variables)
        self.notes[CONTINUED] += 1
        if THINK_OPEN in last["content"]:  # Templates rewrite or drop the thinking of a turn.
            return without_thinking(self.render(earlier, location, **variables)) + last["content"]
        marked = [*earlier, last | {"content": REPLY_MARK}]
        text = self.render(marked, location, add_generation_prompt=False, **variables)
        return text.rpartition(REPLY_MARK)[0] + last["content"]

    def is_preformatted(self, messages: Messages) -> bool:
        """Return whether the messages are one text that ends inside the assistant's turn."""
        if len(messages) > 1:
            return False
        text = messages[0]["content"]
        for opener in self._turn_openers:
            _, has_opener, reply = text.rpartition(opener)
            if has_opener and not any(token in reply for token in self._turn_ends):
                return True
        last_turn = text[text.rfind("\nAssistant:") :]
        return "User:" in text and bool(OPEN_DIALOGUE.match(f"User:{last_turn}"))

    def _template_turn_opener(self) -> list[str]:
        """Return the template's generation prompt in a list, if it holds a special token."""
        with suppress(Exception):
            sample = [{"role": "user", "content": "?"}]
            closed = self.tokenizer.backend.apply_chat_template(sample, tokenize=False)
            opened = self.tokenizer.render(sample)
            opener = opened.removeprefix(closed).partition(THINK_OPEN)[0].strip()
            if any(token in opener for token in self._special_tokens):
                return [opener]
        return []


def without_thinking(prompt: str) -> str:
    """Return a prompt without the empty thinking, open or closed, at its end."""
    return re.sub(rf"{THINK_OPEN}\s*({THINK_CLOSE}\s*)?\Z", "", prompt)


def _content_parts(content: str) -> list[dict[str, str]]:
    """Split text at its image placeholders into the parts that multimodal templates expect."""
    parts = [
        {"type": "image"} if piece == PLACEHOLDER else {"type": "text", "text": piece}
        for piece in filter(None, re.split(f"({PLACEHOLDER})", content))
    ]
    return parts or [{"type": "text", "text": ""}]


def truncate(ids: Items, limit: int, side: str) -> Items:
    """Return at most `limit` items.

    `side` says where the rest is dropped: left, middle, or else right.
    """
    if len(ids) <= limit:
        return ids
    head = {"left": 0, "middle": limit // 2}.get(side, limit)
    return ids[:head] + ids[len(ids) - (limit - head) :]
