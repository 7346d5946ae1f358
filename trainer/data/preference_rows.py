"""Turn a row of preferences into a prompt and its sides, whichever layout it has."""

import itertools
from typing import Any

from config.schema import MODEL, Config
from reward.scorers import DEFAULT_SOURCE
from rollout.tokenizer import Messages
from trainer.data.demonstrations import template_variables
from trainer.data.encoding import PromptEncoder
from trainer.data.examples import Example, Preference
from trainer.data.images import PLACEHOLDER
from trainer.data.implicit_prompts import (
    LAST_REPLY,
    TRANSCRIPT,
    BadPairError,
    require_same_context,
    split_conversations,
    split_texts,
    transcript_messages,
)
from trainer.data.marks import check_marks, is_trained
from trainer.data.messages import read_messages
from trainer.data.preference_layouts import (
    CHAT_PROMPTS,
    ONLY_TEXT,
    Cell,
    is_blank,
    is_whole,
    margin_of,
    prompt_of,
    sides_of,
)
from trainer.data.rows import BadRowError, Row, structured
from trainer.data.template_fit import REASONING_FIELDS, TemplateFit

TEMPLATE_VARIABLES = "chat_template_kwargs"
"""The column in which TRL's rows have further variables for the chat template."""


class PreferenceReader:
    """A reader of the rows of `tandem dpo` and `tandem rm`."""

    def __init__(self, config: Config, encoder: PromptEncoder, fit: TemplateFit) -> None:
        self._config, self._encoder, self._fit = config, encoder, fit

    def read(self, location: str, row: Row) -> Example:
        """Parse one row, and raise `BadRowError` if it is malformed.

        A bad pair is returned with its fault, since its split reports or drops all of those.
        """
        sides = sides_of(row, self._config)
        prompt = prompt_of(row, self._config, sides)
        margin = margin_of(row, self._config) if self._config.trains_reward_model else 0.0
        example = Example(location, [], DEFAULT_SOURCE, None, self._variables(row), "none")
        try:
            messages, replies = self._separated(prompt, list(sides.values()))
            for side, reply in zip(sides.values(), replies, strict=True):
                check_marks(reply, None, side.column)
                _require_reply(reply, side.column)
            require_same_context(replies, len(messages))
        except BadPairError as error:
            return example._replace(preference=Preference({}, fault=(error.fault, error.detail)))
        is_text = not self._gets_template(prompt, list(sides.values()), messages)
        column = (prompt or next(iter(sides.values()))).column
        self._refuse_images(row, [*messages, *itertools.chain(*replies)])
        example = example._replace(messages=messages, is_text=is_text)
        if is_text:
            _require_one_exchange(messages, replies, column)
            messages = self._fit.with_system_column(messages, row)
        else:
            messages, replies = self._fitted(example, replies, row)
        preference = Preference(dict(zip(sides, replies, strict=True)), margin)
        return example._replace(messages=messages, preference=preference)

    def _separated(self, prompt: Cell | None, sides: list[Cell]) -> tuple[Messages, list[Messages]]:
        """Return the messages of the prompt, and those that each side adds."""
        for side in sides:
            if is_blank(side.value):
                raise BadPairError("a side is empty", f": column {side.column}")
        if prompt and self._config.data.apply_chat_template and _is_transcript(prompt, sides):
            sides = [Cell(side.column, str(side.value).strip()) for side in sides]
            prompt = Cell(prompt.column, transcript_messages(str(prompt.value))[:-1])
        replies = [_as_reply(side.value) for side in sides]
        # A conversation may also open with the assistant's greeting.
        if any(map(is_whole, sides)) or (not prompt and any(len(one) > 1 for one in replies)):
            return self._from_conversations(prompt, sides)
        if prompt:
            return self._asked(prompt, replies), replies
        texts = [side.value for side in sides if isinstance(side.value, str)]
        if len(texts) < 2:
            raise BadRowError(
                self._config.data.prompt_key,
                f"it is missing, and {sides[0].column} holds only a reply. Name the prompt's "
                "column in data.prompt_key.",
            )
        if not self._config.data.apply_chat_template:
            shared, rests = split_texts(*texts)
            return [{"role": "user", "content": shared}], list(map(_as_reply, rests))
        if all(map(TRANSCRIPT.match, texts)):
            return split_conversations(list(map(transcript_messages, texts)))
        raise BadRowError(
            self._config.data.prompt_key,
            "it is missing, so data.apply_chat_template=true cannot tell the user's text from the "
            "reply. Name the prompt's column in data.prompt_key, or leave the rows plain text.",
        )

    def _from_conversations(
        self, prompt: Cell | None, sides: list[Cell]
    ) -> tuple[Messages, list[Messages]]:
        """Separate sides that hold the prompt, or its end. A prompt column must agree with them."""
        asked = _as_asked(prompt.value) if prompt and not is_blank(prompt.value) else []
        conversations = []
        for side in sides:
            turns = _as_reply(side.value)
            leads_up_to_it = asked and asked[-1]["role"] != "user" and turns[: len(asked)] != asked
            conversations.append(asked + turns if leads_up_to_it or not is_whole(side) else turns)
        shared, rests = split_conversations(conversations)
        require_same_context(rests, len(shared))
        if prompt and not _agrees(prompt, shared):
            raise BadPairError(
                "the sides have another prompt than the row", f": column {prompt.column}"
            )
        if not any(message["content"].strip() for message in shared):
            raise BadPairError("the prompt is empty")
        return shared, rests

    def _asked(self, prompt: Cell, replies: list[Messages]) -> Messages:
        if not any(message["content"].strip() for message in _as_asked(prompt.value)):
            raise BadPairError("the prompt is empty", f": column {prompt.column}")
        if _as_asked(prompt.value)[-1:] in replies:
            raise BadPairError("the prompt ends with one of the sides", f": column {prompt.column}")
        return read_messages(prompt.value, prompt.column, self._config.data.format_prompt)

    def _gets_template(self, prompt: Cell | None, sides: list[Cell], messages: Messages) -> bool:
        """Return whether a row is a conversation. As in TRL, one that is all text is not."""
        data = self._config.data
        has_messages = not all(map(_is_text, [*sides, *filter(None, [prompt])]))
        is_chat = prompt and prompt.column in CHAT_PROMPTS and prompt.column != data.prompt_key
        wants_template = has_messages or is_chat or data.apply_chat_template
        return bool(wants_template) and self._encoder.uses_template(messages)

    def _fitted(
        self, example: Example, replies: list[Messages], row: Row
    ) -> tuple[Messages, list[Messages]]:
        """Return the prompt and the sides as the chat template needs them."""
        fitted = []
        for reply in replies:
            whole = self._fit.fitted(example._replace(messages=example.messages + reply), row)
            prompt = whole.messages[: -len(reply)]
            fitted.append(whole.messages[-len(reply) :])
        return prompt, fitted

    def _variables(self, row: Row) -> dict[str, Any]:
        given = structured(row.get(TEMPLATE_VARIABLES), TEMPLATE_VARIABLES) or {}
        if not isinstance(given, dict):
            raise BadRowError(TEMPLATE_VARIABLES, f"it must be a struct, not {given!r:.60}.")
        # Parquet gives every row the fields of all others, as nulls.
        variables = {name: value for name, value in given.items() if value is not None}
        return template_variables(row, self._config.data) | variables

    def _refuse_images(self, row: Row, messages: Messages) -> None:
        """Raise for a row with images or video, whose sides would be compared without them."""
        data = self._config.data
        columns = [data.image_key, data.video_key, "image"]
        has_parts = self._encoder.images and any(PLACEHOLDER in one["content"] for one in messages)
        filled = [column for column in columns if not is_blank(row.get(column))]
        if filled or has_parts:
            raise BadRowError((filled or columns)[0], ONLY_TEXT)


