"""The training and validation prompts: which rows they are, and that they fit."""

import copy
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from config.errors import StopError, UserError
from config.schema import DataConfig
from rollout.batch import Array, Prompt
from trainer.console.bars import bar
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example
from trainer.data.store import ExampleStore

# Without the filter, this many of the longest rows are measured at the start, and the others when they are drawn.
MEASURED_AT_START = 20_000
CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class Survey:
    """What became of a split's rows."""

    read: int
    chosen: int
    lengths: Array
    """In tokens, of the rows that were measured, before any was dropped or cut."""
    setting_notes: list[str]


class PromptSet:
    NOUN, LIMIT = "prompt", "max_prompt_length"

    def __init__(
        self, split: str, store: ExampleStore, rows: Array, config: DataConfig, encoder: PromptEncoder
    ) -> None:
        self.split = split
        self.store = store
        self.tokenizer = encoder.tokenizer
        self._config = config
        self.limit: int = getattr(config, self.LIMIT)
        self.encoder = copy.copy(encoder)
        self.encoder.untemplated = Counter()
        self._rows = _subset(rows, getattr(config, f"{split}_max_samples"), config)
        self.survey = self._measure(read=len(rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Example:
        return self.store[self._rows[row]]

    @property
    def has_only_rules(self) -> bool:
        return self.store.styles == {"rule"}

    def encode(self, examples: list[Example]) -> list[list[int]]:
        encoded = self.encoder.encode(examples)
        for example, ids in zip(examples, encoded, strict=True):
            if len(ids) > self.limit:
                self._refuse_overlong(example, len(ids))
                ids[:] = [
                    ids[kept] for kept in self.encoder.kept_places(ids, example.images, self.limit, example.place)
                ]
        return encoded

    def prompts(self, rows: Mapping[int, int], examples: list[Example]) -> list[Prompt]:
        """`rows` maps each draw to its row, and `examples` are those rows."""
        parts = zip(rows.items(), examples, self.encode(examples), self.encoder.image_inputs(examples), strict=True)
        return [
            Prompt(group_id, np.array(ids, dtype=np.int32), row, self.encoder.placed(image_inputs, ids, example.images))
            for (group_id, row), example, ids, image_inputs in parts
        ]

    def first_as_text(self) -> tuple[str, int]:
        """As the model will see it, and its tokens."""
        [first] = self.encode([self[0]])
        return self.tokenizer.backend.decode(first), len(first)

    def sampled_lengths(self) -> Array:
        """In tokens, before any prompt was dropped or cut: of all rows if they were measured, else of a sample."""
        if len(self.survey.lengths) == self.survey.chosen:
            return self.survey.lengths
        return self._lengths(np.random.default_rng(0).choice(len(self), MEASURED_AT_START, replace=False))

    @property
    def mean_length(self) -> float:
        """In tokens. Where only the longest rows of a large set were measured, it is too high."""
        return float(np.minimum(self.survey.lengths, self.limit).mean())

    def _lengths(self, rows: Array) -> Array:
        sizes = np.asarray(self.store.prompt_bytes)[self._rows[rows]]
        chunks = np.split(rows, np.flatnonzero(np.diff(np.cumsum(sizes + 100) // CHUNK_BYTES)) + 1)
        lengths: list[int] = []
        with bar("tokenizing data") as show:
            for done, part in enumerate(chunks):
                show(done / len(chunks))
                lengths += self._token_counts([self[row] for row in part])
        return np.array(lengths, int)

    def _token_counts(self, examples: list[Example]) -> list[int]:
        return [len(ids) for ids in self.encoder.encode(examples)]

    def _measure(self, read: int) -> Survey:
        config, chosen = self._config, len(self._rows)
        sizes = np.asarray(self.store.prompt_bytes)[self._rows]
        count = chosen if config.filter_overlong_prompts else min(chosen, MEASURED_AT_START)
        measured = np.sort(np.argsort(-sizes, kind="stable")[:count])
        lengths = self._lengths(measured)
        among, limit, noun = f"{count:,}" if count == chosen else f"the {count:,} longest", self.limit, self.NOUN
        setting_notes = [
            f"{number:,} of {among} prompts {reason}." for reason, number in self.encoder.untemplated.items()
        ]
        if len(overlong := measured[lengths > limit]):
            first = self[overlong[0]]
            over = f"{len(overlong):,} of {among} {noun}s are over data.{self.LIMIT}={limit}"
            if config.filter_overlong_prompts:
                setting_notes.append(f"{over} and are dropped; the first is {first.place}.")
                self._rows = np.delete(self._rows, overlong)
            elif config.truncation == "error":
                raise UserError(self._overlong(len(overlong), first, lengths.max()))
            else:
                setting_notes.append(f"{over} and are cut ({config.truncation}); the first is {first.place}.")
                self._try_cutting(self[measured[lengths.argmax()]])
        if chosen and not len(self):
            raise UserError(
                f"Every {self.split} {noun} is over data.{self.LIMIT}={limit}: the shortest has {lengths.min()} "
                "tokens. Raise it."
            )
        return Survey(read, chosen, lengths, setting_notes)

    def _try_cutting(self, example: Example) -> None:
        self.encode([example])

    def _refuse_overlong(self, example: Example, length: int) -> None:
        if length > self.limit and self._config.truncation == "error":
            raise StopError(self._overlong(1, example, length))

    def _overlong(self, count: int, first: Example, longest: int) -> str:
        column = f", column {self._config.prompt_key}" * (self.NOUN == "prompt")
        return (
            f"{first.place}{column}: {count:,} {self.split} {self.NOUN}(s), this one first, are over the {self.limit} "
            f"tokens of data.{self.LIMIT}, with up to {longest}. Raise it, drop them with "
            "data.filter_overlong_prompts=true, or cut them with data.truncation=left."
        )

    def summary(self) -> Iterator[str]:
        survey = self.survey
        if survey.read:
            subset = f", {survey.chosen:,} chosen by data.{self.split}_max_samples" * (survey.chosen < survey.read)
            yield f"{self.split}: {survey.read:,} rows read{subset}, {survey.chosen - len(self):,} dropped."
        yield from (f"{self.split}: {remark}" for remark in survey.setting_notes)


def _subset(rows: Array, limit: int, config: DataConfig) -> Array:
    if not 0 < limit < len(rows):
        return rows
    return (
        np.sort(np.random.default_rng(config.seed or 0).choice(rows, limit, replace=False))
        if config.shuffle
        else rows[:limit]
    )
