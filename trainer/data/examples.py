"""Parse and validate one row of a data file."""

from pathlib import Path
from typing import Any, Literal, NamedTuple

from config.errors import UserError, raise_problems
from config.schema import ROLLOUT, Config
from reward.scorers import DEFAULT_SOURCE, scorer_for
from rollout.environments.workspaces.harbor import FOLDER_FIELD
from rollout.models.specs import image_model_types
from rollout.tokenizer import Messages
from trainer.data.images import PLACEHOLDER, BadImageError, StoredImage, read_image
from trainer.data.messages import holds_messages, is_image, read_messages
from trainer.data.routing import (
    agent_problem,
    is_given,
    style_problem,
    uses_reward_model,
    uses_tools,
)
from trainer.data.rows import BadRowError, Row, column_of, structured

TURNS = 2
"""The turns of a single-turn episode as verl counts them: the prompt and the response."""


class Preference(NamedTuple):
    """The sides that follow the prompt of a preference row."""

    sides: dict[int, Messages]
    """The chosen side at 0 and the rejected one at 1. A labelled row has only one of them."""
    margin: float = 0.0
    fault: tuple[str, str] | None = None
    """The arguments of the `BadPairError` that says why the row must not be trained on."""


class Example(NamedTuple):
    """A validated row: its messages, its images, and what is needed to score a response."""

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
    is_text: bool = False
    """Whether the row's prompt was plain text, and not a list of messages."""
    answer_column: str | None = None
    preference: Preference | None = None

    def trl_arguments(
        self, replies: Messages, text: str, steps: tuple[int, int] = (0, 1)
    ) -> dict[str, Any]:
        """Return what a function in TRL's form is told of one response.

        `steps` are those done, and all.
        """
        columns = {
            "extra_info": self.extra_info,
            "ground_truth": self.ground_truth,
            **self.extra_info,
            "data_source": self.data_source,
            **({self.answer_column: self.ground_truth} if self.answer_column else {}),
        }
        return {
            "prompt": self.messages[-1]["content"] if self.is_text else self.messages,
            "completion": text if self.is_text else replies,
            "columns": columns,
            "steps": steps,
        }

    def reward_arguments(self, response: str, **episode_info: Any) -> dict[str, Any]:
        """Return the keyword arguments with which a reward function scores `response`."""
        return {
            "data_source": self.data_source,
            "solution_str": response,
            "ground_truth": self.ground_truth,
            "prompt": self.messages,
            "messages": [*self.messages, {"role": "assistant", "content": response}],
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
    """Parse one row of an RL data file.

    Columns without a meaning of their own go into `extra_info`.

    `PlainRowCheck` lets rows skip this at the start, so it must know of every reason to refuse one.
    """
    data, other_columns = config.data, dict(row)
    prompt = column_of(row, data.prompt_key, "data.prompt_key")
    messages = read_messages(prompt, data.prompt_key, data.format_prompt)
    images = read_images(location, row, prompt, messages, config, accepts_images)
    for column in (data.prompt_key, data.image_key, data.video_key):
        other_columns.pop(column, None)
    scoring = _as_dict(other_columns.get("reward_model"), "reward_model")
    other_columns.pop(data.answer_key or "reward_model", None)
    truth = (
        column_of(row, data.answer_key, "data.answer_key")
        if data.answer_key
        else scoring.get("ground_truth")
    )
    agent_name = row.get(data.agent_name_key) if data.agent_name_key else None
    asked_style = scoring.get(data.reward_style_key) if data.reward_style_key else None
    _require_what_is_asked(location, agent_name, asked_style, config)
    _require_workspace(location, row.get("extra_info"), config)
    style: Any = "model" if uses_reward_model(asked_style, config.reward) else "rule"
    if not is_given(truth) and style == "rule" and not config.reward.is_custom:
        if not config.has_own_judge:
            raise BadRowError(
                data.answer_key or "reward_model.ground_truth",
                "there is no ground truth for the built-in scorer. Fill it in, name its column "
                "with data.answer_key, or set custom_reward_function.path.",
            )
        style = "none"
    source = other_columns.pop(data.reward_fn_key, None)
    source = DEFAULT_SOURCE if source is None else str(source)
    if style == "rule" and config.rollout.agent.is_custom and not config.reward.is_custom:
        style = style if scorer_for(source) else "none"  # The agent may give the reward itself.
    extra_info = _as_dict(other_columns.pop("extra_info", None), "extra_info")
    extra_info = other_columns | extra_info
    if not isinstance(extra_info.get("tool_selection") or [], list) and config.rollout.has_tools:
        raise BadRowError("extra_info", "tool_selection must be a list of the tools' names.")
    last = messages[-1]
    if last["role"] == "assistant" and not last["content"] and "tool_calls" not in last:
        messages.pop()  # The template opens an empty reply by itself.
    return Example(
        location,
        messages,
        source,
        truth,
        extra_info,
        style,
        images,
        uses_tools=uses_tools(agent_name, config.rollout),
        is_text=isinstance(prompt, str) and not holds_messages(prompt),
        answer_column=data.answer_key,
    )


def _require_what_is_asked(location: str, agent_name: Any, style: Any, config: Config) -> None:
    """Raise a `UserError`, which ends the reading, since the next rows mostly ask for the same."""
    problems = {
        config.data.agent_name_key: agent_problem(agent_name, config.rollout),
        f"reward_model.{config.data.reward_style_key}": style_problem(style, config.reward),
    }
    raise_problems(f"{location}, column {name}: {text}" for name, text in problems.items() if text)


def _require_workspace(location: str, extra_info: Any, config: Config) -> None:
    is_task = isinstance(extra_info, dict) and extra_info.get(FOLDER_FIELD)
    if is_task and not config.rollout.agent.workspace.enable:
        raise UserError(
            f"{location} is a task of Harbor's, which an agent solves in a workspace. Set "
            f"{ROLLOUT}.agent.command and {ROLLOUT}.agent.workspace.enable=true."
        )


def read_images(
    location: str, row: Row, raw: Any, messages: Messages, config: Config, accepts_images: bool
) -> tuple[StoredImage, ...]:
    """Return a row's images, from its image column or else from the `raw` messages' parts."""
    column, values = config.data.image_key, row.get(config.data.image_key)
    if row.get(config.data.video_key):
        raise BadRowError(
            config.data.video_key, "Tandem does not train on video. Use text or images."
        )
    if not values or values != values:  # pandas fills gaps with NaN.
        contents = [message.get("content") for message in raw] if isinstance(raw, list) else []
        values = [
            part
            for content in contents
            if isinstance(content, list)
            for part in content
            if is_image(part)
        ]
    values = values if isinstance(values, list) else [values]
    if not (values or accepts_images):
        return ()  # Most rows end here, which spares them the work on paths.
    if not accepts_images:
        raise BadRowError(
            column,
            "this model takes no images. Use text rows, or a model that has its "
            f"preprocessor_config.json and is of the type {', '.join(image_model_types())}.",
        )
    if values and not config.trains_on_images:
        raise BadRowError(
            column, f"{config.algorithm_name} does not take images. Use text rows, or another loss."
        )
    placeholders = sum(message["content"].count(PLACEHOLDER) for message in messages)
    if placeholders != len(values):
        raise BadRowError(
            column,
            f"it has {len(values)} image(s), but the text has {placeholders} {PLACEHOLDER}. Give "
            "one for each.",
        )
    folders = [Path(folder).expanduser() for folder in (config.data.image_dir, ".") if folder]
    folders.append(Path(location.rpartition(", row ")[0]).parent)
    images = []
    for number, value in enumerate(values, start=1):
        try:
            images.append(read_image(value, folders))
        except BadImageError as error:
            raise BadRowError(column, f"image {number}: {error}") from None
    return tuple(images)


def _as_dict(value: Any, column: str) -> dict[str, Any]:
    value = structured(value, column) or {}
    if not isinstance(value, dict):
        raise BadRowError(column, f"it must be a struct or null, not {value!r:.60}.")
    return value
