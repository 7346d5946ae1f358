"""What a judge is told of a row: its task, its reference and its criteria."""

import math
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from config.errors import UserError, suggestion
from config.schema import JUDGE, JudgeConfig
from rollout.tokenizer import Messages
from trainer.data.examples import Example
from trainer.data.routing import is_given
from trainer.data.rows import BadRowError, parse_stored
from trainer.judge.responses import Turn, given_turns

# These are the names in HealthBench, in Rubrics as Rewards and in the verifiers library.
TEXT_FIELDS = ("criterion", "description", "text")
WEIGHT_FIELDS = ("weight", "points")


class Criterion(NamedTuple):
    """One line of a rubric. With a negative weight, it describes a fault."""

    text: str
    weight: float = 1.0


class Case(NamedTuple):
    """All that a judge reads beside the responses."""

    task: tuple[Turn, ...]
    reference: Any
    """The row's ground truth, or None."""
    criteria: list[Criterion]


def case_of(config: JudgeConfig, example: Example, prompt: Messages) -> Case:
    """Return the case of a row, or raise a `UserError` if it lacks what the mode needs."""
    mode, truth = config.chosen_mode, example.ground_truth
    reference = truth if is_given(truth) else None
    if mode == "reference" and reference is None:
        raise UserError(
            f"{example.location}: there is no ground truth for the judge to compare with. Fill it "
            f"in, name its column with data.answer_key, or set {JUDGE}.rubric or {JUDGE}.mode=rank."
        )
    criteria = [*common_criteria(config), *_own_criteria(config.rubric_key, example)]
    if mode == "rubric" and not any(criterion.weight > 0 for criterion in criteria):
        hint = "" if criteria else suggestion(config.rubric_key or "", list(example.extra_info))
        raise UserError(
            f"{example.location}: its rubric has no criterion with a weight above 0.{hint} Add one "
            f"to {JUDGE}.rubric, or to the column that {JUDGE}.rubric_key names."
        )
    return Case(tuple(given_turns(prompt)), reference, criteria)


def common_criteria(config: JudgeConfig) -> list[Criterion]:
    weights = config.rubric_weights or [1.0] * len(config.rubric)
    return list(map(Criterion, config.rubric, weights))


def _own_criteria(column: str | None, example: Example) -> list[Criterion]:
    if not column or not is_given(value := example.extra_info.get(column)):
        return []
    if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
        with suppress(BadRowError):  # A criterion may begin with a bracket too.
            value = parse_stored(value, column)
    entries = value if isinstance(value, list) else [value]
    return [_criterion(entry, f"{example.location}, column {column}") for entry in entries]


def _criterion(entry: Any, place: str) -> Criterion:
    fields = entry if isinstance(entry, Mapping) else {"text": entry}
    text = _first_of(fields, TEXT_FIELDS, None)
    weight = _first_of(fields, WEIGHT_FIELDS, 1.0)
    has_weight = isinstance(weight, int | float) and math.isfinite(weight)
    if not (isinstance(text, str) and has_weight):
        raise UserError(
            f"{place}: {entry!r:.80} is no criterion. Give text, or an object such as "
            '{"criterion": "It cites a source.", "weight": 2}.'
        )
    return Criterion(text, weight)


def _first_of(fields: Mapping[str, Any], names: tuple[str, ...], default: Any) -> Any:
    return next((fields[name] for name in names if is_given(fields.get(name))), default)
