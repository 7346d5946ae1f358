"""Call a reward function in whichever form it was written, and read what it returns."""

import inspect
import math
import numbers
from collections.abc import Callable, Mapping
from typing import Any

from config.errors import UserError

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
    def __init__(self, function: Callable[..., Any], own_arguments: dict[str, Any]) -> None:
        signature = inspect.signature(function)
        self.is_async = inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(type(function).__call__)
        self.is_batch = any(name in signature.parameters for name in PLURALS.values())
        takes_any = any(p.kind is p.VAR_KEYWORD for p in signature.parameters.values())
        offered = {name: plural if self.is_batch else name for name, plural in PLURALS.items()}
        self._names = {name: spelt for name, spelt in offered.items() if takes_any or spelt in signature.parameters}
        self._function = function
        self._own_arguments = own_arguments
        try:
            signature.bind(**dict.fromkeys(self._names.values()) | own_arguments)
        except TypeError as error:
            raise UserError(
                f"{KEY}: {getattr(function, '__name__', 'the function')}{signature} cannot be called: {error}. It is "
                f"offered {', '.join(offered.values())} and the entries of {KEY}.reward_kwargs, all by name."
            ) from None

    def call(self, samples: list[Sample]) -> Any:
        """Unless `is_batch`, there is one sample."""
        arguments = {
            spelt: [sample[name] for sample in samples] if self.is_batch else samples[0][name]
            for name, spelt in self._names.items()
        }
        return self._function(**arguments | self._own_arguments)

    def read(self, returned: Any, count: int) -> list[Fields | str]:
        """Per sample, its fields or what is wrong with them."""
        results = list(returned) if self.is_batch else [returned]
        if len(results) != count:
            raise ValueError(f"The reward function returned {len(results)} results for {count} responses.")
        return [_fields(result) for result in results]


def _fields(result: Any) -> Fields | str:
    if isinstance(result, Mapping):
        fields = {str(name): _plain(value) for name, value in result.items()}
        if "score" not in fields:
            return f"The reward function returned a dict without 'score'. It has: {', '.join(fields)}."
    else:
        fields = dict.fromkeys(("score", "acc"), _plain(result))
    if not isinstance(fields["score"], int | float) or not math.isfinite(fields["score"]):
        return f"The reward function gave the score {fields['score']!r:.100}, which is not a finite number."
    return fields


def _plain(value: Any) -> Any:
    """Only what JSON can hold leaves the process: the driver cannot unpickle the user's classes."""
    if hasattr(value, "tolist"):  # NumPy and torch.
        value = value.item() if math.prod(getattr(value, "shape", (0,))) == 1 else value.tolist()
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, numbers.Number) and not isinstance(value, complex):
        return float(value)  # type: ignore[arg-type]
    if isinstance(value, Mapping):
        return {str(name): _plain(item) for name, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else str(value)
