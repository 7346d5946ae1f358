"""Turn a session's rows into a batch, and the scored batch into the session's output."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import numpy as np
import torch

from config.errors import UserError
from rollout.batch import Array, Batch, objects
from rollout.kept_sets import KeptSets
from tandem_internal.session_values import Output, Row
from trainer.session.arrays import number_array, token_array, token_list
from workers.losses.summed import AT_SAMPLER_TOP, SummedLoss

TOP_IDS, TOP_LOG_PROBS = "sampler_top_ids", "sampler_top_log_probs"
COLUMN_OF_OUTPUT = {
    "log_probs": "old_log_probs",
    "entropy": "entropy",
    "listed_log_probs": "listed_log_probs",
    AT_SAMPLER_TOP: "listed_log_probs",
    "top_log_probs": "listed_log_probs",
    "top_ids": "listed_ids",
}
"""The column of a batch in which each of the model's outputs comes back."""


def batch_of_rows(rows: Sequence[Row], vocab_size: int, context_length: int) -> Batch:
    """Check the rows, and return them in their order, with equal prompts as a group.

    Each of their columns is among the `extras`. Those that the model reads are columns too.
    """
    if not isinstance(rows, Sequence) or not rows:
        raise UserError("The call has no list of rows. Pass a list with at least one Row.")
    checked = []
    for number, row in enumerate(rows):
        try:
            checked.append(_checked(row, vocab_size, context_length))
            _require_like_first(checked[-1], checked[0])
        except UserError as error:
            raise UserError(f"Row {number}: {error}") from None
    pairs: list[Any] = [(row.prompt, row.response) for row in checked]
    extras = {name: objects([row.columns[name] for row in checked]) for name in checked[0].columns}
    batch = Batch.of_rows(pairs).with_columns(extras=extras)
    return batch.with_columns(**_read_by_model(batch), **_as_sampled(checked))


def output_columns(batch: Batch, loss: SummedLoss | None, top_k: int = 0) -> dict[str, str]:
    """Return the keywords with which a pass returns all that `output_of` needs."""
    outputs = ["log_probs", *(loss.reads if loss else ())]
    if "targets" in batch.extras:
        outputs.append("listed_log_probs")
    if top_k:
        outputs += ["top_log_probs", "top_ids"]
    columns = {COLUMN_OF_OUTPUT[output]: output for output in outputs}
    if len(columns) < len(outputs):
        raise UserError(
            "top_k cannot be combined with the column targets or with score_centering. Ask for "
            "it in a call of its own."
        )
    return columns


def output_of(scored: Batch, loss: SummedLoss | None, top_k: int = 0) -> Output:
    """Return the result of a pass that was given `output_columns`, with its loss computed here."""
    columns = output_columns(scored, loss, top_k)
    value = None
    if loss:
        outputs = {output: torch.tensor(getattr(scored, name)) for name, output in columns.items()}
        value = float(loss.total(outputs, scored))
    log_probs = scored.old_log_probs
    if (targets := scored.extras.get("targets")) is not None:
        log_probs = scored.listed_log_probs.reshape(-1, *targets[0].shape[1:])
    top = map(scored.split, (scored.listed_ids, scored.listed_log_probs)) if top_k else ()
    return Output(scored.split(log_probs), value, *top)


def _checked(row: Row, vocab_size: int, context_length: int) -> Row:
    """Return a copy of the row that holds only arrays."""
    if not isinstance(row, Row):
        raise UserError(
            f"it is a {type(row).__name__}. Pass Row(prompt, response), or a sample's row()."
        )
    prompt = _tokens("the prompt", row.prompt, vocab_size)
    response = _tokens("the response", row.response, vocab_size)
    if len(prompt) + len(response) > context_length:
        raise UserError(
            f"it has {len(prompt):,} + {len(response):,} tokens, but the context holds "
            f"{context_length:,}. Shorten it, or start the session with a longer context."
        )
    checked = Row(prompt, response)
    checked.columns = {
        name: _column(name, values, len(response), vocab_size)
        for name, values in row.columns.items()
    }
    _check_sampler_top(checked.columns)
    temperature, kept_sets = checked.as_sampled = row.as_sampled
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise UserError(f"its temperature is {temperature!r}. Give a number, 0 or more.")
    if kept_sets and len(kept_sets) != len(response):
        raise UserError(
            f"it was sampled with top-p or top-k as {len(kept_sets)} tokens, but now has "
            f"{len(response)}. Make a new Row for a response that you have changed."
        )
    return checked


