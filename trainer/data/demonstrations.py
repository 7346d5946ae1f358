"""SFT's rows: pairs of prompt and response, or conversations."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np

from config.schema import Config
from reward.scorers import DEFAULT_SOURCE
from rollout.batch import Batch, shared_length
from trainer.data.examples import BadRowError, Example, Row, column_of, parse_stored, read_images, read_messages
from trainer.data.prompt_template import with_prompt_template
from trainer.data.prompts import PromptSet
from trainer.data.turns import TrainedSpan, TurnEncoder


def read_demonstration(place: str, row: Row, config: Config, sees: bool) -> Example:
    data = config.data
    if row.get(data.messages_key) is not None if data.use_messages is None else data.use_messages:
        column = data.messages_key
        messages = read_messages(prompt := column_of(row, column, "data.messages_key"), column)
    else:
        column, response = data.response_key, _field(row, data.response_key, data.response_dict_keys, "response")
        if isinstance(response, dict):
            raise BadRowError(column, f"it is a struct. Name one of {', '.join(response)} in data.response_dict_keys.")
        is_text = isinstance(response, str | int | float) and response == response  # pandas fills gaps with NaN.
        reply = [{"role": "assistant", "content": str(response)}] if is_text else read_messages(response, column)
        prompt = _field(row, data.prompt_key, data.prompt_dict_keys, "prompt")
        messages = [*read_messages(with_prompt_template(prompt, data.format_prompt), data.prompt_key), *reply]
    turns = [message for message in messages if message["role"] == "assistant"]
    if not any(turn["content"].strip() or turn.get("tool_calls") for turn in turns):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        cause = "the response is empty" if turns else f"there is no assistant turn, only {roles:.100}"
        raise BadRowError(column, f"{cause}, so there is nothing to learn. Fill it in, or remove the row.")
    if messages[0]["role"] == "assistant":
        raise BadRowError(column, "it starts with an assistant turn. Put a system or user message first.")
    variables = {"tools": _plain(row.get(data.tools_key), data.tools_key) or None}
    if (thinks := row.get(data.enable_thinking_key)) in (True, False):
        variables["enable_thinking"] = bool(thinks)
    messages = [_with_plain_calls(message, column) for message in messages]
    images = read_images(place, row, prompt, messages, config, sees)
    return Example(
        place, messages, DEFAULT_SOURCE, None, {k: v for k, v in variables.items() if v is not None}, "none", images
    )


def _field(row: Row, column: str, path: list[str], name: str) -> Any:
    value = column_of(row, column, f"data.{name}_key")
    for field in path:
        value = parse_stored(value, column) if isinstance(value, str) else value
        if not isinstance(value, dict) or field not in value:
            raise BadRowError(column, f"it has no field {field}; see data.{name}_dict_keys.")
        value = value[field]
    return value


def _plain(value: Any, column: str) -> Any:
    """Read from JSON text, and without the nulls that Parquet gives each struct for the fields of all others."""

    def without_nulls(item: Any) -> Any:
        if isinstance(item, dict):
            return {name: without_nulls(inner) for name, inner in item.items() if inner is not None}
        return list(map(without_nulls, item)) if isinstance(item, list) else item

    if isinstance(value, str):
        return parse_stored(value, column) if value.strip() else None
    return without_nulls(value) if value == value else None


def _with_plain_calls(message: dict[str, Any], column: str) -> dict[str, Any]:
    """OpenAI's form has the arguments as JSON text, which templates would quote a second time."""
    if not (calls := _plain(message.get("tool_calls"), column)):
        return {name: value for name, value in message.items() if name != "tool_calls"}
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BadRowError(column, f"tool_calls must be a list of calls, not {calls!r:.60}.")
    for function in (call.get("function", call) for call in calls):
        if isinstance(function, dict) and isinstance(function.get("arguments"), str):
            function["arguments"] = _plain(function["arguments"], column) or {}
    return message | {"tool_calls": calls}


class DemonstrationSet(PromptSet):
    NOUN, LIMIT = "example", "max_length"

    @cached_property
    def _turns(self) -> TurnEncoder:
        return TurnEncoder(self.encoder)

    def batch(self, rows: list[int]) -> Batch:
        """What passages start with alike is their prompt, and is computed once: mostly the system message."""
        examples = [self[row] for row in rows]
        by_example = list(map(self._passages, examples))
        everyones = _shared_context([passage for own in by_example for passage in own])
        passages = [passage for own in by_example for passage in own]
        cuts = [max(everyones, _shared_context(own) * (len(own) > 1), 1) for own in by_example for _ in own]
        image_inputs = [
            self.encoder.placed(found, passage.token_ids, passage.images)
            for own, found in zip(by_example, self.encoder.image_inputs(examples), strict=True)
            for passage in own
        ]
        pairs = [
            (passage.token_ids[:cut], passage.token_ids[cut:]) for passage, cut in zip(passages, cuts, strict=True)
        ]
        mask = [is_trained for passage, cut in zip(passages, cuts, strict=True) for is_trained in passage.mask[cut:]]
        return Batch.of_rows(pairs, image_inputs).with_columns(mask=np.array(mask, dtype=bool))

    def first_as_text(self) -> tuple[str, int]:
        """The trained tokens stand between double brackets."""
        passages, text = self._passages(self[0]), ""
        for passage in passages:
            edges = [0, *np.flatnonzero(np.diff(passage.mask)) + 1, len(passage.mask)]
            for start, end in itertools.pairwise(edges):
                piece = self.tokenizer.backend.decode(passage.token_ids[start:end])
                text += f"[[{piece}]]" if passage.mask[start] else piece
            text += "\n\n"
        return text.removesuffix("\n\n"), sum(len(passage.mask) for passage in passages)

    def _passages(self, example: Example) -> list[TrainedSpan]:
        passages = []
        for ids, mask, images in self._turns.passages(example):
            self._refuse_overlong(example, len(ids))
            kept = self.encoder.kept_places(ids, images, self.limit, example.place)
            passages.append(TrainedSpan([ids[index] for index in kept], [mask[index] for index in kept], images))
        return passages

    def _try_cutting(self, example: Example) -> None:
        self._passages(example)

    def _token_counts(self, examples: list[Example]) -> list[int]:
        return [max(len(passage.mask) for passage in self._turns.passages(example)) for example in examples]


def _shared_context(passages: list[TrainedSpan]) -> int:
    untrained = min([*passage.mask, True].index(True) for passage in passages)
    return min(shared_length([passage.token_ids for passage in passages]), untrained)
