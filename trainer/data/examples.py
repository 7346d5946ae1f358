"""Parse and validate one row of a data file."""

import ast
import json
import re
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any, Literal, NamedTuple

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from config.errors import UserError, first_line, suggestion
from config.schema import Config
from reward.scorers import DEFAULT_SOURCE
from rollout.models.families import FAMILIES
from rollout.tokenizer import Messages
from trainer.data.images import PLACEHOLDER, BadImageError, StoredImage, read_image

Row = dict[str, Any]
# pandas stores messages in a text column as JSON or as a Python literal.
STORED_MESSAGES = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")
SURROGATE = re.compile("[\ud800-\udfff]")
ROLES = ("system", "user", "assistant", "tool")
LONGEST_LITERAL = 2**20
TURNS = 2
"""The turns of a single-turn episode as verl counts them: the prompt and the response."""


class BadRowError(ValueError):
    """A problem in one column of a row. The caller adds the file and the row number."""

    def __init__(self, column: str, problem: str) -> None:
        super().__init__(f"column {column}: {problem}")


class Example(NamedTuple):
    """A validated row of a data file: its messages, its images, and what is needed to score a response to it."""

    location: str
    """The file and row number, for error messages."""
    messages: Messages
    data_source: str
    ground_truth: Any
    extra_info: dict[str, Any]
    """Extra fields for the reward function or, in SFT, the variables of the chat template."""
    style: Literal["rule", "model", "none"] = "rule"
    """Whether a reward function, a reward model or nothing scores the responses."""
    images: tuple[StoredImage, ...] = ()
    """The images, one for each placeholder in the messages."""
    uses_tools: bool = False

    def reward_arguments(self, response: str, **episode_info: Any) -> dict[str, Any]:
        """Return the keyword arguments with which a reward function scores `response`."""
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
                **episode_info,
            },
        }


def verl_row(data_source: str, prompt: str, ground_truth: Any, **extra_info: Any) -> Row:
    """Return a row in verl's schema, with one user message and a rule-based reward."""
    return {
        "data_source": data_source,
        "prompt": [{"role": "user", "content": prompt}],
        "reward_model": {"style": "rule", "ground_truth": ground_truth},
        "extra_info": extra_info,
    }


def read_example(location: str, row: Row, config: Config, accepts_images: bool) -> Example:
    """Parse one row of an RL data file. Columns without a meaning of their own go into `extra_info`."""
    data, other_columns = config.data, dict(row)
    prompt = column_of(row, data.prompt_key, "data.prompt_key")
    messages = read_messages(prompt, data.prompt_key, data.format_prompt)
    images = read_images(location, row, prompt, messages, config, accepts_images)
    for column in (data.prompt_key, data.image_key, data.video_key):
        other_columns.pop(column, None)
    scoring = _as_dict(other_columns.get("reward_model"), "reward_model")
    other_columns.pop(data.answer_key or "reward_model", None)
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
    source = other_columns.pop(data.reward_fn_key, None)
    source = DEFAULT_SOURCE if source is None else str(source)
    extra_info = _as_dict(other_columns.pop("extra_info", None), "extra_info")
    return Example(
        location, messages, source, truth, other_columns | extra_info, style, images, _uses_tools(row, config)
    )


def _uses_tools(row: Row, config: Config) -> bool:
    rollout = config.rollout
    name = row.get("agent_name") or rollout.agent.default_agent_loop or "tool_agent"
    if rollout.has_agents and not rollout.agent.path and name not in ("tool_agent", "single_turn_agent"):
        problem = f"{name!r:.60} is unknown. Use tool_agent or single_turn_agent, or set agent.path."
        raise BadRowError("agent_name", problem)
    return rollout.has_tools and name != "single_turn_agent"


