"""A split of preference rows: check each before the run, and give batches of them."""

import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from typing import Any

import numpy as np

from config.errors import raise_problems
from rollout.batch import Array, Batch, Prompt, row_id
from tandem_internal.machine import usable_cores
from trainer.console.bars import bar
from trainer.data.demonstrations import marked_text
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example
from trainer.data.implicit_prompts import BadPairError
from trainer.data.pair_tokens import PairEncoder, PairTokens, Reply
from trainer.data.preference_layouts import CHOSEN, REJECTED
from trainer.data.prompts import PromptSet
from trainer.data.store import BAD_ROWS_SHOWN, ExampleStore

SCORE_TOKEN = 0
"""The token that follows a conversation, and carries a reward model's score of it."""
ROWS_AT_ONCE = 256
ODDITIES = {
    "ends_in_space": (
        "are text whose prompt ends in a space. Most tokenizers join it to the reply's first word, "
        "so leave it out when you prompt the trained model"
    ),
    "repeats_prompt": (
        "are text whose sides start with the prompt again, so the model sees it twice. If they "
        "are meant to hold it, remove the prompt's column"
    ),
}
"""The notes on rows that are trained as they are written, but may be written by mistake."""
ROW_FACTS = np.dtype(
    [("longest", int), ("total", int), ("has_side", bool, 2), ("is_text", bool)]
    + [("variables_hash", int)]
    + [(name, bool) for name in ODDITIES]
)


