"""Select the rows of a split, and make sure that they fit the length limit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path

import numpy as np

from config.errors import StopError, UserError
from config.schema import Config, DataConfig
from config.schema.environments import Membership
from rollout.batch import Array, Prompt
from rollout.tokenizer import Messages
from trainer.console.bars import bar
from trainer.data.encoding import PromptEncoder, truncate
from trainer.data.examples import Example
from trainer.data.images import StoredImage
from trainer.data.store import ExampleStore

# Without data.filter_overlong_prompts, only this many of the longest rows are measured at the
# start. The others are checked when a step uses them.
MEASURED_AT_START = 20_000
SAMPLED_FOR_MEAN = 500
CHUNK_BYTES = 2**20
# Tokenizing takes hundreds of bytes of memory per character, so longer rows are not tokenized if
# they cannot fit.
HUGE_CHARACTERS = 2**18


class PromptSet:
    """A training or validation split: a sequence of examples that it tokenizes on demand."""

    NOUN, LIMIT = "prompt", "max_prompt_length"
    """What messages call a row, and the key under `data` that limits its length."""

    def __init__(
        self, split: str, store: ExampleStore, rows: Array, encoder: PromptEncoder
    ) -> None:
        self.split = split
        self.membership = Membership()
        """The environment whose rows these are."""
        self.store = store
        self.tokenizer = encoder.tokenizer
        # Each split counts its own prompts that skip the chat template.
        self.encoder = replace(encoder)
        self._config = config = encoder.config
        self.limit: int = getattr(config, self.LIMIT)
        self.all_rows = rows
        """The split's rows in the store, before any is dropped."""
        self._rows = self._chosen = _subset(rows, getattr(config, f"{split}_max_samples"), config)
        chosen = len(self)
        self._lengths, self._notes = self._measure()
        if len(rows):
            subset = (
                f", {chosen:,} chosen by data.{split}_max_samples" if chosen < len(rows) else ""
            )
            self._notes.insert(
                0, f"{len(rows):,} rows read{subset}, {chosen - len(self):,} dropped."
            )

    def __len__(self) -> int:
        return len(self._rows)

    def __getitem__(self, row: int) -> Example:
        return self._clipped(self.store[self._rows[row]])

    def row_in_data(self, row: int) -> int:
        """Return a row's index among all rows of its files, from 0, even if some were dropped."""
        return int(self._rows[row])

    def identities(self, rows: list[int] | slice = slice(None)) -> Array:
        return self.store.identities[self._rows[rows]]

    def data_sets(self, rows: list[int] | slice = slice(None)) -> Array:
        """Return for these rows, or for all, the entry of the list of files that each is from."""
        return np.searchsorted(self.store.data_set_ends, self._rows[rows], side="right")

    def source_names(self, rows: list[int]) -> list[str] | None:
        """Return the names under which these rows' metrics are logged, or None if all share one."""
        if self.membership.name:
            return [self.membership.name] * len(rows)
        if len(self.store.sources) > 1:
            return [self[row].data_source for row in rows]
        if not self._config.train_weights:
            return None
        names = [Path(pattern).name for pattern in self._config.train_files]
        names = names if len(set(names)) == len(names) else self._config.train_files
        return [names[number] for number in self.data_sets(rows)]

    @property
    def has_only_rules(self) -> bool:
        """Whether a reward function, and never a reward model, scores every row."""
        return self.store.styles == {"rule"}

    def encode(self, examples: list[Example]) -> list[list[int]]:
        """Return each example's token ids, truncated if `data.truncation` allows it."""
        encoded = self.encoder.encode(examples)
        for example, ids in zip(examples, encoded, strict=True):
            if len(ids) > self.limit:
                kept = self._kept_positions(example, ids, example.images)
                ids[:] = [ids[position] for position in kept]
        return encoded

    def prompts(self, rows: Mapping[int, int], examples: list[Example]) -> list[Prompt]:
        """Return prompts for generation.

        `rows` maps each group id to its row, and `examples` are those rows.
        """
        encoded = zip(self.encode(examples), self.encoder.image_inputs(examples), strict=True)
        prompts = []
        for group_id, example, (ids, image_inputs) in zip(rows, examples, encoded, strict=True):
            images = self.encoder.with_positions(image_inputs, ids, example.images)
            token_ids = np.array(ids, dtype=np.int32)
            prompts.append(
                Prompt(group_id, token_ids, rows[group_id], images, self.membership.name)
            )
        return prompts

    def first_as_text(self) -> tuple[str, int]:
        """Return the first prompt as the model will see it, and its length in tokens."""
        [first] = self.encode([self[0]])
        return self.tokenizer.backend.decode(first), len(first)

    def sampled_lengths(self) -> Array:
        """Return the token counts of all rows, or of a sample, before any is dropped or cut."""
        if not self._is_large:
            return self._lengths
        if self._config.filter_overlong_prompts:
            return self._count_tokens(self._chosen)
        return self._lengths_of_sample(MEASURED_AT_START)

    @cached_property
    def mean_length(self) -> float:
        """The mean length in tokens, which for a large split is that of a sample."""
        lengths = self._lengths_of_sample(SAMPLED_FOR_MEAN) if self._is_large else self._lengths
        return float(np.minimum(lengths, self.limit).mean())

    @property
    def _is_large(self) -> bool:
        """Whether tokenizing is slow enough to be left out for the rows that are certain to fit."""
        return len(self._chosen) > MEASURED_AT_START

    def _lengths_of_sample(self, size: int) -> Array:
        sample = np.random.default_rng(0).choice(len(self), min(size, len(self)), replace=False)
        return self._count_tokens(self._rows[np.sort(sample)])

    def _count_tokens(self, rows: Array, exact_above: int = 0) -> Array:
        """Return the lengths of these rows of the store.

        One that is at most `exact_above` may be too high.
        """
        sizes = np.asarray(self.store.prompt_bytes)[rows]
        chunks = np.split(rows, np.flatnonzero(np.diff(np.cumsum(sizes + 100) // CHUNK_BYTES)) + 1)
        lengths: list[int] = []
        with bar("tokenizing data") as show:
            for done, chunk in enumerate(chunks):
                show(done / len(chunks))
                examples = list(map(self._clipped, self.store.take(chunk.tolist())))
                bounds = list(map(self._length_if_huge, examples))
                others = [one for one, bound in zip(examples, bounds, strict=True) if not bound]
                counts = iter(self._token_counts(others, exact_above))
                lengths += [bound or next(counts) for bound in bounds]
        return np.array(lengths, int)

    def _length_if_huge(self, example: Example) -> int:
        """Return the fewest tokens that a huge row can have if those are too many, or else 0."""
        sides = example.preference.sides.values() if example.preference else []
        characters = _characters(example.messages) + max(map(_characters, sides), default=0)
        fewest = characters // self.tokenizer.longest_token if characters > HUGE_CHARACTERS else 0
        return fewest if fewest > self.limit else 0

    def _clipped(self, example: Example) -> Example:
        """Cut the middle out of a huge message. Both ends keep more than truncation will."""
        may_be_cut = self._config.truncation != "error" and not example.images
        if not (may_be_cut and self._length_if_huge(example)):
            return example
        kept = 2 * (self.limit + 1) * self.tokenizer.longest_token

        def clipped(messages: Messages) -> Messages:
            return [one | {"content": truncate(one["content"], kept, "middle")} for one in messages]

        if preference := example.preference:
            sides = {sample: clipped(side) for sample, side in preference.sides.items()}
            example = example._replace(preference=preference._replace(sides=sides))
        return example._replace(messages=clipped(example.messages))

    def _token_counts(self, examples: list[Example], exact_above: int) -> list[int]:
        return self.encoder.token_counts(examples, exact_above)

    def _measure(self) -> tuple[Array, list[str]]:
        """Measure the rows, or the longest, and drop, truncate or reject those over the limit.

        Return the token counts from before that, and the notes for the user.
        """
        config, chosen = self._config, len(self._rows)
        sizes = np.asarray(self.store.prompt_bytes)[self._rows]
        count = chosen if config.filter_overlong_prompts else min(chosen, MEASURED_AT_START)
        measured = np.sort(np.argsort(-sizes, kind="stable")[:count])
        limit, noun = self.limit, self.NOUN
        lengths = self._count_tokens(
            self._rows[measured], exact_above=limit if self._is_large else 0
        )
        among = f"{count:,}" if count == chosen else f"the {count:,} longest"
        notes = [
            f"{number:,} of {among} prompts {reason}."
            for reason, number in self.encoder.notes.items()
        ]
        if len(overlong := measured[lengths > limit]):
            first = self[overlong[0]]
            over = f"{len(overlong):,} of {among} {noun}s are over data.{self.LIMIT}={limit}"
            if config.filter_overlong_prompts:
                notes.append(f"{over} and are dropped; the first is {first.location}.")
                self._rows = np.delete(self._rows, overlong)
            elif config.truncation == "error":
                raise UserError(self._overlong_message(len(overlong), first, lengths.max()))
            else:
                notes.append(
                    f"{over} and are cut ({config.truncation}); the first is {first.location}."
                )
                self._check_truncation(self[measured[lengths.argmax()]])
        if chosen and not len(self):
            raise UserError(
                f"Every {self.split} {noun} is over data.{self.LIMIT}={limit}: the shortest has "
                f"{lengths.min()} tokens. Raise it."
            )
        return lengths, notes

    def _check_truncation(self, example: Example) -> None:
        """Raise now, and not in the middle of the run, if this example cannot be truncated."""
        self.encode([example])

    def _kept_positions(
        self, example: Example, ids: list[int], images: Sequence[StoredImage]
    ) -> list[int]:
        """Return the positions in overlong `ids` that truncation keeps. It never cuts an image."""
        if self._config.truncation == "error":
            raise StopError(self._overlong_message(1, example, len(ids)))
        processing = self.encoder.images
        in_images = processing.image_span_positions(ids, images) if processing and images else set()
        if len(in_images) >= self.limit:
            raise StopError(
                f"{example.location}: its images alone take {len(in_images)} tokens, and "
                f"{self.limit} are allowed. Lower data.max_pixels, raise the limit, or set "
                "data.filter_overlong_prompts=true."
            )
        in_text = [index for index in range(len(ids)) if index not in in_images]
        kept_text = truncate(in_text, self.limit - len(in_images), self._config.truncation)
        return sorted([*in_images, *kept_text])

    def _overlong_message(self, count: int, first: Example, longest: int) -> str:
        column = f", column {self._config.prompt_key}" if self.NOUN == "prompt" else ""
        return (
            f"{first.location}{column}: {count:,} {self.split} {self.NOUN}(s), this one first, "
            f"exceed the {self.limit} tokens of data.{self.LIMIT}, with up to {longest}. Raise it, "
            "drop them with data.filter_overlong_prompts=true, or cut them with "
            "data.truncation=left."
        )

    def summary(self) -> list[str]:
        """Return the lines that tell the user how many rows were read, dropped or truncated."""
        return [f"{self.split}: {note}" for note in self._notes]


def _characters(messages: Messages) -> int:
    return sum(len(str(value)) for message in messages for value in message.values())


def _subset(rows: Array, limit: int, config: DataConfig) -> Array:
    if not 0 < limit < len(rows):
        return rows
    if not config.shuffle:
        return rows[:limit]
    return np.sort(np.random.default_rng(config.seed or 0).choice(rows, limit, replace=False))


def has_images(config: Config, prompt_sets: Iterable[PromptSet]) -> bool:
    """Return whether the model will see images, from the data or from an agent."""
    rollouts = (own.rollout for own in config.by_environment.values())
    from_agents = any(rollout.has_agents and rollout.agent.images for rollout in rollouts)
    return from_agents or any(prompts.store.has_images for prompts in prompt_sets)
