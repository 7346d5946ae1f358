"""Tool calls written as `Action:` and `Action Input:` lines. The feedback says what differed."""

import json
import re
from collections import Counter
from contextlib import suppress
from typing import Any

ACTION = re.compile(r"Action:[ \t]*([\w.-]+)")
ACTION_INPUT = re.compile(r"Action Input:\s*(?:```(?:json)?\s*)?(?=\{)")


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    calls = _parsed(ground_truth)
    wanted_names = [call["Action"] for call in calls]
    wanted = {name: value for call in calls for name, value in _parsed(call["Action_Input"] or {}).items()}
    names = ACTION.findall(solution_str)
    given: dict[str, Any] = {}
    for found in ACTION_INPUT.finditer(solution_str):
        with suppress(ValueError, RecursionError):
            given |= json.JSONDecoder().raw_decode(solution_str, found.end())[0]
    faults = []
    if Counter(names) != Counter(wanted_names):
        faults.append(f"The actions were {_shown(names)}, and should be {_shown(wanted_names)}.")
    if given != wanted:
        faults.append(f"The inputs were {_shown(given)}, and should be {_shown(wanted)}.")
    return {
        "score": float(not faults),
        "acc": not faults,
        "pred": _shown([sorted(names), given]),
        "feedback": " ".join(faults),
    }


def _parsed(value: Any) -> Any:
    return json.loads(value) if isinstance(value, str) else value


def _shown(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, sort_keys=True)[:2000].encode(errors="replace").decode()
