"""Score the final answer, however it is marked. This is for rows that name no data source, and so no format."""

import re
from typing import Any

from reward.scorers import gsm8k
from reward.scorers.competition_math import marked_answer
from reward.scorers.equivalence import PLAIN_NUMBER, is_equivalent, last_boxed, normalise


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    """Score 1 if the final answer is equivalent to the ground truth, or to any item if that is a list."""
    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    truths = [truth.rpartition("####")[2] if isinstance(truth, str) else truth for truth in truths]
    answer = _final_answer(solution_str, numeric=all(PLAIN_NUMBER.fullmatch(str(truth).strip()) for truth in truths))
    correct = is_equivalent(answer, truths)
    return {"score": float(correct), "acc": correct, "pred": normalise(answer[:200])}


def _final_answer(response: str, numeric: bool) -> str:
    """Return the marked answer. Without one, return the last number if `numeric`, and else the last line."""
    reply = response.rpartition("</think>")[2]
    tagged = re.match(r"([^<]*)</answer>", reply.rpartition("<answer>")[2])
    for answer in (last_boxed(reply), tagged and tagged[1], gsm8k.extract_solution(reply), marked_answer(reply)):
        if answer is not None:
            return answer
    if numeric:
        return gsm8k.extract_solution(reply, "flexible") or ""
    last_line = reply.strip().rpartition("\n")[2]
    return last_line.rpartition("####")[2]
