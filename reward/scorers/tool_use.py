"""Score tool calls that are written as `Action:` and `Action Input:` lines."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

ACTION = re.compile(r"Action:[ \t]*([\w.-]+)")
ACTION_INPUT = re.compile(r"Action Input:\s*(?:```(?:json)?\s*)?(?=\{)")
MORE_INPUTS = "Each action should have exactly one input."


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the actions and their inputs match the ground truth in any order.

    `feedback` says what differed.
    """
    expected_by_call = [
        (call["Action"], _parsed(call["Action_Input"] or {})) for call in _parsed(ground_truth)
    ]
    expected_names = [name for name, _ in expected_by_call]
    expected_inputs = {key: value for _, given in expected_by_call for key, value in given.items()}
    names = ACTION.findall(solution_str)
    inputs_by_call = list(_inputs_by_call(solution_str))
    inputs = {name: value for _, given in inputs_by_call for name, value in given.items()}
    faults = []
    if Counter(names) != Counter(expected_names):
        faults.append(
            f"The actions were {_as_json(names)}, and should be {_as_json(expected_names)}."
        )
    is_exact = _counted(inputs_by_call) == _counted(expected_by_call)
    if not is_exact and inputs != expected_inputs:
        faults.append(
            f"The inputs were {_as_json(inputs)}, and should be {_as_json(expected_inputs)}."
        )
    if not (is_exact or faults):
        missing = (call for call in expected_by_call if _counted([call]) - _counted(inputs_by_call))
        name, wanted = next(missing, (None, None))
        faults.append(
            f"The action {name} should have the input {_as_json(wanted)}." if name else MORE_INPUTS
        )
    return {
        "score": float(not faults),
        "acc": not faults,
        "pred": _as_json([sorted(names), inputs]),
        "feedback": " ".join(faults),
    }


def _inputs_by_call(text: str) -> Iterator[tuple[str | None, dict[str, Any]]]:
    """Yield each input with the name of the action before it."""
    name = None
    for match in re.finditer(f"{ACTION.pattern}|{ACTION_INPUT.pattern}", text):
        name = match[1] or name
        if not match[1]:
            with suppress(ValueError, RecursionError):
                given = json.JSONDecoder().raw_decode(text, match.end())[0]
                _comparable(given)  # This raises if it is nested too deeply to be compared.
                yield name, given


def _counted(calls: list[tuple[Any, dict[str, Any]]]) -> Counter[Any]:
    return Counter((name, _comparable(given)) for name, given in calls if given)


def _comparable(value: Any) -> Any:
    """Return a value of JSON in a form that has a hash, and in which true is not 1."""
    if isinstance(value, dict):
        return frozenset((name, _comparable(item)) for name, item in value.items())
    if isinstance(value, list):
        return "list", *(_comparable(item) for item in value)
    return isinstance(value, bool), value


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _as_json(value: Any) -> str:
    return (
        json.dumps(value, ensure_ascii=False, sort_keys=True)[:2000]
        .encode(errors="replace")
        .decode()
    )