def _tokens(name: str, values: Any, vocab_size: int) -> Array:
    if not len(ids := token_list(name, values, vocab_size)):
        raise UserError(f"{name} is empty. Give it at least one token.")
    return ids


def _column(name: str, values: Any, tokens: int, vocab_size: int) -> Array:
    if name in ("log_probs", "entropy"):
        raise UserError(f"{name} is an output of the model. Give the column another name.")
    column = number_array(name, values)
    if column.ndim > 2 or not column.size or (column.ndim and len(column) != tokens):
        raise UserError(
            f"{name} has the shape {column.shape}, but the response has {tokens} token(s). Give "
            "one number, or one for each token."
        )
    if name in ("targets", TOP_IDS):
        if not column.ndim:
            raise UserError(f"{name} is one number. Give ids for each token of the response.")
        return token_array(name, column, vocab_size)
    if name == "mask":
        if column.ndim > 1 or not ((column == 0) | (column == 1)).all():
            raise UserError("mask must be True or False for each token. Use weights to weigh them.")
        return column.astype(bool)
    if column.dtype.kind != "f":
        return column.astype(bool if column.dtype == bool else np.int64)
    if np.isnan(column).any():
        raise UserError(f"{name} has a NaN. Look for a division by zero where it is computed.")
    with np.errstate(over="ignore"):
        return column.astype(np.float32)


def _check_sampler_top(columns: dict[str, Any]) -> None:
    shapes = [columns[name].shape for name in (TOP_IDS, TOP_LOG_PROBS) if name in columns]
    if not shapes:
        return
    if len(shapes) < 2 or shapes[0] != shapes[1] or len(shapes[0]) != 2:
        raise UserError(f"{TOP_IDS} and {TOP_LOG_PROBS} go together. Give both as [tokens, k].")
    if (columns[TOP_LOG_PROBS] > 1e-3).any():
        raise UserError(f"{TOP_LOG_PROBS} is above 0. Give log-probs, padded with minus infinity.")


def _require_like_first(row: Row, first: Row) -> None:
    if differing := sorted(row.columns.keys() ^ first.columns.keys()):
        name = differing[0]
        how = "has, but row 0 lacks," if name in row.columns else "lacks, but row 0 has,"
        raise UserError(
            f"it {how} the column {name}. Give all rows of a call the same columns, or make two "
            "calls."
        )
    own, wanted = (np.shape(one.columns.get("targets", 0)) for one in (row, first))
    if own[1:] != wanted[1:]:
        raise UserError(
            f"targets has the shape {own}, and in row 0 {wanted}. Give each token of a call "
            "equally many."
        )


def _read_by_model(batch: Batch) -> dict[str, Array]:
    """Return the columns of a batch that stand for some of its `extras`."""
    columns, extras = {}, batch.extras
    if "mask" in extras:
        columns["mask"] = batch.per_token("mask").astype(bool)
    if "targets" in extras:
        targets = np.concatenate(extras["targets"].tolist())
        columns["listed_ids"] = targets.reshape(len(batch.mask), -1)
    if TOP_IDS in extras:
        columns[TOP_IDS] = _padded(extras[TOP_IDS], 0).astype(np.int32)
        columns[TOP_LOG_PROBS] = _padded(extras[TOP_LOG_PROBS], -np.inf).astype(np.float32)
    return columns


def _padded(per_row: Array, filler: float) -> Array:
    """Join arrays of [tokens, k] whose k may differ."""
    width = max(own.shape[1] for own in per_row)
    fillers = [np.full((len(own), width - own.shape[1]), filler) for own in per_row]
    return np.concatenate([np.hstack(pair) for pair in zip(per_row, fillers, strict=True)])


def _as_sampled(rows: list[Row]) -> dict[str, Array]:
    """Return the columns for the rows' temperatures and kept sets, if any row needs them."""
    columns = {}
    # The log-probs of a greedy response are those at a temperature of 1.
    temperatures = np.array([row.as_sampled.temperature or 1 for row in rows], np.float64)
    if (temperatures != 1).any():
        columns["temperatures"] = temperatures
    sets = [KeptSets.of(row.as_sampled.kept_sets) for row in rows]
    if any(sets):
        columns["kept_sets"] = objects(sets)
    return columns