def _is_text(cell: Cell) -> bool:
    return isinstance(cell.value, str)


def _is_transcript(prompt: Cell, sides: list[Cell]) -> bool:
    """Return whether a row is text, whose prompt is turns that end where the assistant's opens."""
    if not (isinstance(prompt.value, str) and all(map(_is_text, sides))):
        return False
    return bool(TRANSCRIPT.match(prompt.value)) and prompt.value.rstrip().endswith(LAST_REPLY)


def _as_asked(value: str | Messages) -> Messages:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


def _as_reply(value: str | Messages) -> Messages:
    return [{"role": "assistant", "content": value}] if isinstance(value, str) else value


def _agrees(prompt: Cell, shared: Messages) -> bool:
    """Return whether the messages that the sides share hold what the prompt's column has."""
    said = [(message["role"], message["content"].strip()) for message in shared]
    if not isinstance(prompt.value, str):
        return all((one["role"], one["content"].strip()) in said for one in prompt.value)
    # Beside a conversation, a text may be one of its turns, or all of them written out.
    text = prompt.value.strip()
    return not text or any(text in own or own in text for role, own in said if role == "user")


def _require_reply(side: Messages, column: str) -> None:
    parts = ("tool_calls", *REASONING_FIELDS)
    replies = filter(is_trained, side)
    if not any(turn["content"].strip() or any(map(turn.get, parts)) for turn in replies):
        raise BadPairError("a side is empty", f": column {column} has no reply to train on")


def _require_one_exchange(prompt: Messages, sides: list[Messages], column: str) -> None:
    """Raise for a conversation that plain text cannot express."""
    has_turns = sum(message["role"] != "system" for message in prompt) > 1
    parts = {"tool_calls", *REASONING_FIELDS}
    if has_turns or any(len(side) > 1 or side[0].keys() & parts for side in sides):
        raise BadRowError(
            column,
            "a conversation with several turns, tool calls or reasoning needs a chat template. "
            f"Leave data.apply_chat_template on, or set {MODEL}.custom_chat_template.",
        )
