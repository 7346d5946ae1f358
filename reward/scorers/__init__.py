"""The built-in scorers, by `data_source`."""

from collections.abc import Callable
from typing import Any

from reward.scorers import gsm8k

Scorer = Callable[[str, Any], float | dict[str, Any]]
SCORERS: dict[str, Scorer] = {"openai/gsm8k": gsm8k.compute_score}


def scorer_for(data_source: str) -> Scorer | None:
    return SCORERS.get(data_source)


def default_compute_score(data_source: str, solution_str: str, ground_truth: Any, *_: Any, **__: Any) -> Any:
    if (scorer := scorer_for(data_source)) is None:
        raise LookupError(f"There is no built-in scorer for the data_source {data_source!r}.")
    return scorer(solution_str, ground_truth)
