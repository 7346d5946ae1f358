"""Convert text to token ids and back, in the same way on the driver and on the workers."""

import hashlib
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from itertools import chain, islice
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer, TokenizersBackend

from config.errors import UserError, first_line
from config.schema import PolicyModelConfig

Messages = list[dict[str, Any]]
# This Unicode noncharacter occurs in no real text. Text is split at it before encoding, so no token
# spans it.
TOKEN_BREAK = "\ufdd0"
# Special tokens with such names divide a response into its parts, so decoding keeps them.
STRUCTURE = re.compile(r"think|thought|reason|channel|answer|solution|tool.?call", re.IGNORECASE)
CHANNEL_TOKENS = ("<|start|>", "<|message|>", "<|end|>", "<|constrain|>")
EXCHANGE = [{"role": "user", "content": "?"}, {"role": "assistant", "content": "REPLY"}]


class Tokenizer:
    """A model's Hugging Face tokenizer and chat template, with the ids at which generation stops.

    Set `learns_turn_end` for a model that is fine-tuned on its template's end-of-turn token: it
    must stop at that token, even if its base model did not.
    """

    def __init__(
        self, folder: Path, model: PolicyModelConfig, learns_turn_end: bool = False
    ) -> None:
        self.folder = folder
        self._learns_turn_end = learns_turn_end
        try:
            self.backend = _load(folder, model.trust_remote_code)
        except Exception as error:  # Each kind of tokenizer file fails in its own way.
            raise UserError(
                f"The tokenizer in {folder} cannot be loaded: {first_line(error)}"
            ) from None
        # For a folder without a tokenizer's files, transformers may build an empty one.
        if not self.backend.encode("1 a", add_special_tokens=False):
            raise UserError(
                f"{folder} holds no tokenizer. Copy tokenizer.json and tokenizer_config.json into "
                "it."
            )
        processor_template = folder / "chat_template.json"
        if processor_template.is_file() and not (folder / "chat_template.jinja").is_file():
            self.backend.chat_template = _settings(processor_template)["chat_template"]
        if model.custom_chat_template:
            self.backend.chat_template = model.custom_chat_template

    @cached_property
    def stop_ids(self) -> tuple[int, ...]:
        """The tokenizer's end-of-sequence id, and those in the model's generation settings."""
        ids = [self.backend.eos_token_id]
        if self._learns_turn_end:
            ids += self.turn_end_ids[:1] or [
                opening[-1] for opening in self.next_turn_ids.values() if opening
            ]
        return tuple(
            sorted({token for token in (*ids, *self.listed_stop_ids) if token is not None})
        )

    @cached_property
    def listed_stop_ids(self) -> list[int]:
        """The end-of-sequence ids in the model's generation settings, or else in its config."""
        generation, config = (
            _settings(self.folder / name) for name in ("generation_config.json", "config.json")
        )
        for settings in (generation, config, config.get("text_config") or {}):
            if (listed := settings.get("eos_token_id")) is not None:
                return listed if isinstance(listed, list) else [listed]
        return []

    @cached_property
    def turn_end_ids(self) -> list[int]:
        """The special tokens that the chat template puts after a reply."""
        with suppress(Exception):  # There may be no template, or one that refuses this exchange.
            text = self.render(EXCHANGE, add_generation_prompt=False)
            [ending] = self.encode_rendered([text.rpartition("REPLY")[2]])
            added = [token for token in ending if token in self.backend.added_tokens_decoder]
            # Some added tokens are whitespace.
            return [token for token in added if self.backend.decode(token).strip()]
        return []

    @cached_property
    def next_turn_ids(self) -> dict[str, list[int]]:
        """For a user's and a tool's turn, the tokens from a reply to the turn's first added token.

        That token is included. The list is empty if other text comes first.
        """
        openings: dict[str, list[int]] = {"user": [], "tool": []}
        for role in openings:
            with suppress(Exception):
                text = self.render([*EXCHANGE, {"role": role, "content": "?"}])
                [ids] = self.encode_rendered([text.partition("REPLY")[2]])
                first = next(
                    index for index, token in enumerate(ids) if self.backend.decode(token).strip()
                )
                openings[role] = (
                    ids[: first + 1] if ids[first] in self.backend.added_tokens_decoder else []
                )
        return openings

    @cached_property
    def longest_token(self) -> int:
        """The most characters that one token stands for."""
        return max(map(len, self.backend.get_vocab()))

    @cached_property
    def start_ids(self) -> list[int]:
        """The beginning-of-sequence token, if this tokenizer puts one in front of plain text."""
        first = self.backend.encode("a")[:1]
        return first if first == [self.backend.bos_token_id] else []

    @cached_property
    def vocabulary_digest(self) -> str:
        """A hash of the vocabulary, which tells whether stored ids came from this tokenizer."""
        vocabulary = json.dumps(self.backend.get_vocab(), sort_keys=True)
        return hashlib.blake2b(vocabulary.encode(), digest_size=16).hexdigest()

    def render(
        self, messages: Messages, add_generation_prompt: bool = True, **variables: Any
    ) -> str:
        """Apply the chat template, which also gets the `variables`."""
        return self.backend.apply_chat_template(
            messages, add_generation_prompt=add_generation_prompt, tokenize=False, **variables
        )

    def escape_special_tokens(self, text: str, with_markup: bool = False) -> str:
        """Escape untrusted text, so that `encode_rendered` turns none of it into a special token.

        `with_markup` also escapes the added tokens that decoding keeps, such as <tool_call>.
        """
        special_tokens, added_tokens = self._token_patterns
        pattern = added_tokens if with_markup else special_tokens
        return pattern.sub(lambda match: f"{match[0][0]}{TOKEN_BREAK}{match[0][1:]}", text)

    def encode_rendered(self, texts: list[str]) -> list[list[int]]:
        """Encode texts that came from `render`.

        No special token is added, since the template has written them all.
        """
        split_texts = [text.split(TOKEN_BREAK) for text in texts]
        options = {"add_special_tokens": False, "return_attention_mask": False, "verbose": False}
        # One call for all pieces lets the tokenizer spread them over its threads.
        encoded = iter(self.backend(list(chain.from_iterable(split_texts)), **options)["input_ids"])
        return [list(chain.from_iterable(islice(encoded, len(pieces)))) for pieces in split_texts]

    def decode(self, rows: Sequence[Any]) -> list[str]:
        """Return the text of each row of token ids.

        The only special tokens left are those such as </think>.
        """
        if not self._structure_ids:
            return [self.backend.decode(row, skip_special_tokens=True) for row in rows]
        dropped = self._special_tokens.keys() - self._structure_ids
        return [
            self.backend.decode([token for token in map(int, row) if token not in dropped])
            for row in rows
        ]

    @cached_property
    def _special_tokens(self) -> dict[int, str]:
        return {
            number: token.content
            for number, token in self.backend.added_tokens_decoder.items()
            if token.special
        }

    @cached_property
    def _structure_ids(self) -> set[int]:
        names = {*self._special_tokens.values()}
        kept = {name for name in names if STRUCTURE.search(name)}
        # So does a token that has a closing twin, apart from <s>, whose twin ends the sequence.
        kept |= {
            name for name in names if name.replace("<", "</", 1) in names and len(name) > len("<s>")
        }
        kept |= {name.replace("<", "</", 1) for name in kept}
        if "<|channel|>" in names:
            kept.update(CHANNEL_TOKENS)
        ids = {number for number, name in self._special_tokens.items() if name in kept}
        return ids.difference(self.stop_ids)

    @cached_property
    def _token_patterns(self) -> list[re.Pattern[str]]:
        """A pattern that matches the special tokens, and one that matches all added tokens."""
        added = [
            token
            for token in self.backend.added_tokens_decoder.values()
            if len(token.content.strip()) > 1
        ]
        special = [token for token in added if token.special]
        alternatives = [
            "|".join(re.escape(token.content) for token in tokens) for tokens in (special, added)
        ]
        return [re.compile(pattern or "(?!)") for pattern in alternatives]  # "(?!)" never matches.


def is_self_contained(folder: Path) -> bool:
    """Return whether a folder's tokenizer loads from its files alone, without its model's code."""
    settings = _settings(folder / "tokenizer_config.json")
    return (
        (folder / "tokenizer.json").is_file()
        and bool(settings.get("eos_token"))
        and "auto_map" not in settings
    )


def _load(folder: Path, trust_remote_code: bool) -> Any:
    """Load tokenizer.json as it is written, unless it needs its class's code or special tokens.

    The class that a model names rebuilds the pipeline in its own way, which loses
    R1-Distill-Llama's spaces.
    """
    if is_self_contained(folder):
        return TokenizersBackend.from_pretrained(folder)
    return AutoTokenizer.from_pretrained(
        folder, trust_remote_code=trust_remote_code, mistral_format=False
    )


def _settings(file: Path) -> dict[str, Any]:
    return json.loads(file.read_bytes()) if file.is_file() else {}
