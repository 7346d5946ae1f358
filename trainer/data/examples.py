"""One row of a data file, understood."""

import ast
import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

from config.errors import suggestion
from config.schema import DataConfig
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


def read_example(place: str, row: dict[str, Any], config: DataConfig, needs_truth: bool) -> Example:
    others = dict(row)
    if config.prompt_key not in row:
        raise BadRowError(config.prompt_key, _absent(config.prompt_key, row, "data.prompt_key"))
    messages = _messages(others.pop(config.prompt_key), config.prompt_key)
    for column, kind in ((config.image_key, "images"), (config.video_key, "video")):
        if others.pop(column, None):
            raise BadRowError(column, f"Tandem does not train on {kind}. Use text rows.")
    truth_column = config.answer_key or "reward_model.ground_truth"
    if config.answer_key:
        if config.answer_key not in row:
            raise BadRowError(config.answer_key, _absent(config.answer_key, row, "data.answer_key"))
        ground_truth = others.pop(config.answer_key, row[config.answer_key])
    else:
        ground_truth = _mapping(others.pop("reward_model", None), "reward_model").get("ground_truth")
    if needs_truth and (ground_truth is None or ground_truth == "" or ground_truth != ground_truth):
        raise BadRowError(
            truth_column,
            "there is no ground truth for the built-in scorer. Fill it in, name its column with data.answer_key, "
            "or set custom_reward_function.path.",
        )
    data_source = others.pop(config.reward_fn_key, None)
    extra_info = _mapping(others.pop("extra_info", None), "extra_info")
    return Example(
        place, messages, DEFAULT_SOURCE if data_source is None else str(data_source), ground_truth, others | extra_info
    )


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


def _absent(column: str, row: dict[str, Any], key: str) -> str:
    return f"it is missing.{suggestion(column, map(str, row))} The row has {', '.join(map(str, row))[:200]}; see {key}."


def _messages(prompt: Any, column: str) -> Messages:
    if isinstance(prompt, str):
        stored = STORED_MESSAGES.match(prompt)
        prompt = _parse(prompt, column) if stored else [{"role": "user", "content": prompt}]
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
        value = _parse(value, column)
    if not value or value != value:  # pandas fills gaps with NaN.
        return {}
    if not isinstance(value, dict):
        raise BadRowError(column, f"it must be a struct or null, not {value!r:.60}.")
    return value


def _parse(text: str, column: str) -> Any:
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text.strip())
    raise BadRowError(column, f"it holds text that is not valid JSON: {text!r:.60}.")
