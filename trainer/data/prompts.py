"""Select the rows of a training or validation split, and make sure that they fit the length limit."""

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

# Without data.filter_overlong_prompts, only this many of the longest rows are tokenized at the start. The others are
# checked when a step uses them.
MEASURED_AT_START = 20_000
CHUNK_BYTES = 2**20


@dataclass(frozen=True)
class SplitStats:
    """How many rows of a split were read and chosen, how long they are, and what the user should know about them."""

    read: int
    chosen: int
    """The number of rows left after `data.<split>_max_samples`."""
    lengths: Array
    """The token counts of the measured rows, before any was dropped or truncated."""
    notes: list[str]


class PromptSet:
    """A training or validation split: a sequence of examples that it tokenizes on demand."""

    NOUN, LIMIT = "prompt", "max_prompt_length"
    """What messages call a row, and the key under `data` that limits its length."""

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
        self.stats = self._measure(read=len(rows))

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Example:
        return self.store[self._rows[row]]

    @property
    def has_only_rules(self) -> bool:
        """Whether a reward function, and never a reward model, scores every row."""
        return self.store.styles == {"rule"}

    def encode(self, examples: list[Example]) -> list[list[int]]:
        """Return each example's token ids, truncated to the limit if `data.truncation` allows it."""
        encoded = self.encoder.encode(examples)
        for example, ids in zip(examples, encoded, strict=True):
            if len(ids) > self.limit:
                self._reject_overlong(example, len(ids))
                kept = self.encoder.kept_positions(ids, example.images, self.limit, example.location)
                ids[:] = [ids[position] for position in kept]
        return encoded

    def prompts(self, rows: Mapping[int, int], examples: list[Example]) -> list[Prompt]:
        """Return prompts for generation. `rows` maps each group id to its row, and `examples` are those rows."""
        parts = zip(rows.items(), examples, self.encode(examples), self.encoder.image_inputs(examples), strict=True)
        prompts = []
        for (group_id, row), example, ids, image_inputs in parts:
            images = self.encoder.with_positions(image_inputs, ids, example.images)
            prompts.append(Prompt(group_id, np.array(ids, dtype=np.int32), row, images))
        return prompts

    def first_as_text(self) -> tuple[str, int]:
        """Return the first prompt as the model will see it, and its length in tokens."""
        [first] = self.encode([self[0]])
        return self.tokenizer.backend.decode(first), len(first)

    def sampled_lengths(self) -> Array:
        """Return token counts before dropping or truncation: of all rows if all were measured, else of a sample."""
        if len(self.stats.lengths) == self.stats.chosen:
            return self.stats.lengths
        return self._lengths(np.random.default_rng(0).choice(len(self), MEASURED_AT_START, replace=False))

    @property
    def mean_length(self) -> float:
        """The mean length in tokens. It is too high for a large split, of which only the longest rows were measured."""
        return float(np.minimum(self.stats.lengths, self.limit).mean())

    def _lengths(self, rows: Array) -> Array:
        sizes = np.asarray(self.store.prompt_bytes)[self._rows[rows]]
        chunks = np.split(rows, np.flatnonzero(np.diff(np.cumsum(sizes + 100) // CHUNK_BYTES)) + 1)
        lengths: list[int] = []
        with bar("tokenizing data") as show:
            for done, chunk in enumerate(chunks):
                show(done / len(chunks))
                lengths += self._token_counts([self[row] for row in chunk])
        return np.array(lengths, int)

    def _token_counts(self, examples: list[Example]) -> list[int]:
        return [len(ids) for ids in self.encoder.encode(examples)]

    def _measure(self, read: int) -> SplitStats:
        """Tokenize the rows, or the longest of them, and drop, truncate or reject those over the limit."""
        config, chosen = self._config, len(self._rows)
        sizes = np.asarray(self.store.prompt_bytes)[self._rows]
        count = chosen if config.filter_overlong_prompts else min(chosen, MEASURED_AT_START)
        measured = np.sort(np.argsort(-sizes, kind="stable")[:count])
        lengths = self._lengths(measured)
        limit, noun = self.limit, self.NOUN
        among = f"{count:,}" if count == chosen else f"the {count:,} longest"
        notes = [f"{number:,} of {among} prompts {reason}." for reason, number in self.encoder.untemplated.items()]
        if len(overlong := measured[lengths > limit]):
            first = self[overlong[0]]
            over = f"{len(overlong):,} of {among} {noun}s are over data.{self.LIMIT}={limit}"
            if config.filter_overlong_prompts:
                notes.append(f"{over} and are dropped; the first is {first.location}.")
                self._rows = np.delete(self._rows, overlong)
            elif config.truncation == "error":
                raise UserError(self._overlong_message(len(overlong), first, lengths.max()))
            else:
                notes.append(f"{over} and are cut ({config.truncation}); the first is {first.location}.")
                self._check_truncation(self[measured[lengths.argmax()]])
        if chosen and not len(self):
            raise UserError(
                f"Every {self.split} {noun} is over data.{self.LIMIT}={limit}: the shortest has {lengths.min()} "
                "tokens. Raise it."
            )
        return SplitStats(read, chosen, lengths, notes)

    def _check_truncation(self, example: Example) -> None:
        """Raise now, and not in the middle of the run, if this example cannot be truncated to the limit."""
        self.encode([example])

    def _reject_overlong(self, example: Example, length: int) -> None:
        if length > self.limit and self._config.truncation == "error":
            raise StopError(self._overlong_message(1, example, length))

    def _overlong_message(self, count: int, first: Example, longest: int) -> str:
        column = f", column {self._config.prompt_key}" if self.NOUN == "prompt" else ""
        return (
            f"{first.location}{column}: {count:,} {self.split} {self.NOUN}(s), this one first, exceed the {self.limit} "
            f"tokens of data.{self.LIMIT}, with up to {longest}. Raise it, drop them with "
            "data.filter_overlong_prompts=true, or cut them with data.truncation=left."
        )

    def summary(self) -> Iterator[str]:
        """Yield the lines that tell the user how many rows were read, dropped or truncated."""
        stats = self.stats
        if stats.read:
            subset = f", {stats.chosen:,} chosen by data.{self.split}_max_samples" if stats.chosen < stats.read else ""
            yield f"{self.split}: {stats.read:,} rows read{subset}, {stats.chosen - len(self):,} dropped."
        yield from (f"{self.split}: {note}" for note in stats.notes)


def _subset(rows: Array, limit: int, config: DataConfig) -> Array:
    if not 0 < limit < len(rows):
        return rows
    if not config.shuffle:
        return rows[:limit]
    return np.sort(np.random.default_rng(config.seed or 0).choice(rows, limit, replace=False))
