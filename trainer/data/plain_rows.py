"""Find, column by column, the rows of a block that are certain to be good examples for RL.

This never refuses a row. A row that it cannot vouch for is parsed at once, so every error comes
from the one parser.
"""

import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from config.schema import Config
from reward.scorers import DEFAULT_SOURCE
from rollout.batch import Array
from trainer.data.blocks import CONVERSION_ERRORS, Block, Origin, python_values, readable
from trainer.data.column_json import (
    fields_of,
    is_list,
    is_text,
    joined,
    joined_lists,
    json_lists,
    json_object,
    json_of,
    offsets_of,
)
from trainer.data.headers import Headers
from trainer.data.identity import IDENTITY, identities_of
from trainer.data.images import PLACEHOLDER
from trainer.data.routing import agent_problem, style_problem, uses_reward_model
from trainer.data.rows import LocatedRow
from trainer.data.template_fit import TemplateFit

Columns = dict[str, pa.Array]
PLAIN_ROLES = ("system", "user", "assistant", "tool")
# These patterns are in Arrow's syntax. The first matches exactly what `str.strip` keeps.
NOT_BLANK = r"[^\t-\r\x1c-\x20\x85\p{Z}]"
MAY_HOLD_MESSAGES = r"^[^!-~]*\[[^!-~]*\{"
MISSING_TRUTHS = ("null", "NaN")
# The limit on a row's size is one on its pickle, which stays below this multiple of its JSON and
# its file's name.
PICKLE_GROWTH, PICKLE_OVERHEAD = 16, 4096


class _UnusualError(Exception):
    """The types of a block's columns leave no row that could be vouched for."""


@dataclass(frozen=True)
class PlainRows:
    """The rows of a block that need not be parsed yet, and what the store must know of each."""

    origin: Origin
    columns: pa.RecordBatch
    numbers: Array
    identities: Array
    prompt_bytes: Array
    others: Iterator[tuple[int, LocatedRow]]
    """The block's other rows, each after the number of plain rows that stand before it."""


class _Chats(NamedTuple):
    """The messages of all rows, one after the other."""

    fields: Columns
    """The roles and the contents, in the order that the file has them."""
    offsets: Array

    def sums(self, per_message: Array) -> Array:
        return np.diff(np.concatenate([[0], np.cumsum(per_message, dtype=np.int64)])[self.offsets])


class _Scoring(NamedTuple):
    """What `read_example` makes of the columns beside the prompt."""

    sources: pa.Array
    truths: pa.Array
    """The JSON of each ground truth."""
    extra_info: Columns
    is_good: Array
    kinds: Array
    """A number that two rows share only if they have the same data source and style."""


