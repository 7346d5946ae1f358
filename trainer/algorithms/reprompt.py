"""Build SDPO's teacher prompts, which add a successful response or the reward function's
feedback."""

import re
from collections import defaultdict
from typing import Any

import numpy as np

from config.errors import StopError
from config.schema import DISTILLATION, DistillationConfig
from rollout.batch import Batch, objects, shared_length
from trainer.data.encoding import truncate
from trainer.data.examples import Example
from trainer.data.prompts import PromptSet
from trainer.monitoring.meter import Meter

THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


def add_teacher_prompts(
    batch: Batch, prompts: PromptSet, config: DistillationConfig, context: int | None, meter: Meter
) -> Batch:
    """Add a prompt for each row, which is empty if there is no hint.

    `context` is the model's window in tokens.
    """
    group_ids, succeeded = batch.groups.tolist(), batch.scores >= config.success_reward_threshold
    solutions = _solutions(batch, np.flatnonzero(succeeded).tolist(), config)
    reported = [
        text
        if config.include_environment_feedback and isinstance(text, str) and text.strip()
        else None
        for text in batch.extras.get("feedback", [None] * len(batch))
    ]
    feedback = reported
    if config.environment_feedback_only_without_solution:
        feedback = [
            text if solution is None else None
            for solution, text in zip(solutions, reported, strict=True)
        ]
    hints = list(zip(group_ids, solutions, feedback, strict=True))
    distinct = list(dict.fromkeys(hint for hint in hints if hint[1:] != (None, None)))
    examples = [
        _reprompted(prompts, batch.prompts[hint[0]].row, *hint[1:], config) for hint in distinct
    ]
    limit = (
        min(config.max_reprompt_len, context - int(batch.lengths.max()))
        if context
        else config.max_reprompt_len
    )
    whole = dict(zip(distinct, prompts.encoder.encode(examples), strict=True))
    encoded = {
        hint: np.array(
            _fitted(ids, batch.prompts[hint[0]].token_ids.tolist(), limit, example, config),
            np.int32,
        )
        for (hint, ids), example in zip(whole.items(), examples, strict=True)
    }
    is_cut = [len(whole[hint]) > limit for hint in hints if hint in whole]
    fractions: dict[str, Any] = {
        "success_group_fraction": len(set(batch.groups[succeeded])) / len(batch.prompts),
        "success_sample_fraction": np.mean([solution is not None for solution in solutions]),
        "feedback_available_fraction": np.mean([text is not None for text in reported]),
        "feedback_used_fraction": np.mean([text is not None for text in feedback]),
        "reprompt_sample_fraction": float(np.mean([hint in encoded for hint in hints])),
        "reprompt_truncated_fraction": sum(is_cut) / max(1, len(is_cut)),
        "empty_target_batch": float(not encoded),
    }
    meter |= {f"self_distillation/{name}": value for name, value in fractions.items()}
    return batch.with_columns(
        teacher_prompts=objects([encoded.get(hint, np.zeros(0, np.int32)) for hint in hints])
    )


def _solutions(batch: Batch, successes: list[int], config: DistillationConfig) -> list[str | None]:
    """Return, for each row, the first successful response to its prompt."""
    group_ids, by_group = batch.groups.tolist(), defaultdict(list)
    for row in successes:
        by_group[group_ids[row]].append(row)

    def solution(row: int) -> str | None:
        for other in by_group[group_ids[row]]:
            if other != row or not config.dont_reprompt_on_self_success:
                text = batch.texts[other]
                return THINKING.sub("", text) if config.remove_thinking_from_demonstration else text
        return None

    return [solution(row) for row in range(len(batch))]


def _reprompted(
    prompts: PromptSet,
    row: int,
    solution: str | None,
    feedback: str | None,
    config: DistillationConfig,
) -> Example:
    example, escape_special_tokens = prompts[row], prompts.tokenizer.escape_special_tokens
    if solution is not None:
        solution = config.solution_template.format(
            successful_previous_attempt=escape_special_tokens(solution)
        )
    if feedback is not None:
        feedback = config.feedback_template.format(feedback_raw=escape_special_tokens(feedback))
    question = example.messages[-1]["content"]
    content = config.reprompt_template.format(
        prompt=question, solution=solution or "", feedback=feedback or ""
    )
    return example._replace(messages=[*example.messages[:-1], {"role": "user", "content": content}])


def _fitted(
    ids: list[int], student_ids: list[int], limit: int, example: Example, config: DistillationConfig
) -> list[int]:
    if len(ids) <= limit:
        return ids
    if config.reprompt_truncation == "error":
        raise StopError(
            f"{example.location}: the teacher's prompt has {len(ids)} tokens, and {limit} fit. "
            f"Raise {DISTILLATION}.max_reprompt_len, or set "
            f"{DISTILLATION}.reprompt_truncation=right."
        )
    # Both prompts end by opening the assistant's turn, without which the teacher would not expect
    # an answer.
    ending = min(shared_length([ids[::-1], student_ids[::-1]]), limit - 1)
    return (
        truncate(ids[: len(ids) - ending], limit - ending, config.reprompt_truncation)
        + ids[len(ids) - ending :]
    )
