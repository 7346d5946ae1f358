"""One row of a data file, understood."""

import ast
import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

from config.errors import suggestion
from config.schema import Config
from reward.scorers import DEFAULT_SOURCE
from rollout.models.families import FAMILIES
from rollout.tokenizer import Messages
from trainer.data.images import PLACEHOLDER, BadImageError, StoredImage, read_image
from trainer.data.prompt_template import with_prompt_template

Row = dict[str, Any]
# Messages as pandas leaves them in a text column: JSON, or Python's own notation.
STORED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
SURROGATE = re.compile("[\ud800-\udfff]")
ROLES = ("system", "user", "assistant", "tool")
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
    images: tuple[StoredImage, ...] = ()
    """One for each placeholder in the messages."""
    uses_tools: bool = False

    def sample(self, response: str, **of_episode: Any) -> dict[str, Any]:
        """The arguments of a reward function."""
        return {
            "data_source": self.data_source,
            "solution_str": response,
            "ground_truth": self.ground_truth,
            "extra_info": {
                "num_turns": TURNS,
                "response_length": 0,
                "rollout_reward_scores": {},
                "tool_rewards": [],
                "turn_scores": [],
                **self.extra_info,
                **of_episode,
            },
        }


def verl_row(data_source: str, prompt: str, ground_truth: Any, **extra_info: Any) -> Row:
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}],
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def read_example(place: str, row: Row, config: Config, sees: bool) -> Example:
    data, others = config.data, dict(row)
    prompt = column_of(row, data.prompt_key, "data.prompt_key")
    messages = read_messages(with_prompt_template(prompt, data.format_prompt), data.prompt_key)
    images = read_images(place, row, prompt, messages, config, sees)
    for column in (data.prompt_key, data.image_key, data.video_key):
        others.pop(column, None)
    scoring = _mapping(others.get("reward_model"), "reward_model")
    others.pop(data.answer_key or "reward_model", None)
    truth = column_of(row, data.answer_key, "data.answer_key") if data.answer_key else scoring.get("ground_truth")
    style: Any = "model" if config.reward.reward_model.enable and scoring.get("style") != "rule" else "rule"
    lacks_truth = truth is None or truth == "" or truth != truth
    if lacks_truth and style == "rule" and not config.reward.custom_reward_function.path:
        if not (config.rollout.agent.path or (config.distillation and config.distillation.teacher_path)):
            raise BadRowError(
                data.answer_key or "reward_model.ground_truth",
                "there is no ground truth for the built-in scorer. Fill it in, name its column with data.answer_key, "
                "or set custom_reward_function.path.",
            )
        style = "none"
    source = others.pop(data.reward_fn_key, None)
    extra_info = _mapping(others.pop("extra_info", None), "extra_info")
    return Example(
        place,
        messages,
        DEFAULT_SOURCE if source is None else str(source),
        truth,
        others | extra_info,
        style,
        images,
        _uses_tools(row, config),
    )


def _uses_tools(row: Row, config: Config) -> bool:
    rollout = config.rollout
    name = row.get("agent_name") or rollout.agent.default_agent_loop or "tool_agent"
    if rollout.has_agents and not rollout.agent.path and name not in ("tool_agent", "single_turn_agent"):
        raise BadRowError(
            "agent_name", f"{name!r:.60} is unknown. Use tool_agent or single_turn_agent, or set agent.path."
        )
    return rollout.has_tools and name != "single_turn_agent"


def read_images(
    place: str, row: Row, raw: Any, messages: Messages, config: Config, sees: bool
) -> tuple[StoredImage, ...]:
    """From their column or else from the parts of the `raw` messages. `sees` is whether the model takes any."""
    column, values = config.data.image_key, row.get(config.data.image_key)
    if row.get(config.data.video_key):
        raise BadRowError(config.data.video_key, "Tandem does not train on video. Use text or images.")
    if not values or values != values:  # pandas fills gaps with NaN.
        contents = (
            [message["content"] for message in raw if isinstance(message.get("content"), list)]
            if isinstance(raw, list)
            else []
        )
        values = [part for content in contents for part in content if _is_image(part)]
    values = values if isinstance(values, list) else [values]
    if values and not sees:
        raise BadRowError(
            column, f"this model takes no images. Use text rows, or a model of the type {', '.join(FAMILIES)}."
        )
    if values and config.distillation:
        raise BadRowError(column, "distillation does not take images. Use text rows, or another loss.")
    marks = sum(message["content"].count(PLACEHOLDER) for message in messages)
    if sees and marks != len(values):
        raise BadRowError(
            column, f"it has {len(values)} image(s), but the text has {marks} {PLACEHOLDER}. Give one for each."
        )
    folders = [Path(folder).expanduser() for folder in (config.data.image_dir, ".") if folder]
    images = []
    for number, value in enumerate(values, start=1):
        try:
            images.append(read_image(value, [*folders, Path(place.rpartition(", row ")[0]).parent]))
        except BadImageError as error:
            raise BadRowError(column, f"image {number}: {error}") from None
    return tuple(images)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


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
            if SURROGATE.search(json.dumps([name, value], ensure_ascii=False, default=lambda _: ""))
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
    # Many templates drop such a turn without a word, and SFT would not train it.
    if message["role"] not in ROLES and (meant := message["role"].strip().lower()) in ROLES:
        raise BadRowError(column, f"chat templates do not know the role {message['role']!r}. Write it as {meant}.")
    content = message.get("content")
    if isinstance(content, list):
        texts = [PLACEHOLDER if _is_image(part) else isinstance(part, dict) and part.get("text") for part in content]
        content = "".join(map(str, texts)) if all(isinstance(text, str) for text in texts) else content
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
