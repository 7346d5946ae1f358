"""Score tool calls that are written as `Action:` and `Action Input:` lines."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

ACTION = re.compile(r"Action:[ \t]*([\w.-]+)")
ACTION_INPUT = re.compile(r"Action Input:\s*(?:```(?:json)?\s*)?(?=\{)")


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the actions and their inputs match the ground truth in any order. `feedback` says what differed."""
    calls = _parsed(ground_truth)
    expected_names = [call["Action"] for call in calls]
    expected_inputs = {name: value for call in calls for name, value in _parsed(call["Action_Input"] or {}).items()}
    names = ACTION.findall(solution_str)
    inputs_by_call = []
    for match in ACTION_INPUT.finditer(solution_str):
        with suppress(ValueError, RecursionError):
            given = json.JSONDecoder().raw_decode(solution_str, match.end())[0]
            inputs_by_call.append((next(reversed(ACTION.findall(solution_str, 0, match.start())), None), given))
    inputs = {name: value for _, given in inputs_by_call for name, value in given.items()}
    faults = []
    if Counter(names) != Counter(expected_names):
        faults.append(f"The actions were {_as_json(names)}, and should be {_as_json(expected_names)}.")
    if inputs != expected_inputs:
        faults.append(f"The inputs were {_as_json(inputs)}, and should be {_as_json(expected_inputs)}.")
    expected_by_call = [(call["Action"], _parsed(call["Action_Input"] or {})) for call in calls]
    misplaced = [call for call in expected_by_call if call[1] and call not in inputs_by_call]
    if misplaced and not faults:
        faults.append(f"The action {misplaced[0][0]} should have the input {_as_json(misplaced[0][1])}.")
    prediction = _as_json([sorted(names), inputs])
    return {"score": float(not faults), "acc": not faults, "pred": prediction, "feedback": " ".join(faults)}


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)[:2000].encode(errors="replace").decode()