class PlainRowCheck:
    """A check with Arrow of what `read_example`, `TemplateFit` and `identity_of` do to a row."""

    def __init__(self, config: Config, fit: TemplateFit, accepts_images: bool) -> None:
        self._config = config
        self._data = config.data
        self._fit = fit
        self._accepts_images = accepts_images
        self._headers = Headers(config.data)

    def plain_rows(self, block: Block) -> PlainRows | None:
        """Return the block divided into plain rows and others, or None if it has no plain one."""
        with suppress(_UnusualError, *CONVERSION_ERRORS):
            return self._divided(block, self._convertible(pa.concat_batches(block.batches)))
        return None

    def _divided(self, block: Block, batch: pa.RecordBatch) -> PlainRows:
        origin, count = block.origin, len(batch)
        columns = {
            name: pa.repeat(pa.scalar(value, pa.string()), count)
            for name, value in origin.constants.items()
        }
        columns |= dict(zip(batch.schema.names, batch.columns, strict=True))
        columns = self._headers.renamed(columns)
        chats, is_plain = self._chats(columns)
        is_plain &= self._has_only_text(columns, count)
        _require(is_plain.any())
        scoring = self._scoring(columns, count)
        contents = _contents(chats, scoring)
        name_bytes = len(os.fsencode(origin.file)) + len(self._data.answer_key or "")
        pickle_bytes = PICKLE_GROWTH * (_lengths(contents) + name_bytes) + PICKLE_OVERHEAD
        is_plain &= scoring.is_good & (pickle_bytes <= self._data.max_row_bytes)
        # The store learns of the data sources and styles from parsed rows, so the first of each
        # kind is parsed.
        candidates = np.flatnonzero(is_plain)
        is_plain[candidates[np.unique(scoring.kinds[candidates], return_index=True)[1]]] = False
        identities = np.frombuffer(identities_of(_bytes(_asked(chats)), _bytes(contents)), IDENTITY)
        numbers = block.rows_before + 1 + np.arange(count)
        other_columns = list(map(python_values, batch.filter(~is_plain).columns))
        others = origin.rows(batch.schema.names, other_columns, numbers[~is_plain].tolist())
        return PlainRows(
            origin,
            batch.filter(is_plain),
            numbers[is_plain],
            identities[is_plain],
            chats.sums(_lengths(chats.fields["content"]))[is_plain],
            zip(np.cumsum(is_plain)[~is_plain].tolist(), others, strict=True),
        )

    def _convertible(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        """Return the batch in types that Python has, or raise if a value cannot be converted."""
        columns = [readable(column) for column in batch.columns]
        columns = [
            column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
            for column in columns
        ]
        batch = pa.RecordBatch.from_arrays(columns, batch.schema.names)
        _require(_depth(pa.struct(batch.schema)) <= self._data.max_row_depth)
        batch.validate(full=True)  # This finds text that is not UTF-8.
        for column in columns:
            _convert_times(column)
        return batch

    def _chats(self, columns: Columns) -> tuple[_Chats, Array]:
        """Return the messages, and for each row whether the template takes them as they are."""
        _require(self._data.prompt_key in columns)
        prompts = columns[self._data.prompt_key]
        if is_text(prompts.type):
            _require(not self._data.format_prompt)
            fields = {"role": pa.repeat("user", len(prompts)), "content": prompts}
            offsets = np.arange(len(prompts) + 1)
            is_good = ~_mask(pc.match_substring_regex(prompts, MAY_HOLD_MESSAGES))
        else:
            _require(is_list(prompts.type) and pa.types.is_struct(prompts.type.value_type))
            fields, offsets = fields_of(prompts.flatten()), offsets_of(prompts)
            is_good = np.ones(offsets[-1], bool)
        texts = {name: column for name, column in fields.items() if name in ("role", "content")}
        _require(len(texts) == 2 and all(is_text(column.type) for column in texts.values()))
        chats = _Chats(
            {name: column.cast(pa.string()).fill_null("") for name, column in texts.items()},
            offsets,
        )
        roles, contents = chats.fields["role"], chats.fields["content"]
        is_good &= _is_in(roles, PLAIN_ROLES) & _mask(pc.match_substring_regex(contents, NOT_BLANK))
        for name in fields.keys() - texts.keys():
            is_good &= _mask(fields[name].is_null())
        if self._accepts_images:
            is_good &= ~_mask(pc.match_substring(contents, PLACEHOLDER))
        is_plain = (chats.sums(~is_good) == 0) & (np.diff(offsets) > 0)
        shapes = joined_lists(roles, offsets, " ")
        kept = [
            shape
            for shape in shapes.filter(is_plain).unique().to_pylist()
            if self._fit.keeps(shape.split())
        ]
        return chats, is_plain & _is_in(shapes, tuple(kept))

    def _has_only_text(self, columns: Columns, count: int) -> Array:
        """Return for each row whether it has no image, video, system column or other agent."""
        data, is_plain = self._data, np.ones(count, bool)
        for name in columns.keys() & {data.image_key, data.video_key, data.system_key or ""}:
            is_plain &= _is_empty(columns[name])
        if data.agent_name_key and data.agent_name_key in columns:
            agents = columns[data.agent_name_key]
            is_plain &= ~_each(agents, lambda name: agent_problem(name, self._config.rollout))
        return is_plain

    def _scoring(self, columns: Columns, count: int) -> _Scoring:
        config, data, nulls = self._config, self._data, pa.nulls(count)
        read_already = (data.prompt_key, data.image_key, data.video_key)
        others = {name: column for name, column in columns.items() if name not in read_already}
        reward_model = _fields(others.get("reward_model", nulls))
        others.pop(data.answer_key or "reward_model", None)
        _require(not data.answer_key or data.answer_key in columns)
        answers = (
            columns[data.answer_key] if data.answer_key else reward_model.get("ground_truth", nulls)
        )
        truths = joined(json_of(answers))
        lacks_truth = _is_in(truths, MISSING_TRUTHS)
        if is_text(answers.type):
            lacks_truth |= ~_mask(pc.match_substring_regex(answers, NOT_BLANK))
        styles = reward_model.get(data.reward_style_key, nulls) if data.reward_style_key else nulls
        by_model = _each(styles, lambda style: uses_reward_model(style, config.reward))
        is_good = ~lacks_truth | by_model | config.has_own_judge
        is_good &= ~_each(styles, lambda style: style_problem(style, config.reward))

        sources = others.pop(data.reward_fn_key, nulls)
        kind = sources.type
        _require(is_text(kind) or pa.types.is_integer(kind) or pa.types.is_null(kind))
        sources = sources.cast(pa.string()).fill_null(DEFAULT_SOURCE)
        kinds = 4 * sources.dictionary_encode().indices.to_numpy() + 2 * by_model + lacks_truth

        stored_info = others.pop("extra_info", nulls)
        if fields := _fields(stored_info):
            # A null has none of the fields, so its JSON differs.
            is_good &= _mask(stored_info.is_valid())
        extra_info = others | fields
        selections = extra_info.get("tool_selection", nulls)
        if config.rollout.has_tools and not is_list(selections.type):
            is_good &= _is_empty(selections)
        return _Scoring(sources, truths, extra_info, is_good, kinds)


def _each(column: pa.Array, test: Callable[[Any], object]) -> Array:
    """Return the outcome of a test for each value of a column that has few distinct ones."""
    if pa.types.is_null(column.type):
        return np.full(len(column), bool(test(None)))
    encoded = column.dictionary_encode(null_encoding="encode")
    outcomes = [bool(test(value)) for value in python_values(encoded.dictionary)]
    return np.array(outcomes, bool)[encoded.indices.to_numpy()]


def _require(condition: object) -> None:
    if not condition:
        raise _UnusualError


def _depth(kind: pa.DataType) -> int:
    """Return how deeply a value of this type can be nested.

    Raise for a type that the checks are not made for.
    """
    types = pa.types
    if types.is_struct(kind):
        _require(0 < len(set(kind.names)) == kind.num_fields)
        return 1 + max(_depth(field.type) for field in kind)
    if is_list(kind):
        return 1 + _depth(kind.value_type)
    is_bytes = types.is_binary(kind) or types.is_large_binary(kind)
    is_scalar = types.is_primitive(kind) or types.is_null(kind) or types.is_decimal(kind)
    _require(is_text(kind) or is_bytes or is_scalar)
    return 0


def _convert_times(column: pa.Array) -> None:
    """Raise if a column holds a date or a time that Python cannot."""
    if pa.types.is_struct(column.type):
        for field in column.flatten():
            _convert_times(field)
    elif is_list(column.type):
        _convert_times(column.flatten())
    elif pa.types.is_temporal(column.type):
        python_values(column)


def _contents(chats: _Chats, scoring: _Scoring) -> pa.Array:
    """Return the JSON of each row from which the second half of its identity is made."""
    messages = json_lists(json_object(chats.fields), chats.offsets)
    sources = json_of(scoring.sources)
    extra_info = json_object(scoring.extra_info)
    return joined(["[", *messages, ", ", *sources, ", ", scoring.truths, ", ", *extra_info, "]"])


def _asked(chats: _Chats) -> pa.Array:
    """Return the text of each row from which the first half of its identity is made."""
    is_asked = ~_is_in(chats.fields["role"], ("assistant",))
    contents = (
        chats.fields["content"] if is_asked.all() else chats.fields["content"].filter(is_asked)
    )
    return joined_lists(contents, np.concatenate([[0], np.cumsum(chats.sums(is_asked))]), "\0")


def _fields(column: pa.Array) -> Columns:
    if column.null_count == len(column):
        return {}
    _require(pa.types.is_struct(column.type))
    return fields_of(column)


def _is_empty(column: pa.Array) -> Array:
    if is_list(column.type):
        return np.diff(offsets_of(column)) == 0
    return _lengths(column) == 0 if is_text(column.type) else _mask(column.is_null())


def _is_in(texts: pa.Array, values: tuple[str, ...]) -> Array:
    return _mask(pc.is_in(texts, pa.array(values, texts.type)))


def _lengths(texts: pa.Array) -> Array:
    return pc.binary_length(texts).fill_null(0).to_numpy().astype(np.int64)


def _mask(flags: pa.Array) -> Array:
    return flags.fill_null(False).to_numpy(zero_copy_only=False, writable=True)


def _bytes(texts: pa.Array) -> Array:
    return texts.cast(pa.binary()).to_numpy(zero_copy_only=False)
