"""Read and tokenize the rows of SFT: pairs of a prompt and a response, or conversations."""

import itertools
from functools import cached_property
from typing import Any

import numpy as np

from config.schema import Config, DataConfig
from reward.scorers import DEFAULT_SOURCE
from rollout.batch import Batch, shared_length
from rollout.tokenizer import Messages, Tokenizer
from trainer.data.examples import Example, read_images
from trainer.data.marks import check_marks, is_trained, with_marks_of_columns
from trainer.data.messages import read_messages
from trainer.data.prompts import PromptSet
from trainer.data.rows import BadRowError, Row, column_of, parse_stored, structured
from trainer.data.sft_layouts import as_reply, messages_in_known_layout
from trainer.data.turns import TrainedSpan, TurnEncoder


def read_demonstration(location: str, row: Row, config: Config, accepts_images: bool) -> Example:
    """Parse one row of an SFT file.

    Raise `BadRowError` if it is malformed or has nothing to train on.
    """
    data = config.data
    has_messages = row.get(data.messages_key) is not None
    if data.use_messages or (data.use_messages is None and has_messages):
        column = data.messages_key
        prompt = column_of(row, column, "data.messages_key")
        messages = read_messages(prompt, column)
    elif known := _in_known_layout(row, config):
        column, prompt = known
        messages = read_messages(prompt, column)
    else:
        column = data.response_key
        response = nested_field(row, data.response_key, data.response_dict_keys, "response")
        if isinstance(response, dict):
            raise BadRowError(
                column,
                f"it is a struct. Name one of {', '.join(response)} in data.response_dict_keys.",
            )
        prompt = nested_field(row, data.prompt_key, data.prompt_dict_keys, "prompt")
        asked = read_messages(prompt, data.prompt_key, data.format_prompt)
        messages = read_messages([*asked, *as_reply(response, column, row)], column)
    messages = with_marks_of_columns(messages, row)
    check_marks(messages, prompt, column)
    _require_reply(messages, column)
    variables = template_variables(row, data)
    images = read_images(location, row, prompt, messages, config, accepts_images)
    return Example(location, messages, DEFAULT_SOURCE, None, variables, "none", images)


def template_variables(row: Row, data: DataConfig) -> dict[str, Any]:
    """Return the variables of the chat template that a row sets in its columns."""
    variables = {}
    if tools := structured(row.get(data.tools_key), data.tools_key):
        variables["tools"] = tools
    if (enable_thinking := row.get(data.enable_thinking_key)) in (True, False):
        variables["enable_thinking"] = bool(enable_thinking)
    return variables


def _require_reply(messages: Messages, column: str) -> None:
    """Raise unless the messages have a reply to train on, and something for it to answer."""
    turns = [message for message in messages if message["role"] == "assistant"]
    trained = list(filter(is_trained, turns))
    if turns and not trained:
        raise BadRowError(
            column,
            "every assistant turn is marked as not to be trained, so there is nothing to learn. "
            "Remove the row.",
        )
    if not any(turn["content"].strip() or turn.get("tool_calls") for turn in trained):
        roles = ", ".join(dict.fromkeys(message["role"] for message in messages))
        cause = (
            "the response is empty" if turns else f"there is no assistant turn, only {roles:.100}"
        )
        raise BadRowError(
            column, f"{cause}, so there is nothing to learn. Fill it in, or remove the row."
        )
    if messages[0]["role"] == "assistant":
        raise BadRowError(
            column, "it starts with an assistant turn. Put a system or user message first."
        )


def _in_known_layout(row: Row, config: Config) -> tuple[str, list[Any]] | None:
    """Try the usual layouts, if the user has named no columns and the row lacks the defaults."""
    data = config.data
    has_named = config.given.keys() & {"data.prompt_key", "data.response_key"}
    if has_named or (data.prompt_key in row and data.response_key in row):
        return None
    return messages_in_known_layout(row, data.format_prompt)


def nested_field(row: Row, column: str, path: list[str], name: str) -> Any:
    """Return a column's value, or the nested field of it that `path` leads to."""
    value = column_of(row, column, f"data.{name}_key")
    for field in path:
        value = parse_stored(value, column) if isinstance(value, str) else value
        if not isinstance(value, dict) or field not in value:
            raise BadRowError(column, f"it has no field {field}; see data.{name}_dict_keys.")
        value = value[field]
    return value


class DemonstrationSet(PromptSet):
    """A training or validation split for SFT, whose examples include the responses to train on."""

    NOUN, LIMIT = "example", "max_length"

    @cached_property
    def _turn_encoder(self) -> TurnEncoder:
        return TurnEncoder(self.encoder)

    def batch(self, rows: list[int]) -> Batch:
        """Return these rows as a batch with a loss mask.

        The prefix that sequences share, usually the system message, becomes their prompt and is
        computed once.
        """
        examples = [self[row] for row in rows]
        spans_by_example = [self._spans(example) for example in examples]
        batch_prefix = _shared_prefix_length([span for spans in spans_by_example for span in spans])
        pairs, image_inputs, mask = [], [], []
        for spans, example_images in zip(
            spans_by_example, self.encoder.image_inputs(examples), strict=True
        ):
            example_prefix = _shared_prefix_length(spans) if len(spans) > 1 else 0
            prompt_length = max(batch_prefix, example_prefix, 1)
            for span in spans:
                pairs.append((span.token_ids[:prompt_length], span.token_ids[prompt_length:]))
                image_inputs.append(
                    self.encoder.with_positions(example_images, span.token_ids, span.images)
                )
                mask += span.mask[prompt_length:]
        return Batch.of_rows(pairs, image_inputs).with_columns(mask=np.array(mask, dtype=bool))

    def first_as_text(self) -> tuple[str, int]:
        """Return the first example, with its trained tokens in double brackets, and its length."""
        spans = self._spans(self[0])
        texts = [marked_text(self.tokenizer, span.token_ids, span.mask) for span in spans]
        return "\n\n".join(texts), sum(len(span.mask) for span in spans)

    def _spans(self, example: Example) -> list[TrainedSpan]:
        spans = []
        for ids, mask, images in self._turn_encoder.spans(example):
            if len(ids) > self.limit:
                kept = self._kept_positions(example, ids, images)
                ids, mask = [ids[index] for index in kept], [mask[index] for index in kept]
            spans.append(TrainedSpan(ids, mask, images))
        return spans

    def _check_truncation(self, example: Example) -> None:
        if example.images:  # Text can always be truncated.
            self._spans(example)

    def _token_counts(self, examples: list[Example], exact_above: int) -> list[int]:
        return [self._turn_encoder.longest_span(example, self.limit) for example in examples]


def marked_text(tokenizer: Tokenizer, token_ids: list[int], mask: list[bool]) -> str:
    """Return the text of the tokens, with the trained ones in double brackets."""
    edges, text = [0, *np.flatnonzero(np.diff(mask)) + 1, len(mask)], ""
    for start, end in itertools.pairwise(edges):
        piece = tokenizer.backend.decode(token_ids[start:end])
        text += f"[[{piece}]]" if mask[start] else piece
    return text


def _shared_prefix_length(spans: list[TrainedSpan]) -> int:
    """Return how many leading tokens all spans share, up to the first that any trains on."""
    untrained = min([*span.mask, True].index(True) for span in spans)
    return min(shared_length([span.token_ids for span in spans]), untrained)
