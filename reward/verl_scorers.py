"""The helpers of verl's `reward_score` package that have no counterpart among Tandem's scorers."""

import re
from typing import Any

from reward.scorers import gsm8k
from reward.scorers.boxes import last_boxed
from reward.scorers.competition_math import boxed_score, marked_answer, signed_score
from reward.scorers.equivalence import is_equivalent
from tandem_internal.tool_classes import BaseTool, ToolResponse

# Minerva's normalisation (Lewkowycz et al., 2022, appendix D). The order matters.
REPLACED = {"an ": "", "a ": "", ".$": "$", r"\$": "", r"\ ": "", " ": "", "mbox": "text"}
REPLACED |= {r",\text{and}": ",", r"\text{and}": ",", r"\text{m}": r"\text{}"}
REMOVED_WORDS = r"""square ways integers dollars mph inches hours km units \ldots sue points feet
    minutes digits cents degrees cm gm pounds meters meals edges students childrentickets multiples
    \text{s} \text{.}"""
REMOVED_MARKUP = r'\text{} \mathrm{th} ^\circ ^{\circ} \; ,\! {,} " \dots'
REMOVED = [
    *REMOVED_WORDS.split(),
    "\\text{\ns}",
    r"\text{}^2",
    r"\text{}^3",
    "\\text{\n}",
    *REMOVED_MARKUP.split(),
]
REWRITTEN = {
    r".*?\$(.*?)\$.*": r"$\1$",
    **{rf"\\{command}\{{(.*?)\}}": r"\1" for command in ("text", "textbf", "overline")},
    r"\\boxed\{(.*)\}": r"\1",
    r"frac([^{])(.)": r"frac{\1}{\2}",
    r"sqrt([^{])": r"sqrt{\1}",
    r"\$": "",
}
STRICT_BOX_CHARACTERS = 100


def normalize_final_answer(final_answer: str) -> str:
    """Return Minerva's normal form of an answer.

    It drops units, so Tandem's own scorers do not use it.
    """
    answer = final_answer.rpartition("=")[2]
    for text, replacement in (REPLACED | dict.fromkeys(REMOVED, "")).items():
        answer = answer.replace(text, replacement)
    for pattern, replacement in REWRITTEN.items():
        answer = re.sub(pattern, replacement, answer)
    digits = answer.replace(",", "")
    return digits if digits.isdigit() else answer.strip()


def last_boxed_only_string(string: str) -> str | None:
    """Return the last box together with its command."""
    content = last_boxed(string)
    return None if content is None else f"\\boxed{{{content}}}"


def is_equiv(str1: str | None, str2: str | None, verbose: bool = False) -> bool:
    """Return whether the answer `str1` equals the ground truth `str2`."""
    return str1 is str2 if str1 is None or str2 is None else is_equivalent(str1, str2)


def dapo_score(
    solution_str: str,
    ground_truth: Any,
    strict_box_verify: bool = False,
    pause_tokens_index: list[int] | None = None,
) -> dict[str, Any]:
    """Score what follows `Answer:`, or else a box at the very end.

    With `strict_box_verify`, only that box counts.
    """
    if not strict_box_verify and (answer := marked_answer(solution_str)) is not None:
        return signed_score(answer, ground_truth)
    result, box = is_correct_strict_box(solution_str[-300:], ground_truth, pause_tokens_index)
    if box is None and not strict_box_verify:
        return signed_score(None, ground_truth)
    return {"score": float(result), "acc": result == 1, "pred": box}


def verify(solution_str: str, answer: Any, *args: Any, **kwargs: Any) -> tuple[bool, str | None]:
    """Return whether `dapo_score` takes the response for right, and the answer that it read."""
    result = dapo_score(solution_str, answer, *args, **kwargs)
    return result["acc"], result["pred"]


def is_correct_strict_box(
    pred: str, gt: Any, pause_tokens_index: list[int] | None = None
) -> tuple[int, str | None]:
    """Return 1 if a box at the end holds exactly the ground truth, else -1, and its content."""
    end = pause_tokens_index[-1] if pause_tokens_index else 0
    box = last_boxed(pred[end - STRICT_BOX_CHARACTERS :])
    return (1 if box == str(gt) else -1), box


def is_correct_minerva(
    solution_str: str, gt: Any, gt_need_extract: bool = False
) -> tuple[bool, str]:
    """Return whether what follows `Answer:` is right, and that answer.

    A boxed ground truth is always understood.
    """
    result = signed_score(marked_answer(solution_str), gt)
    return result["acc"], result["pred"]


def math_verify_score(
    model_output: str, ground_truth: Any, timeout_score: float = 0, timeout: float = 30.0
) -> float:
    """Score the last box, or else what follows `Answer:`."""
    answer = last_boxed(model_output) or marked_answer(model_output)
    return float(signed_score(answer, ground_truth)["acc"])


def prime_score(model_output: str, ground_truth: Any) -> tuple[bool, bool, str]:
    """Return whether the last box is right, whether there is one, and its content."""
    box = last_boxed(model_output)
    return is_equiv(box, str(ground_truth)), box is not None, box or ""


def batched_score(
    data_sources: Any, solution_strs: list[str], ground_truths: Any, extra_infos: Any
) -> list[float]:
    """Score the last box of each response."""
    return list(map(boxed_score, solution_strs, ground_truths))


class Gsm8kTool(BaseTool):
    """The tool of verl's multi-turn example, which says whether an answer is right."""

    async def execute(
        self, instance_id: str, parameters: dict[str, Any], **kwargs: Any
    ) -> tuple[ToolResponse, float, dict]:
        given = kwargs["agent_data"].tools_kwargs.get(self.name) or {}
        if (truth := (given.get("create_kwargs") or {}).get("ground_truth")) is None:
            raise ValueError(
                f"the row has no extra_info.tools_kwargs.{self.name}.create_kwargs.ground_truth"
            )
        score = gsm8k.compute_score(str(parameters.get("answer")), truth, "flexible")
        return ToolResponse(text=f"That answer is {'right' if score else 'wrong'}."), score, {}