class PreferenceSet(PromptSet):
    """A training or validation split whose examples are pairs, or KTO's labelled rows."""

    NOUN, LIMIT = "example", "max_length"
    FOR_REWARD_MODEL = False

    def __init__(
        self, split: str, store: ExampleStore, rows: Array, encoder: PromptEncoder
    ) -> None:
        self._facts = np.zeros(len(store), ROW_FACTS)
        """What measuring has found out about each row of the store."""
        super().__init__(split, store, rows, encoder)

    def batch(self, rows: list[int]) -> Batch:
        """Return these rows as a batch, with one group for each, numbered from 0.

        The chosen side or a good reply is sample 0, and the rejected side or a bad reply sample 1.
        """
        prompts, ids, margins = {}, [], []
        sides: list[list[Reply]] = []
        for group, row in enumerate(rows):
            example = self[row]
            assert example.preference
            tokens = self._tokens(example)
            prompts[group] = Prompt(group, np.array(tokens.prompt, dtype=np.int32), row)
            ids += [row_id(group, sample) for sample in tokens.sides]
            margins += [example.preference.margin] * len(tokens.sides)
            sides += map(self._as_trained, tokens.sides.values())
        return _batch_of(sides).with_columns(
            prompts=prompts, ids=np.array(ids, dtype=np.int64), extras={"margin": np.array(margins)}
        )

    def label_counts(self) -> tuple[int, int]:
        """Return the numbers of good and of bad replies. A pair has one of each."""
        counts = self._facts["has_side"][self._rows].sum(axis=0)
        return int(counts[CHOSEN]), int(counts[REJECTED])

    @property
    def is_plain_text(self) -> bool:
        """Whether no row gets the chat template."""
        return bool(self._facts["is_text"][self._rows].all())

    @cached_property
    def mean_length(self) -> float:
        """The mean number of tokens of an example, with its prompt once."""
        return float(self._facts["total"][self._rows].mean())

    def sampled_lengths(self) -> Array:
        return self._lengths

    def first_as_text(self) -> tuple[str, int]:
        """Return the first example's sides, with trained tokens in double brackets."""
        tokens = self._tokens(self[0])
        names = ("chosen", "rejected") if len(tokens.sides) == 2 else ("good", "bad")
        untrained = [False] * len(tokens.prompt)
        texts = [
            f"{names[sample]}:\n"
            + marked_text(self.tokenizer, tokens.prompt + ids, untrained + mask)
            for sample, side in tokens.sides.items()
            for ids, mask in side
        ]
        return "\n\n".join(texts), tokens.total

    @cached_property
    def _pair_encoder(self) -> PairEncoder:
        return PairEncoder(self.encoder, self.FOR_REWARD_MODEL)

    def _as_trained(self, side: list[Reply]) -> list[Reply]:
        return side

    def _tokens(self, example: Example) -> PairTokens:
        return self._pair_encoder.encode(example).cut(self.limit, self._config.truncation)

    def _measure(self) -> tuple[Array, list[str]]:
        """Tokenize every row, and drop or refuse those that are bad or too long."""
        config, chosen = self._config, self._rows
        faults = self._examine_all()
        lengths = self._facts["longest"][chosen]
        is_bad = np.isin(chosen, list(faults))
        is_overlong = (lengths > self.limit) & ~is_bad
        self._rows = chosen[~(is_bad | (is_overlong & config.filter_overlong_prompts))]
        problems = []
        if faults and not (config.filter_bad_pairs and len(self)):
            problems += self._refusal(faults, len(chosen))
        notes = self._dropped_notes(faults, len(chosen)) + self._form_notes()
        if is_overlong.any():
            first = self.store[chosen[is_overlong][0]]
            count = int(is_overlong.sum())
            over = f"{count:,} of {len(chosen):,} examples are over data.max_length={self.limit}"
            if config.filter_overlong_prompts and not len(self):
                problems.append(f"{self.split}: {over}, and none is left. Raise it.")
            elif config.filter_overlong_prompts:
                notes.append(f"{over} and are dropped; the first is {first.location}.")
            elif config.truncation == "error":
                problems.append(self._overlong_message(count, first, lengths.max()))
            else:
                notes.append(
                    f"{over} and are cut ({config.truncation}); the first is {first.location}."
                )
        raise_problems(problems)
        return lengths[lengths > 0], notes

    def _examine_all(self) -> dict[int, BadPairError]:
        """Record the facts of every row, and return what is wrong with the bad ones."""
        faults = {}
        # Most of the time goes to the tokenizer, which lets other threads run.
        with bar("tokenizing data") as show, ThreadPoolExecutor(min(usable_cores(), 8)) as threads:
            for start in range(0, len(self), ROWS_AT_ONCE):
                show(start / len(self))
                rows = self._rows[start : start + ROWS_AT_ONCE].tolist()
                examined = [threads.submit(self._facts_of, one) for one in self.store.take(rows)]
                for row, facts in zip(rows, examined, strict=True):
                    try:
                        self._facts[row] = facts.result()
                    except BadPairError as error:
                        faults[row] = BadPairError(error.fault, error.detail)  # It has no frames.
        return faults

    def _facts_of(self, example: Example) -> tuple[Any, ...]:
        """Return a row's `ROW_FACTS`, or raise if it is a bad pair."""
        config, example = self._config, self._clipped(example)
        assert example.preference
        if example.preference.fault:
            raise BadPairError(*example.preference.fault)
        may_be_cut = config.truncation != "error" and not config.filter_overlong_prompts
        if not may_be_cut and (fewest := self._length_if_huge(example)):
            return fewest, fewest, False, False, 0, False, False
        tokens = self._pair_encoder.encode(example)
        longest = tokens.longest
        _check(tokens, "the chat template or the tokenizer")
        if longest > self.limit and may_be_cut:
            tokens = tokens.cut(self.limit, config.truncation)
            _check(tokens, f"truncation to data.max_length={self.limit}")
        has_side = [sample in tokens.sides for sample in (CHOSEN, REJECTED)]
        variables_hash = hash(json.dumps(example.extra_info, sort_keys=True, default=str))
        return longest, tokens.total, has_side, example.is_text, variables_hash, *_oddities(example)

    def _refusal(self, faults: dict[int, BadPairError], among: int) -> list[str]:
        shown = list(faults.items())[: 2 * BAD_ROWS_SHOWN]
        lines = [f"{self.store[row].location}: {error}." for row, error in shown]
        counts = Counter(error.fault for error in faults.values())
        kinds = "; ".join(f"{fault}: {count:,}" for fault, count in counts.items())
        cure = "Mend them, or drop them with data.filter_bad_pairs=true."
        if self._config.filter_bad_pairs or len(faults) == among:
            cure = "No other is left, so mend them."
        total = f"{len(faults):,} of {among:,} {self.split} examples cannot be trained on"
        return [*lines, f"{total} ({kinds}). {cure}"]

    def _dropped_notes(self, faults: dict[int, BadPairError], among: int) -> list[str]:
        rows_by_fault: dict[str, list[int]] = {}
        for row, error in faults.items():
            rows_by_fault.setdefault(error.fault, []).append(row)
        return [
            f"{len(rows):,} of {among:,} examples are dropped, since {fault}; the first is "
            f"{self.store[rows[0]].location}."
            for fault, rows in rows_by_fault.items()
        ]

    def _form_notes(self) -> list[str]:
        """Return the notes on how rows were tokenized, where that may be a surprise."""
        facts = self._facts[self._rows]
        notes = [
            f"{facts[name].sum():,} of {len(self):,} examples {note}."
            for name, note in ODDITIES.items()
            if facts[name].any()
        ]
        plain = facts["is_text"].sum()
        has_template = bool(self.tokenizer.backend.chat_template)
        if plain and has_template and self._config.apply_chat_template is None:
            notes.append(
                f"{plain:,} of {len(self):,} examples are text, and do not get the model's chat "
                "template. To make them a user's message and its reply, set "
                "data.apply_chat_template=true."
            )
        return notes


