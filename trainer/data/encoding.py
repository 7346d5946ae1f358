"""From a row's messages to the token ids that the model sees."""

import re
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from typing import Any, TypeVar

from config.errors import StopError, UserError, first_line
from config.schema import MODEL, DataConfig
from config.system.machine import usable_cores
from reward.tools.pool import Schemas
from rollout.batch import ImageInput
from rollout.tokenizer import Messages, Tokenizer
from trainer.data.examples import Example
from trainer.data.image_processing import ImageProcessing
from trainer.data.images import PLACEHOLDER, StoredImage

Item = TypeVar("Item")
# TinyZero's form for base models: a dialogue that breaks off inside the assistant's turn.
OPEN_DIALOGUE = re.compile(r"(^|\n)User:.*\nAssistant:([^\n]*\n?<think>)?\s*\Z", re.DOTALL)
CHATML_TURN = "<|im_start|>assistant"
FINISHED = "hold finished prompt text, so the chat template is not applied to them (data.apply_chat_template=auto)"
NO_TEMPLATE = "are given as plain text, since the model has no chat template"


class PromptEncoder:
    def __init__(
        self,
        config: DataConfig,
        tokenizer: Tokenizer,
        images: ImageProcessing | None = None,
        tools: Schemas | None = None,
    ) -> None:
        self.tokenizer = tokenizer
        self.images = images
        self.tools = tools
        self.untemplated: Counter[str] = Counter()
        """How many prompts `auto` has spared the template, by reason."""
        self._config = config
        self._has_template = bool(tokenizer.backend.chat_template)
        if config.apply_chat_template and not self._has_template:
            raise UserError(
                f"data.apply_chat_template=true, but the model has no chat template. Set {MODEL}.custom_chat_template, "
                "or data.apply_chat_template=false for plain text."
            )
        self._special_tokens = [token for token in tokenizer.backend.get_added_vocab() if "think" not in token]
        self._turn_openers = [CHATML_TURN, *self._own_turn_opener()]

    def encode(self, examples: list[Example]) -> list[list[int]]:
        """In full: nothing is cut here."""
        texts = [self._text(example) for example in examples]
        encoded = self.tokenizer.encode_rendered([text for text, _ in texts]) if texts else []
        start = self.tokenizer.start_ids
        for ids, (_, templated) in zip(encoded, texts, strict=True):
            if not templated and ids[: len(start)] != start:
                ids[:0] = start
            while len(ids) > 1 and ids[0] == ids[1] == self.tokenizer.backend.bos_token_id:
                del ids[0]
        return [self.with_image_tokens(ids, one.images, one.place) for ids, one in zip(encoded, examples, strict=True)]

    def with_image_tokens(self, ids: list[int], images: Sequence[StoredImage], place: str) -> list[int]:
        return self.images.expand(ids, images, place) if self.images and images else ids

    def kept_places(self, ids: list[int], images: Sequence[StoredImage], limit: int, place: str) -> list[int]:
        """Which tokens are left within the limit. Only text is cut."""
        whole = self.images.uncuttable(ids, images) if self.images and images else set()
        if len(whole) >= limit:
            raise StopError(
                f"{place}: its images alone take {len(whole)} tokens, and {limit} are allowed. Lower data.max_pixels, "
                "raise the limit, or set data.filter_overlong_prompts=true."
            )
        text = [index for index in range(len(ids)) if index not in whole]
        return sorted([*whole, *truncate(text, limit - len(whole), self._config.truncation)])

    def image_inputs(self, examples: list[Example]) -> list[list[ImageInput]]:
        """The one place where images are decoded."""
        if not (processing := self.images):
            return [[] for _ in examples]
        with ThreadPoolExecutor(min(usable_cores(), 16)) as threads:
            return list(
                threads.map(lambda one: [processing.image_input(image, one.place) for image in one.images], examples)
            )

    def placed(
        self, image_inputs: list[ImageInput], ids: list[int], images: Sequence[StoredImage]
    ) -> tuple[ImageInput, ...]:
        places = self.images.places(ids, images) if self.images else []
        return tuple(replace(image_input, places=own) for image_input, own in zip(image_inputs, places, strict=False))

    def with_system_prompt(self, messages: Messages) -> Messages:
        if self._config.system_prompt and messages[0]["role"] != "system":
            return [{"role": "system", "content": self._config.system_prompt}, *messages]
        return messages

    def render(self, messages: Messages, place: str, **options: Any) -> str:
        if self.images:
            messages = [message | {"content": _in_parts(message["content"])} for message in messages]
        try:
            return self.tokenizer.render(messages, **self._config.apply_chat_template_kwargs | options)
        except Exception as error:  # A template is a program, and may raise anything.
            raise UserError(f"{place}: the chat template fails: {first_line(error)}") from None

    def uses_template(self, messages: Messages) -> bool:
        forced = self._config.apply_chat_template
        return self._has_template and not self._is_finished(messages) if forced is None else forced

    def _text(self, example: Example) -> tuple[str, bool]:
        """The text, and whether the template wrote it."""
        config, messages = self._config, example.messages
        templated = self.uses_template(messages)
        if not templated and config.apply_chat_template is None:
            self.untemplated[FINISHED if self._is_finished(messages) else NO_TEMPLATE] += 1
        messages, tools = self.with_system_prompt(messages), {"tools": self.tools} if example.uses_tools else {}
        if not templated:
            if sum(message["role"] != "system" for message in messages) > 1:
                raise UserError(
                    f"{example.place}, column {config.prompt_key}: a conversation of several turns needs a chat "
                    f"template. Leave data.apply_chat_template on, or set {MODEL}.custom_chat_template."
                )
            return "\n\n".join(message["content"] for message in messages), False
        return self.render(messages, f"{example.place}, column {config.prompt_key}", **tools), True

    def _is_finished(self, messages: Messages) -> bool:
        if len(messages) > 1:
            return False
        text = messages[0]["content"]
        for opener in self._turn_openers:
            _, found, reply = text.rpartition(opener)
            if found and not any(token in reply for token in ("<|im_end|>", *self._special_tokens)):
                return True
        last_turn = text[text.rfind("\nAssistant:") :]
        return "User:" in text and bool(OPEN_DIALOGUE.match(f"User:{last_turn}"))

    def _own_turn_opener(self) -> list[str]:
        """What this model's template writes to hand the turn to the assistant, if that holds a special token."""
        with suppress(Exception):
            sample = [{"role": "user", "content": "?"}]
            closed = self.tokenizer.backend.apply_chat_template(sample, tokenize=False)
            opener = self.tokenizer.render(sample).removeprefix(closed).partition("<think>")[0].strip()
            if any(token in opener for token in self._special_tokens):
                return [opener]
        return []


def _in_parts(content: str) -> list[dict[str, str]]:
    pieces = filter(None, re.split(f"({PLACEHOLDER})", content))
    parts = [{"type": "image"} if piece == PLACEHOLDER else {"type": "text", "text": piece} for piece in pieces]
    return parts or [{"type": "text", "text": ""}]


def truncate(ids: list[Item], limit: int, side: str) -> list[Item]:
    if len(ids) <= limit:
        return ids
    head = {"left": 0, "middle": limit // 2}.get(side, limit)
    return ids[:head] + ids[len(ids) - (limit - head) :]
