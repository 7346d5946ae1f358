"""Text to token ids and back, the same on the driver and the workers."""

import json
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from config.errors import UserError, first_line
from config.schema import PolicyModelConfig

Messages = list[dict[str, Any]]


class Tokenizer:
    def __init__(self, folder: Path, model: PolicyModelConfig) -> None:
        self._folder = folder
        try:
            self.backend = AutoTokenizer.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
        except Exception as error:  # Each kind of tokenizer file fails in its own way.
            raise UserError(f"The tokenizer in {folder} cannot be loaded: {first_line(error)}") from None
        if not self.backend.encode("1 a", add_special_tokens=False):
            raise UserError(f"{folder} holds no tokenizer. Copy tokenizer.json and tokenizer_config.json into it.")
        if model.custom_chat_template:
            self.backend.chat_template = model.custom_chat_template

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokenizer's end-of-sequence id, and those that the model's generation settings list."""
        found = [self.backend.eos_token_id]
        files = [self._folder / name for name in ("generation_config.json", "config.json")]
        listed = json.loads(next(file for file in files if file.is_file()).read_bytes()).get("eos_token_id")
        found += listed if isinstance(listed, list) else [listed]
        return tuple(sorted({token for token in found if token is not None}))

    @cached_property
    def start_ids(self) -> list[int]:
        """The start token, if this tokenizer puts one in front of plain text."""
        first = self.backend.encode("a")[:1]
        return first if first == [self.backend.bos_token_id] else []

    def render(self, messages: Messages, **variables: Any) -> str:
        return self.backend.apply_chat_template(messages, add_generation_prompt=True, tokenize=False, **variables)

    def encode_rendered(self, texts: list[str]) -> list[list[int]]:
        """The template has written every special token that belongs there, so none is added."""
        return self.backend(texts, add_special_tokens=False, return_attention_mask=False, verbose=False)["input_ids"]

    def decode(self, rows: Sequence[Any]) -> list[str]:
        return [self.backend.decode(row, skip_special_tokens=True) for row in rows]
