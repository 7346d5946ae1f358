"""Call a reward function of TRL's form, on lists of `completions`, `prompts` and columns."""

import inspect
import math
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

from config.user_code import accepted_arguments
from reward.function import NOT_APPLICABLE, Result, Sample, is_async, read_results
from tandem_internal.json_values import to_json_value


def has_trl_signature(function: Callable[..., Any]) -> bool:
    return bool(
        {"completions", "completion_ids", "environments"}
        & inspect.signature(function).parameters.keys()
    )


class TrlFunction:
    """A reward function in TRL's form, with the interface of `RewardFunction`."""

    is_batch = True

    def __init__(
        self, function: Callable[..., Any], kwargs: dict[str, Any], bare_is_acc: bool
    ) -> None:
        self.is_async, self.arguments = is_async(function), {"trl", "response_ids"}
        self._names_environments = "environments" in inspect.signature(function).parameters
        self._function, self._kwargs = function, kwargs
        self._bare_names = ("score", "acc") if bare_is_acc else ("score",)

    def call(self, samples: list[Sample]) -> Any:
        rows = [sample["trl"] for sample in samples]

        def log_extra(column: str, values: list[Any]) -> None:
            for row, value in zip(rows, values, strict=True):
                row.setdefault("logged", {})[str(column)] = to_json_value(value)

        names = dict.fromkeys(
            name for row in rows for name in row["columns"] if isinstance(name, str)
        )
        done, total = rows[0]["steps"]
        offered = {name: [row["columns"].get(name) for row in rows] for name in names} | {
            "prompts": [row["prompt"] for row in rows],
            "completions": [row["completion"] for row in rows],
            "completion_ids": [sample["response_ids"] for sample in samples],
            "trainer_state": SimpleNamespace(global_step=done, max_steps=total),
            "log_extra": log_extra,
            "log_metric": lambda name, value: log_extra(name, [value] * len(rows)),
        }
        environments = [row.get("environment") for row in rows]
        if self._names_environments or any(one is not None for one in environments):
            offered["environments"] = [
                None if one is None else SimpleNamespace(**one) for one in environments
            ]
        return self._function(**accepted_arguments(self._function, offered) | self._kwargs)

    def read(self, returned: Any, samples: list[Sample]) -> list[Result]:
        """As in TRL, None and NaN mean that the function does not apply to a response."""
        returned = to_json_value(list(returned) if inspect.isgenerator(returned) else returned)
        results = read_results(returned, samples, self._bare_names)
        for row, (value, sample) in enumerate(zip(returned, samples, strict=True)):
            logged = sample["trl"].pop("logged", {})
            if value is None or (isinstance(value, float) and math.isnan(value)):
                results[row] = NOT_APPLICABLE
            elif isinstance(fields := results[row], dict):
                results[row] = logged | fields
        return results
