"""For rows that name no data source, whose prompts may ask for any form: the final answer, however it is marked."""

import re
from typing import Any

from reward.scorers import dapo, gsm8k
from reward.scorers.equivalence import PLAIN_NUMBER, is_equivalent, last_boxed, normalise


def compute_score(solution_str: str, ground_truth: Any) -> dict[str, Any]:
    truths = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    truths = [truth.rpartition("####")[2] if isinstance(truth, str) else truth for truth in truths]
    answer = _final_answer(solution_str, numeric=all(PLAIN_NUMBER.fullmatch(str(truth).strip()) for truth in truths))
    correct = is_equivalent(answer, truths)
    return {"score": float(correct), "acc": correct, "pred": normalise(answer[:200])}


def _final_answer(response: str, numeric: bool) -> str:
    response = response.rpartition("</think>")[2]
    tagged = re.match(r"([^<]*)</answer>", response.rpartition("<answer>")[2])
    last_line = response.strip().rpartition("\n")[2]
    for answer in (
        last_boxed(response),
        tagged and tagged[1],
        gsm8k.extract_solution(response),
        dapo.marked_answer(response),
    ):
        if answer is not None:
            return answer
    return (gsm8k.extract_solution(response, "flexible") or "") if numeric else last_line.rpartition("####")[2]