def read_images(
    location: str, row: Row, raw: Any, messages: Messages, config: Config, accepts_images: bool
) -> tuple[StoredImage, ...]:
    """Return a row's images, from the image column or else from the content parts of the `raw` messages."""
    column, values = config.data.image_key, row.get(config.data.image_key)
    if row.get(config.data.video_key):
        raise BadRowError(config.data.video_key, "Tandem does not train on video. Use text or images.")
    if not values or values != values:  # pandas fills gaps with NaN.
        contents = [message.get("content") for message in raw] if isinstance(raw, list) else []
        values = [part for content in contents if isinstance(content, list) for part in content if _is_image(part)]
    values = values if isinstance(values, list) else [values]
    if values and not accepts_images:
        problem = f"this model takes no images. Use text rows, or a model of the type {', '.join(FAMILIES)}."
        raise BadRowError(column, problem)
    if values and config.distillation:
        raise BadRowError(column, "distillation does not take images. Use text rows, or another loss.")
    placeholders = sum(message["content"].count(PLACEHOLDER) for message in messages)
    if accepts_images and placeholders != len(values):
        problem = f"it has {len(values)} image(s), but the text has {placeholders} {PLACEHOLDER}. Give one for each."
        raise BadRowError(column, problem)
    folders = [Path(folder).expanduser() for folder in (config.data.image_dir, ".") if folder]
    images = []
    for number, value in enumerate(values, start=1):
        try:
            images.append(read_image(value, [*folders, Path(location.rpartition(", row ")[0]).parent]))
        except BadImageError as error:
            raise BadRowError(column, f"image {number}: {error}") from None
    return tuple(images)


def _is_image(part: Any) -> bool:
    return isinstance(part, dict) and part.get("type") in ("image", "image_url")


def depth_exceeds(value: Any, limit: int) -> bool:
    """Return whether dicts and lists are nested more than `limit` levels deep in `value`."""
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
    """Return the first column whose name or value is not valid Unicode, if there is one."""
    for name, value in row.items():
        if SURROGATE.search(json.dumps([name, value], ensure_ascii=False, default=lambda _: "")):
            return name
    return None


def column_of(row: Row, column: str, key: str) -> Any:
    """Return the value of a column. If it is missing, the error points to the config `key` that names it."""
    if column not in row:
        names = [str(name) for name in row]
        hint = f"{suggestion(column, names)} The row has {', '.join(names):.200}; see {key}."
        raise BadRowError(column, f"it is missing.{hint}")
    return row[column]


def _render(file: str, prompt: str) -> str:
    """Return a text prompt inside the template of `data.format_prompt`, which is a Jinja file as in EasyR1."""
    try:
        return _template(file).render(content=prompt)
    except (OSError, ValueError, jinja2.TemplateError) as error:
        problem = f"{file} must be a Jinja file that uses content: {first_line(error)}"
        raise UserError(f"data.format_prompt: {problem}") from None


@cache
def _template(file: str) -> jinja2.Template:
    text = Path(file).expanduser().read_text(encoding="utf-8-sig").strip()
    if "content" not in text:
        raise ValueError("it never mentions content")
    return ImmutableSandboxedEnvironment(undefined=jinja2.StrictUndefined).from_string(text)


def read_messages(prompt: Any, column: str, template: str | None = None) -> Messages:
    """Return a prompt as chat messages. It may be plain text, a list of messages, or such a list stored as text."""
    if isinstance(prompt, str):
        if template and prompt.strip():
            prompt = _render(template, prompt)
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
    # Many templates silently drop such a turn, and SFT would not train it.
    if message["role"] not in ROLES and (known_role := message["role"].strip().lower()) in ROLES:
        raise BadRowError(column, f"chat templates do not know the role {message['role']!r}. Write it as {known_role}.")
    content = message.get("content")
    if isinstance(content, list):
        texts = [PLACEHOLDER if _is_image(part) else isinstance(part, dict) and part.get("text") for part in content]
        if all(isinstance(text, str) for text in texts):
            content = "".join(map(str, texts))
    if content is None and message.get("tool_calls"):
        content = ""
    if not isinstance(content, str):
        raise BadRowError(column, f"a message's content must be text, not {content!r:.60}.")
    # Parquet gives every message the fields of all others, as nulls.
    return {name: value for name, value in message.items() if value is not None} | {"content": content}


def _as_dict(value: Any, column: str) -> dict[str, Any]:
    if isinstance(value, str) and value.strip():
        value = parse_stored(value, column)
    if not value or value != value:  # pandas fills gaps with NaN.
        return {}
    if not isinstance(value, dict):
        raise BadRowError(column, f"it must be a struct or null, not {value!r:.60}.")
    return value


def parse_stored(text: str, column: str) -> Any:
    """Parse text that holds JSON or a Python literal."""
    with suppress(ValueError, RecursionError):
        return json.loads(text)
    if len(text) <= LONGEST_LITERAL:
        with suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            return ast.literal_eval(text.strip())
    raise BadRowError(column, f"it holds text that is not valid JSON: {text!r:.60}.")
