"""Call a reward function in whichever form it was written, and read what it returns."""

import inspect
import json
import math
from collections.abc import Callable, Iterable, Mapping
from types import ModuleType
from typing import Any

from config.errors import UserError
from config.failures import Failure
from config.user_code import accepted_arguments
from tandem_internal.json_values import to_json_value

KEY = "custom_reward_function"
PLURALS = {
    "data_source": "data_sources",
    "solution_str": "solution_strs",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
"""The standard arguments of a reward function, with their names in a batch function."""
OPTIONAL = {"prompt": "prompts", "messages": "messages", "response_ids": "response_ids"}
"""The arguments that a function gets only if it names them and has no value of its own for them."""
EASYR1_REWARD_TYPES = {"reward_inputs": "batch", "reward_input": "sequential"}
"""The form of an EasyR1 reward function, by the name of its first parameter."""
TOKEN_REWARDS = "\0token_rewards"
"""The field in which a reward for each token reaches the driver. No user's has this name."""
IS_BARE = "\0is_bare"
"""The field that marks a result whose `acc` is only a copy of a bare number."""
LONGEST_TEXT, LARGEST_FIELD = 100_000, 2**20
"""The characters that a field may have: as text, and as any other value written in JSON."""
Sample = dict[str, Any]
"""One response to score: the arguments of a reward function, by their singular names."""
Fields = dict[str, Any]
"""The result for one response: JSON values by name, which always include `score`."""
Result = Fields | Failure
NOT_APPLICABLE = Failure(
    "No reward function gave this response a score: each returned None. To score such responses, "
    "return 0.",
    "policy",
)


def is_async(function: Any) -> bool:
    return inspect.iscoroutinefunction(function) or inspect.iscoroutinefunction(
        type(function).__call__
    )


class RewardFunction:
    """A reward function that may be sync or async, and may score one response or a batch.

    `kwargs` are the user's `reward_kwargs`. With `bare_is_acc`, a result that is a bare number is
    also reported as `acc`.
    """

    def __init__(
        self, function: Callable[..., Any], kwargs: dict[str, Any], batch: bool, bare_is_acc: bool
    ) -> None:
        signature = inspect.signature(function)
        self.is_async = is_async(function)
        self.is_batch = batch or any(name in signature.parameters for name in PLURALS.values())
        offered = {plural if self.is_batch else name: name for name, plural in PLURALS.items()}
        self._parameters = accepted_arguments(function, offered)
        for name, plural in OPTIONAL.items():
            offered[spelling := plural if self.is_batch else name] = name
            parameter = signature.parameters.get(spelling)
            is_open = parameter and (
                parameter.default is None or parameter.default is parameter.empty
            )
            if is_open and spelling not in kwargs:
                self._parameters[spelling] = name
        self.arguments = set(self._parameters.values())
        """The singular names of the arguments that it takes."""
        self._bare_names = ("score", "acc") if bare_is_acc else ("score",)
        self._function = function
        self._kwargs = kwargs
        try:
            signature.bind(**dict.fromkeys(self._parameters) | kwargs)
        except TypeError as error:
            raise UserError(
                f"{KEY}: {getattr(function, '__name__', 'the function')}{signature} cannot be "
                f"called: {error}. It is offered {', '.join(offered)} and the entries of "
                f"{KEY}.reward_kwargs, all by name."
            ) from None

    def call(self, samples: list[Sample]) -> Any:
        """Call the function, and return its raw result.

        Unless `is_batch`, there must be exactly one sample.
        """
        arguments = {
            parameter: [sample[name] for sample in samples] if self.is_batch else samples[0][name]
            for parameter, name in self._parameters.items()
        }
        return self._function(**arguments | self._kwargs)

    def read(self, returned: Any, samples: list[Sample]) -> list[Result]:
        """Convert a raw result into each sample's fields, or a message on what is wrong."""
        return read_results(returned if self.is_batch else [returned], samples, self._bare_names)


def read_results(returned: Any, samples: list[Sample], bare_names: tuple[str, ...]) -> list[Result]:
    if not isinstance(returned, Iterable) or len(results := list(returned)) != len(samples):
        count = (
            len(results) if isinstance(returned, Iterable) else f"{returned!r:.60}, and no list of"
        )
        raise ValueError(
            f"The reward function returned {count} results for {len(samples)} responses."
        )
    return [
        read_result(result, bare_names, sample.get("response_ids"))
        for result, sample in zip(results, samples, strict=True)
    ]


def read_result(
    result: Any, bare_names: tuple[str, ...], token_ids: list[int] | None = None
) -> Result:
    """Return the fields of one result, or a message if it has no finite score.

    A bare number gets `bare_names`.

    If the function has seen `token_ids`, its score may be a list with a reward for each.
    """
    if isinstance(result, Mapping):
        fields = {str(name): to_json_value(value) for name, value in result.items()}
        if "score" not in fields:
            return Failure(
                "The reward function returned a dict without 'score'. It has: "
                f"{', '.join(fields):.300}."
            )
    else:
        fields = dict.fromkeys(bare_names, to_json_value(result))
    # A tensor with one element.
    while isinstance(fields["score"], list) and len(fields["score"]) == 1:
        fields = {
            name: value[0] if value == fields["score"] else value for name, value in fields.items()
        }
    per_token = fields["score"] if isinstance(fields["score"], list) else []
    if per_token and all(isinstance(one, int | float) for one in per_token):
        if len(per_token) != len(token_ids or ()):
            counted = (
                "a list, without taking response_ids"
                if token_ids is None
                else f"{len(per_token)} rewards for {len(token_ids)} tokens"
            )
            return Failure(
                f"The reward function gave {counted}. A list must have one reward for each of "
                "response_ids."
            )
        fields = (fields if isinstance(result, Mapping) else {}) | {
            "score": sum(per_token),
            TOKEN_REWARDS: per_token,
        }
    if not isinstance(fields["score"], int | float) or not math.isfinite(fields["score"]):
        return Failure(
            f"The reward function gave the score {fields['score']!r:.100}, which is not a finite "
            "number."
        )
    if "acc" in fields and not isinstance(result, Mapping):
        return fields | {IS_BARE: True}
    return {
        name: value if name == TOKEN_REWARDS else _within_limit(value)
        for name, value in fields.items()
    }


def _within_limit(value: Any) -> Any:
    """Shorten a huge field, which each step would otherwise copy, search for secrets and store."""
    if isinstance(value, str) and len(value) > LONGEST_TEXT:
        return f"{value[:LONGEST_TEXT]}... ({len(value) - LONGEST_TEXT:,} more characters were cut)"
    if isinstance(value, list | dict) and (size := len(json.dumps(value))) > LARGEST_FIELD:
        return (
            f"(This field was dropped, since it has {size:,} characters. The limit is "
            f"{LARGEST_FIELD:,}.)"
        )
    return value


def adapt_easyr1_function(function: Callable[..., Any], module: ModuleType) -> Callable[..., Any]:
    """Wrap a reward function of EasyR1's form so that it takes verl's arguments.

    Any other is returned as it is.
    """
    first_parameter = next(iter(inspect.signature(function).parameters), "")
    reward_type = getattr(module, "REWARD_TYPE", EASYR1_REWARD_TYPES.get(first_parameter))
    if not reward_type:
        return function

    # Both name the data source, which keeps it out of `kwargs`.
    def single(
        solution_str: str, ground_truth: Any, extra_info: Any, data_source: str, **kwargs: Any
    ) -> Any:
        return _with_score(
            function(_reward_input(solution_str, ground_truth, extra_info), **kwargs)
        )

    def batch(
        solution_strs: list[str],
        ground_truths: Any,
        extra_infos: Any,
        data_sources: Any,
        **kwargs: Any,
    ) -> Any:
        inputs = list(map(_reward_input, solution_strs, ground_truths, extra_infos))
        return list(map(_with_score, function(inputs, **kwargs)))

    return batch if reward_type == "batch" else single


def _reward_input(response: str, ground_truth: Any, extra_info: dict[str, Any]) -> dict[str, Any]:
    return {
        "response": response,
        "response_length": extra_info["response_length"],
        "ground_truth": ground_truth,
    }


def _with_score(result: Any) -> Any:
    """Add `score` and `acc` to a result that has EasyR1's `overall` and `accuracy`."""
    if not isinstance(result, dict) or "overall" not in result:
        return result
    accuracy = {"acc": result["accuracy"]} if "accuracy" in result else {}
    return {"score": result["overall"], **accuracy, **result}