class RewardPairSet(PreferenceSet):
    """A split for a reward model, which gives one score after each whole conversation."""

    FOR_REWARD_MODEL = True

    def shared_variables(self) -> dict[str, Any]:
        """Return the chat template's variables, with those of the rows if all have the same."""
        of_rows = {} if self._rows_differ_in_variables() else self[0].extra_info
        return self._config.apply_chat_template_kwargs | of_rows

    def _rows_differ_in_variables(self) -> bool:
        return len(np.unique(self._facts["variables_hash"][self._rows])) > 1

    def _form_notes(self) -> list[str]:
        notes = super()._form_notes()
        if self._rows_differ_in_variables():
            notes.append(
                "The examples differ in their tools or other variables of the chat template, which "
                "RL does not show a reward model. If scores depend on them, write them into the "
                "messages."
            )
        return notes

    def _as_trained(self, side: list[Reply]) -> list[Reply]:
        [(token_ids, mask)] = side
        return [Reply([*token_ids, SCORE_TOKEN], [False] * len(mask) + [True])]


def _check(tokens: PairTokens, cause: str) -> None:
    """Raise if there is nothing to learn from these tokens. `cause` is what has made them."""
    sides = list(tokens.sides.values())
    if not tokens.prompt:
        raise BadPairError(f"{cause} leaves the prompt without a token of its own")
    if not all(any(any(reply.mask) for reply in side) for side in sides):
        raise BadPairError(f"{cause} leaves a side without a token to train on")
    if len(sides) == 2 and sides[0] == sides[1]:
        raise BadPairError(f"{cause} makes the sides equal")


def _oddities(example: Example) -> tuple[bool, bool]:
    """Return whether a row has each of the `ODDITIES`."""
    if not (example.is_text and example.preference):
        return False, False
    prompt, sides = example.messages[-1]["content"], example.preference.sides.values()
    return prompt.endswith(" "), all(side[0]["content"].startswith(prompt) for side in sides)


def _batch_of(sides: list[list[Reply]]) -> Batch:
    """Return a row for each side. Its later replies are branches that start from the prompt."""
    rows, mask, forks = [], [], []
    for side in sides:
        token_ids: list[int] = []
        for reply in side:
            forks += [len(token_ids)] + [0] * (len(reply.mask) - 1)
            token_ids += reply.token_ids
            mask += reply.mask
        rows.append(((), token_ids))
    batch = Batch.of_rows(rows).with_columns(mask=np.array(mask, dtype=bool))
    if not any(forks):
        return batch
    return batch.with_columns(forks=np.array(forks, np.int32), restarts=np.zeros(len(mask), bool))
