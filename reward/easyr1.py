"""EasyR1's reward functions take one argument, and call the score `overall`."""

import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any


def in_verls_form(function: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    """Any other function is returned as it is."""
    first = next(iter(inspect.signature(function).parameters), None)
    if not (
        kind := getattr(
            module, "REWARD_TYPE", {"reward_inputs": "batch", "reward_input": "sequential"}.get(first or "")
        )
    ):
        return function

    def one(solution_str: str, ground_truth: Any, extra_info: dict[str, Any], data_source: str, **options: Any) -> Any:
        return _with_score(function(_reward_input(solution_str, ground_truth, extra_info), **options))

    def batch(
        solution_strs: list[str], ground_truths: list[Any], extra_infos: list[Any], data_sources: Any, **options: Any
    ) -> Any:
        inputs = list(map(_reward_input, solution_strs, ground_truths, extra_infos))
        return list(map(_with_score, function(inputs, **options)))

    return batch if kind == "batch" else one


def _reward_input(response: str, ground_truth: Any, extra_info: dict[str, Any]) -> dict[str, Any]:
    return {"response": response, "response_length": extra_info["response_length"], "ground_truth": ground_truth}


def _with_score(result: Any) -> Any:
    if not isinstance(result, dict) or "overall" not in result:
        return result
    return {"score": result["overall"], **({"acc": result["accuracy"]} if "accuracy" in result else {}), **result}
