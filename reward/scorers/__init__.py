"""The built-in scorers, by `data_source`."""

from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from reward.scorers import (
    any_answer,
    code,
    countdown,
    gsm8k,
    gym_tasks,
    multiple_choice,
    search,
    tool_use,
)
from reward.scorers.competition_math import (
    boxed_score,
    dapo_score,
    deepscaler_score,
    geometry_score,
)

Scorer = Callable[[str, Any], float | dict[str, Any]]
DEFAULT_SOURCE = "default"
"""The data source of a row that names none."""
SCORERS: dict[str, Scorer] = {
    DEFAULT_SOURCE: any_answer.compute_score,
    "arithmetic": any_answer.compute_score,
    "openai/gsm8k": gsm8k.compute_score,
    **dict.fromkeys(
        ("lighteval/MATH", "DigitalLearningGmbH/MATH-lighteval", "HuggingFaceH4/MATH-500"),
        boxed_score,
    ),
    **dict.fromkeys(("math", "math_dapo", "math_dapo_reasoning"), dapo_score),
    **dict.fromkeys(("", "deepscaler"), deepscaler_score),
    "hiyouga/geometry3k": geometry_score,
    "countdown": countdown.compute_score,
    "sciknoweval": multiple_choice.compute_score,
    "tooluse": tool_use.compute_score,
    **dict.fromkeys(code.SOURCES, code.compute_score),
}
FAMILIES: dict[str, Scorer] = {
    f"{gym_tasks.SOURCE_PREFIX}*": gym_tasks.compute_score,
    "aime*": dapo_score,
    "numina_*": boxed_score,
    "searchR1_*": search.compute_score,
    "*countdown*": countdown.compute_score,
}
"""The scorers of all data sources that match a pattern. The first match holds."""


def scorer_for(data_source: str) -> Scorer | None:
    """Return the built-in scorer for a data source, or None if there is none."""
    matching = (FAMILIES[pattern] for pattern in FAMILIES if fnmatchcase(data_source, pattern))
    return next(matching, SCORERS.get(data_source))


def default_compute_score(
    data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any
) -> Any:
    """Score a response with its data source's built-in scorer, as verl's function does."""
    if (scorer := scorer_for(data_source)) is None:
        raise LookupError(f"There is no built-in scorer for the data_source {data_source!r}.")
    return scorer(solution_str, ground_truth)
