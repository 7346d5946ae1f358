"""One row of a data file, understood."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, Literal, NamedTuple

from config.errors import suggestion
from config.schema import Config
from reward.scorers import DEFAULT_SOURCE

Messages = list[dict[str, Any]]
Row = dict[str, Any]
# Messages as pandas leaves them in a text column: JSON, or Python's own notation.
STORED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
SURROGATE = re.compile("[\ud800-\udfff]")
LONGEST_LITERAL = 2**20
TURNS = 2
"""Of an episode, as verl counts them: the prompt and the response."""


class BadRowError(ValueError):
    def __init__(self, column: str, problem: str) -> None:
        super().__init__(f"column {column}: {problem}")


class Example(NamedTuple):
    place: str
    """Its file and row, for messages."""
    messages: Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    """For SFT, the variables of the chat template."""
    style: Literal["rule", "model", "none"] = "rule"
    """What scores a response."""

    def sample(self, response: str) -> dict[str, Any]:
        """The arguments of a reward function."""
        return {
            "data_source": self.data_source,
            "solution_str": response,
            "ground_truth": self.ground_truth,
            "extra_info": {"num_turns": TURNS, "rollout_reward_scores": {}, **self.extra_info},
        }


def verl_row(data_source: str, prompt: str, ground_truth: Any, **extra_info: Any) -> Row:
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}],
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def read_example(place: str, row: Row, config: Config) -> Example:
    data, others = config.data, dict(row)
    messages = read_messages(column_of(row, data.prompt_key, "data.prompt_key"), data.prompt_key)
    refuse_media(row, config)
    for column in (data.prompt_key, data.image_key, data.video_key):
        others.pop(column, None)
    scoring = _mapping(others.get("reward_model"), "reward_model")
    others.pop(data.answer_key or "reward_model", None)
    truth = column_of(row, data.answer_key, "data.answer_key") if data.answer_key else scoring.get("ground_truth")
    style: Any = "model" if config.reward.reward_model.enable and scoring.get("style") != "rule" else "rule"
    lacks_truth = truth is None or truth == "" or truth != truth
    if lacks_truth and style == "rule" and not config.reward.custom_reward_function.path:
        if not (config.distillation and config.distillation.teacher_path):
            raise BadRowError(
                data.answer_key or "reward_model.ground_truth",
                "there is no ground truth for the built-in scorer. Fill it in, name its column with data.answer_key, "
                "or set custom_reward_function.path.",
            )
        style = "none"
    source = others.pop(data.reward_fn_key, None)
    extra_info = _mapping(others.pop("extra_info", None), "extra_info")
    return Example(
        place, messages, DEFAULT_SOURCE if source is None else str(source), truth, others | extra_info, style
    )


def refuse_media(row: Row, config: Config) -> None:
    for column, kind in ((config.data.image_key, "images"), (config.data.video_key, "video")):
        if row.get(column):
            raise BadRowError(column, f"Tandem does not train on {kind}. Use text rows.")


def depth_exceeds(value: Any, limit: int) -> bool:
    level = [value]
    for _ in range(limit):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if isinstance(item, dict | list)
        ]
        if not level:
            return False
    return True


def column_with_bad_text(row: dict[str, Any]) -> str | None:
    return next(
        (
            name
            for name, value in row.items()
            if SURROGATE.search(json.dumps([name, value], ensure_ascii=False, default=str))
        ),
        None,
    )


def column_of(row: Row, column: str, key: str) -> Any:
    if column not in row:
        has = ", ".join(map(str, row))[:200]
        raise BadRowError(column, f"it is missing.{suggestion(column, map(str, row))} The row has {has}; see {key}.")
    return row[column]


def read_messages(prompt: Any, column: str) -> Messages:
    if isinstance(prompt, str):
        stored = STORED_MESSAGES.match(prompt)
        prompt = parse_stored(prompt, column) if stored else [{"role": "user", "content": prompt}]
    if not isinstance(prompt, list) or not prompt:
        hint = ' If pandas wrote the file by column, use orient="records".' if isinstance(prompt, dict) else ""
        raise BadRowError(column, f"it must be text or a list of messages, not {prompt!r:.60}.{hint}")
    messages = [_message(message, column) for message in prompt]
    if not any(message["content"].strip() for message in messages):
        raise BadRowError(column, "it is empty. Fill it in, or remove the row.")
    return messages


def _message(message: Any, column: str) -> dict[str, Any]:
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise BadRowError(column, f"each message needs a role and a content, unlike {message!r:.60}.")
    content = message.get("content")
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        content = "".join(part["text"] for part in content)
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadRowError(column, f"a message's content must be text, not {content!r:.60}.")
    # Parquet gives every message the fields of all others, as nulls.
    return {name: value for name, value in message.items() if value is not None} | {"content": content}


def _mapping(value: Any, column: str) -> dict[str, Any]:
    if isinstance(value, str) and value.strip():
        value = parse_stored(value, column)
    if not value or value != value:  # pandas fills gaps with NaN.
        return {}
    if not isinstance(value, dict):
        raise BadRowError(column, f"it must be a struct or null, not {value!r:.60}.")
    return value


def parse_stored(text: str, column: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text.strip())
    raise BadRowError(column, f"it holds text that is not valid JSON: {text!r:.60}.")
