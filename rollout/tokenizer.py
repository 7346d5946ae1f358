"""Text to token ids and back, the same on the driver and the workers."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from config.errors import UserError, first_line
from config.schema import PolicyModelConfig

Messages = list[dict[str, Any]]
# A noncharacter, which no real text holds. No token spans it.
SEAM = "\ufdd0"


class Tokenizer:
    def __init__(self, folder: Path, model: PolicyModelConfig, learns_turn_end: bool = False) -> None:
        """A model that learns its template's end of turn must stop there, though its base model did not."""
        self.folder = folder
        self._learns_turn_end = learns_turn_end
        try:
            self.backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        except Exception as error:  # Each kind of tokenizer file fails in its own way.
            raise UserError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}") from None
        if not self.backend.encode("1 a", add_special_tokens=False):
            raise UserError(f"{folder} holds no tokenizer. Copy tokenizer.json and tokenizer_config.json into it.")
        if (processors := folder / "chat_template.json").is_file() and not (folder / "chat_template.jinja").is_file():
            self.backend.chat_template = json.loads(processors.read_bytes())["chat_template"]
        if model.custom_chat_template:
            self.backend.chat_template = model.custom_chat_template

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokenizer's end-of-sequence id, and those that the model's generation settings list."""
        found = [self.backend.eos_token_id, *self.turn_end_ids[:1] * self._learns_turn_end]
        files = [self.folder / name for name in ("generation_config.json", "config.json")]
        listed = json.loads(next(file for file in files if file.is_file()).read_bytes()).get("eos_token_id")
        found += listed if isinstance(listed, list) else [listed]
        return tuple(sorted({token for token in found if token is not None}))

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The special tokens that the chat template puts behind a reply."""
        with suppress(Exception):  # There may be no template, or one that refuses this exchange.
            exchange = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]
            [ending] = self.encode_rendered([self.render(exchange, asks_reply=False).rpartition("REPLY")[2]])
            return [token for token in ending if token in self.backend.added_tokens_decoder and self._is_mark(token)]
        return []

    @cached_property
    def start_ids(self) -> list[int]:
        """The start token, if this tokenizer puts one in front of plain text."""
        first = self.backend.encode("a")[:1]
        return first if first == [self.backend.bos_token_id] else []

    @cached_property
    def vocabulary_digest(self) -> str:
        return hashlib.blake2b(
            json.dumps(self.backend.get_vocab(), sort_keys=True).encode(), digest_size=16
        ).hexdigest()

    def render(self, messages: Messages, asks_reply: bool = True, **variables: Any) -> str:
        return self.backend.apply_chat_template(messages, add_generation_prompt=asks_reply, tokenize=False, **variables)

    def as_text(self, text: str, with_markup: bool = False) -> str:
        """For what a model or a program wrote: once rendered and encoded, no part of it becomes a special token.

        `with_markup` also covers the added tokens that decoding keeps, such as <tool_call>.
        """
        return self._token_patterns[with_markup].sub(lambda found: f"{found[0][0]}{SEAM}{found[0][1:]}", text)

    def encode_rendered(self, texts: list[str]) -> list[list[int]]:
        """The template has written every special token that belongs there, so none is added."""
        pieces = [text.split(SEAM) for text in texts]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        encoded = iter(self.backend([piece for own in pieces for piece in own], **options)["input_ids"])
        return [next(encoded) if len(own) == 1 else [token for _ in own for token in next(encoded)] for own in pieces]

    def decode(self, rows: Sequence[Any]) -> list[str]:
        return [self.backend.decode(row, skip_special_tokens=True) for row in rows]

    def _is_mark(self, token: int) -> bool:
        """Some vocabularies add white space as tokens."""
        return bool(self.backend.decode(token).strip())

    @cached_property
    def _token_patterns(self) -> list[re.Pattern[str]]:
        added = [token for token in self.backend.added_tokens_decoder.values() if len(token.content.strip()) > 1]
        kinds = ([token for token in added if token.special], added)
        return [re.compile("|".join(re.escape(token.content) for token in kind) or "(?!)") for kind in kinds]
