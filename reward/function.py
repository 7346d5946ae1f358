"""Call a reward function in whichever form it was written, and read what it returns."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from types import ModuleType
from typing import Any

from config.errors import UserError
from config.system.user_code import accepted_arguments

KEY = "custom_reward_function"
PLURALS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
Sample = dict[str, Any]
"""The four standard arguments, by their singular names."""
Fields = dict[str, Any]
"""Plain values by name. `score` is always there."""


class RewardFunction:
    def __init__(
        self, function: Callable[..., Any], own_arguments: dict[str, Any], batch: bool, bare_is_acc: bool
    ) -> None:
        signature = inspect.signature(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.is_batch = batch or any(name in signature.parameters for name in PLURALS.values())
        offered = {plural if self.is_batch else name: name for name, plural in PLURALS.items()}
        self._names = accepted_arguments(function, offered)
        self._bare_names = ("score", "acc") if bare_is_acc else ("score",)
        self._function = function
        self._own_arguments = own_arguments
        try:
            signature.bind(**dict.fromkeys(self._names) | own_arguments)
        except TypeError as error:
            raise UserError(
                f"{KEY}: {getattr(function, '__name__', 'the function')}{signature} cannot be called: {error}. It is "
                f"offered {', '.join(offered)} and the entries of {KEY}.reward_kwargs, all by name."
            ) from None

    def call(self, samples: list[Sample]) -> Any:
        """Unless `is_batch`, there is one sample."""
        arguments = {
            spelt: [sample[name] for sample in samples] if self.is_batch else samples[0][name]
            for spelt, name in self._names.items()
        }
        return self._function(**arguments | self._own_arguments)

    def read(self, returned: Any, count: int) -> list[Fields | str]:
        """Per sample, its fields or what is wrong with them."""
        results = list(returned) if self.is_batch else [returned]
        if len(results) != count:
            raise ValueError(f"The reward function returned {len(results)} results for {count} responses.")
        return [read_result(result, self._bare_names) for result in results]


def read_result(result: Any, bare_names: tuple[str, ...]) -> Fields | str:
    if isinstance(result, Mapping):
        fields = {str(name): plain(value) for name, value in result.items()}
        if "score" not in fields:
            return f"The reward function returned a dict without 'score'. It has: {', '.join(fields)}."
    else:
        fields = dict.fromkeys(bare_names, plain(result))
    while isinstance(fields["score"], list) and len(fields["score"]) == 1:  # A tensor with one element.
        fields = {name: value[0] if value == fields["score"] else value for name, value in fields.items()}
    if not isinstance(fields["score"], int | float) or not math.isfinite(fields["score"]):
        return f"The reward function gave the score {fields['score']!r:.100}, which is not a finite number."
    return fields


def plain(value: Any) -> Any:
    """Only what JSON can hold leaves the process: the driver cannot unpickle the user's classes."""
    if hasattr(value, "tolist"):  # NumPy and torch.
        value = value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {str(name): plain(item) for name, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else str(value)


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
