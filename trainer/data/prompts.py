"""A split's prompts."""

import logging
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from config.errors import UserError, first_line
from config.schema import DataConfig
from rollout.tokenizer import Tokenizer
from trainer.data.examples import Example, read_example

log = logging.getLogger("tandem")


class PromptSet:
    def __init__(self, config: DataConfig, split: str, tokenizer: Tokenizer) -> None:
        self.split = split
        self._config = config
        self._tokenizer = tokenizer
        examples = [e for file in getattr(config, f"{split}_files") for e in self._read(Path(file).expanduser())]
        limit = getattr(config, f"{split}_max_samples")
        if 0 <= limit < len(examples):
            order = np.random.default_rng(config.seed).permutation(len(examples)) if config.shuffle else range(limit)
            examples = [examples[row] for row in sorted(order[:limit])]
        overlong = [len(ids) > config.max_prompt_length for ids in self._tokenize(examples)]
        if config.filter_overlong_prompts:
            examples = [example for example, drop in zip(examples, overlong, strict=True) if not drop]
        elif any(overlong) and config.truncation == "error":
            raise UserError(
                f"{sum(overlong)} prompt(s) are over data.max_prompt_length, the first in "
                f"{examples[overlong.index(True)].place}. Raise it, or set data.filter_overlong_prompts=true."
            )
        log.info("%s: %d rows, %d of them over-long.", split, len(overlong), sum(overlong))
        self._examples = examples
        self.first_place_of_source = {example.data_source: example.place for example in reversed(examples)}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def __len__(self) -> int:
        return len(self._examples)

    def __getitem__(self, row: int) -> Example:
        return self._examples[row]

    def encode(self, examples: list[Example]) -> list[list[int]]:
        return [
            truncate(ids, self._config.max_prompt_length, self._config.truncation) for ids in self._tokenize(examples)
        ]

    def _tokenize(self, examples: list[Example]) -> list[list[int]]:
        texts = [self._tokenizer.render(e.messages, **self._config.apply_chat_template_kwargs) for e in examples]
        return self._tokenizer.encode_rendered(texts) if texts else []

    def _read(self, file: Path) -> list[Example]:
        try:
            rows = pq.read_table(file).to_pylist()
        except pa.ArrowException as error:
            raise UserError(f"{file} cannot be read as Parquet: {first_line(error)}") from None
        examples = []
        for number, row in enumerate(rows, start=1):
            try:
                examples.append(read_example(f"{file}, row {number}", row, self._config))
            except ValueError as error:
                raise UserError(f"{file}, row {number}: {error}") from None
        return examples


def truncate(ids: list[int], limit: int, side: str) -> list[int]:
    if len(ids) <= limit:
        return ids
    head = {"left": 0, "middle": limit // 2}.get(side, limit)
    return ids[:head] + ids[len(ids) - (limit - head) :]
