"""Find the prompt and the sides of a preference row, under the names that data sets give them."""

import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from config.schema import Config, DataConfig
from rollout.tokenizer import Messages
from trainer.data.demonstrations import nested_field
from trainer.data.messages import holds_messages, is_image, read_message
from trainer.data.rows import BadRowError, Row, column_of, parse_stored
from trainer.data.sft_layouts import ASSISTANT, alpaca_prompt, as_text, from_sharegpt

CHOSEN, REJECTED = 0, 1
"""The sample numbers of a pair's sides. A good row counts as chosen, and a bad one as rejected."""
CHAT_PROMPTS = ("conversations", "instruction", "question")
"""The columns of ShareGPT, Alpaca and Orca. Their text is a user's message."""
OTHER_PROMPTS = (*CHAT_PROMPTS, "input", "query")
OTHER_COMPLETIONS = ("output", "response", "conversations")
OTHER_LABELS = ("kto_tag",)
ASSISTANTS_TURN = re.compile(rf"""["'](role|from)["']\s*:\s*["']({ASSISTANT})["']""", re.IGNORECASE)
ONLY_TEXT = "Tandem learns preferences only from text, and not from images or video. Remove them."
LABELS = {"true": CHOSEN, "1": CHOSEN, "1.0": CHOSEN}
LABELS |= {"false": REJECTED, "0": REJECTED, "0.0": REJECTED}


class Cell(NamedTuple):
    """A prompt or a side as its column has it, which is text or messages."""

    column: str
    value: str | Messages


def preference_columns(data: DataConfig) -> list[str]:
    """Return all columns that a preference row may have, beside those of SFT."""
    named = [data.chosen_key, data.rejected_key, data.completion_key, data.messages_key]
    return [
        *named,
        data.label_key,
        data.margin_key,
        *OTHER_PROMPTS,
        *OTHER_COMPLETIONS,
        *OTHER_LABELS,
    ]


def sides_of(row: Row, config: Config) -> dict[int, Cell]:
    """Return the two sides of a pair, or the one of a labelled row, by their sample numbers."""
    data = config.data
    pair = {CHOSEN: data.chosen_key, REJECTED: data.rejected_key}
    label = _column(row, config, "label_key", OTHER_LABELS)
    completion = _column(row, config, "completion_key", [*OTHER_COMPLETIONS, data.messages_key])
    has_pair = not all(is_blank(row.get(column)) for column in pair.values())
    has_pair_columns = any(column in row for column in pair.values())
    has_label = not is_blank(row.get(label or ""))
    # Under KTO, half of a labelled row is enough to ask for its other half.
    looks_labelled = (
        (label or completion) if config.preference.reads_labels else label and completion
    )
    if has_pair or not looks_labelled or (has_pair_columns and not has_label):
        column_of(row, data.chosen_key, "data.chosen_key")
        column_of(row, data.rejected_key, "data.rejected_key")
        return {sample: _side(row, column) for sample, column in pair.items()}
    if not config.preference.reads_labels:
        raise BadRowError(
            label or data.label_key,
            "the row is one reply with a label, and not a pair. Train on such rows with `tandem "
            f"dpo preference.loss=kto`, or give it {data.chosen_key} and {data.rejected_key}.",
        )
    label, completion = label or data.label_key, completion or data.completion_key
    column_of(row, completion, "data.completion_key")
    return {_sample_of(column_of(row, label, "data.label_key"), label): _side(row, completion)}


def prompt_of(row: Row, config: Config, sides: dict[int, Cell]) -> Cell | None:
    """Return the prompt, if the row has a column for it."""
    data = config.data
    taken = {side.column for side in sides.values()}
    # Beside whole conversations, a column with another name need not be their prompt.
    others = () if all(map(is_whole, sides.values())) else (*OTHER_PROMPTS, data.messages_key)
    column = _column(row, config, "prompt_key", [name for name in others if name not in taken])
    if "data.prompt_key" in config.given:
        column_of(row, data.prompt_key, "data.prompt_key")
    if column is None:
        return None
    if column == "instruction" != data.prompt_key and not is_blank(row[column]):
        return Cell(column, alpaca_prompt(row, data.format_prompt))
    value = as_text(nested_field(row, column, data.prompt_dict_keys, "prompt"), column, row)
    if isinstance(value, str) and holds_messages(value):
        value = parse_stored(value, column)
    return Cell(column, value if isinstance(value, str) else _messages(value, column))


def is_whole(side: Cell) -> bool:
    """Return whether a side is a conversation with its own prompt, and not just a reply."""
    if isinstance(side.value, str) or not side.value:
        return False
    return side.value[0]["role"] != "assistant"


def margin_of(row: Row, config: Config) -> float:
    """Return by how much a reward model should score the row's chosen side higher."""
    column = config.data.margin_key
    if "data.margin_key" in config.given:
        column_of(row, column, "data.margin_key")
    if is_blank(value := row.get(column)):
        return 0.0
    try:
        margin = float(str(value))
    except ValueError:
        margin = math.nan
    if not math.isfinite(margin):
        raise BadRowError(column, f"it must be a number, not {value!r:.60}.")
    return margin


def _column(row: Row, config: Config, key: str, others: Sequence[str]) -> str | None:
    """Return the column that `data.<key>` names, or else one of the usual others.

    One that is filled in comes first, since a table of several layouts has the columns of all.
    """
    names = [getattr(config.data, key), *(() if f"data.{key}" in config.given else others)]
    present = [name for name in names if name in row]
    filled = [name for name in present if not is_blank(row[name])]
    return next(iter(filled or present), None)


def _side(row: Row, column: str) -> Cell:
    value = as_text(row[column], column, row)
    if not isinstance(value, str):
        return Cell(column, _messages(value, column))
    # A reply may itself be JSON about roles, so stored messages must have the assistant's.
    if ASSISTANTS_TURN.search(value) and (holds_messages(value) or holds_messages(f"[{value}]")):
        return Cell(column, _messages(parse_stored(value, column), column))
    return Cell(column, value)


def _messages(value: Any, column: str) -> Messages:
    turns = [value] if isinstance(value, dict) else value
    if not isinstance(turns, list):
        raise BadRowError(column, f"it must be text or a list of messages, not {value!r:.60}.")
    contents = (turn.get("content") for turn in turns if isinstance(turn, dict))
    if any(any(map(is_image, content)) for content in contents if isinstance(content, list)):
        raise BadRowError(column, ONLY_TEXT)
    return [read_message(from_sharegpt(turn), column) for turn in turns]


def _sample_of(label: Any, column: str) -> int:
    sample = LABELS.get(str(label).strip().lower())
    if sample is None:
        raise BadRowError(
            column,
            f"it must be true or 1 for a good reply, or false or 0 for a bad one, not "
            f"{label!r:.60}.",
        )
    return sample


def is_blank(value: Any) -> bool:
    """Return whether a cell is a gap in its table."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or value == [] or value != value  # pandas fills gaps with NaN.
