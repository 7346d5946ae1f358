"""The training and validation prompts: which rows they are, and that they fit."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from config.errors import StopError, UserError
from config.schema import Config, DataConfig
from rollout.batch import Array
from rollout.tokenizer import Tokenizer
from trainer.data.custom import custom_rows
from trainer.data.encoding import PromptEncoder, truncate
from trainer.data.examples import Example
from trainer.data.files import PlacedRow, find_files, read_rows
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
    remarks: list[str]


class PromptSet:
    def __init__(self, split: str, store: ExampleStore, rows: Array, config: DataConfig, tokenizer: Tokenizer) -> None:
        self.split = split
        self.store = store
        self.tokenizer = tokenizer
        self._config = config
        self._encoder = PromptEncoder(config, tokenizer)
        self._rows = _subset(rows, getattr(config, f"{split}_max_samples"), config)
        self.survey = self._measure(read=len(rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Example:
        return self.store[self._rows[row]]

    def encode(self, examples: list[Example]) -> list[list[int]]:
        config, encoded = self._config, self._encoder.encode(examples)
        for example, ids in zip(examples, encoded, strict=True):
            if len(ids) > config.max_prompt_length and config.truncation == "error":
                raise StopError(self._overlong(1, example, len(ids)))
        return [truncate(ids, config.max_prompt_length, config.truncation) for ids in encoded]

    def sampled_lengths(self) -> Array:
        """In tokens, before any prompt was dropped or cut: of all rows if they were measured, else of a sample."""
        if len(self.survey.lengths) == self.survey.chosen:
            return self.survey.lengths
        return self._lengths(np.random.default_rng(0).choice(len(self), MEASURED_AT_START, replace=False))

    def _lengths(self, rows: Array) -> Array:
        sizes = np.asarray(self.store.prompt_bytes)[self._rows[rows]]
        chunks = np.split(rows, np.flatnonzero(np.diff(np.cumsum(sizes + 100) // CHUNK_BYTES)) + 1)
        return np.array([len(ids) for part in chunks for ids in self._encoder.encode([self[row] for row in part])], int)

    def _measure(self, read: int) -> Survey:
        config, chosen = self._config, len(self._rows)
        sizes = np.asarray(self.store.prompt_bytes)[self._rows]
        count = chosen if config.filter_overlong_prompts else min(chosen, MEASURED_AT_START)
        measured = np.sort(np.argsort(-sizes, kind="stable")[:count])
        lengths = self._lengths(measured)
        among = f"{count:,}" if count == chosen else f"the {count:,} longest"
        remarks = [f"{number:,} of {among} prompts {reason}." for reason, number in self._encoder.untemplated.items()]
        if len(overlong := measured[lengths > config.max_prompt_length]):
            first = self[overlong[0]]
            over = f"{len(overlong):,} of {among} prompts are over data.max_prompt_length={config.max_prompt_length}"
            if config.filter_overlong_prompts:
                remarks.append(f"{over} and are dropped; the first is {first.place}.")
                self._rows = np.delete(self._rows, overlong)
            elif config.truncation == "error":
                raise UserError(self._overlong(len(overlong), first, lengths.max()))
            else:
                remarks.append(f"{over} and are cut ({config.truncation}); the first is {first.place}.")
        if chosen and not len(self):
            raise UserError(
                f"Every {self.split} prompt is over data.max_prompt_length={config.max_prompt_length}: the shortest "
                f"has {lengths.min()} tokens. Raise it."
            )
        return Survey(read, chosen, lengths, remarks)

    def _overlong(self, count: int, first: Example, longest: int) -> str:
        return (
            f"{first.place}, column {self._config.prompt_key}: {count:,} {self.split} prompt(s), this one first, are "
            f"over the {self._config.max_prompt_length} tokens of data.max_prompt_length, with up to {longest}. Raise "
            "it, drop them with data.filter_overlong_prompts=true, or cut them with data.truncation=left."
        )

    def summary(self) -> Iterator[str]:
        survey = self.survey
        if survey.read:
            subset = f", {survey.chosen:,} chosen by data.{self.split}_max_samples" * (survey.chosen < survey.read)
            yield f"{self.split}: {survey.read:,} rows read{subset}, {survey.chosen - len(self):,} dropped."
        yield from (f"{self.split}: {remark}" for remark in survey.remarks)


def load_prompts(config: Config, tokenizer: Tokenizer) -> tuple[PromptSet, PromptSet]:
    data = config.data
    needs_truth = not config.reward.custom_reward_function.path
    stores, problems = [], []
    unused = config.trainer.val_only and not data.val_fraction
    for key, patterns in (("data.train_files", [] if unused else data.train_files), ("data.val_files", data.val_files)):
        try:
            stores.append(ExampleStore(_rows_of(patterns, key, data, tokenizer), data, needs_truth))
            if patterns and not len(stores[-1]):
                problems.append(f"{key}: there are no rows in {', '.join(patterns)}.")
        except UserError as error:
            problems += error.problems
    if problems:
        raise UserError(*dict.fromkeys(problems))
    training, validation = stores
    training_rows, validation_rows = np.arange(len(training)), np.arange(len(validation))
    if data.val_fraction:
        held_out = max(1, round(data.val_fraction * len(training)))
        order = np.random.default_rng(data.seed or 0).permutation(len(training))
        validation, validation_rows, training_rows = training, np.sort(order[:held_out]), np.sort(order[held_out:])
    return (
        PromptSet("train", training, training_rows, data, tokenizer),
        PromptSet("val", validation, validation_rows, data, tokenizer),
    )


def _rows_of(patterns: list[str], key: str, config: DataConfig, tokenizer: Tokenizer) -> Iterator[PlacedRow]:
    if config.custom_cls.path and patterns:
        return custom_rows(patterns, config, tokenizer.backend)
    return itertools.chain.from_iterable(read_rows(file, config.max_row_bytes) for file in find_files(patterns, key))


def _subset(rows: Array, limit: int, config: DataConfig) -> Array:
    if not 0 < limit < len(rows):
        return rows
    return (
        np.sort(np.random.default_rng(config.seed or 0).choice(rows, limit, replace=False))
        if config.shuffle
        else rows[:limit]
    )
