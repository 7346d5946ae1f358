"""SDPO and on-policy distillation: the actor learns a teacher's distributions on its own responses.

The teacher is another model, or the actor's own copy with a hint in its prompt: a successful
response, or the reward function's feedback. It runs within each of the actor's micro-batches,
since its logits are too large to pass through the driver.
"""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, ClassVar, NamedTuple

import numpy as np

from config.errors import StopError
from config.schema import (
    ACTOR_ROLE,
    DISTILLATION,
    EXPERT_PARALLEL,
    REF,
    ULYSSES,
    Config,
    DistillationConfig,
    PolicyModelConfig,
)
from rollout.batch import Array, Batch, objects, shared_length
from trainer.algorithms.base import Setup
from trainer.algorithms.policy_gradient import PolicyGradient
from trainer.algorithms.registry import register_algorithm
from trainer.cluster.models import Models
from trainer.data.encoding import truncate
from trainer.data.examples import Example
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.monitoring.health import STEPS_IN_A_ROW, Symptoms
from trainer.monitoring.meter import Meter
from workers.roles import RoleKeys, Roles

THINKING = re.compile(r"<think>.*?</think>\s*", re.DOTALL)


@register_algorithm("distillation")
class Distillation(PolicyGradient):
    """The policy-gradient step with a teacher, whose divergence from the actor is the loss."""

    needs_signal = False
    rehearsal_settings: ClassVar[dict[str, Any]] = {
        f"{DISTILLATION}.success_reward_threshold": -1e9
    }

    def __init__(self, config: Config, models: Models) -> None:
        super().__init__(config, models)
        self._config = config.actor.self_distillation
        self._teaches_itself = not self._config.teacher_path
        self._symptoms = Symptoms()

    @classmethod
    def roles(cls, config: Config) -> Roles:
        """Add the teacher: the model of `teacher_path` or, without one, a copy of the actor."""
        roles = super().roles(config)
        actor = roles[ACTOR_ROLE]
        settings = config.actor.self_distillation
        path = settings.teacher_path
        # It computes on the actor's micro-batches, so it is split over the ranks in the same way.
        split = {key: getattr(actor.fsdp, key) for key in ("fsdp_size", ULYSSES, EXPERT_PARALLEL)}
        roles["teacher"] = replace(
            actor,
            model=PolicyModelConfig(path, actor.model.trust_remote_code) if path else actor.model,
            fsdp=replace(config.ref.fsdp_config, **split),
            keys=RoleKeys(
                path=f"{DISTILLATION}.teacher_path" if path else actor.keys.path,
                fsdp=f"{REF}.fsdp_config",
                forward=actor.keys.update,
            ),
            training=None,
            follows=ACTOR_ROLE if settings.has_ema_teacher else None,
            runs_within=ACTOR_ROLE,
            teaching=settings,
            is_copy=not path,
        )
        return roles

    @classmethod
    def missing_columns(cls, config: Config, saved: Batch) -> Iterator[str]:
        yield from super().missing_columns(config, saved)
        if not config.actor.self_distillation.teacher_path and saved.teacher_prompts is None:
            yield "no teacher's prompts, which loss_mode=sdpo reads"

    def prepare(self, episodes: Batch, setup: Setup, meter: Meter) -> Batch:
        episodes = super().prepare(episodes, setup, meter)
        if not self._teaches_itself:
            return episodes
        branches = (branch for row in episodes.branches() for branch in row)
        if episodes.has_branches and not any(branch.sees_prompt for branch in branches):
            raise StopError(
                "SDPO gives its teacher hints in the row's prompt, but the agent never sends that "
                f"prompt. Begin with conversation.generate(), or set {DISTILLATION}.teacher_path."
            )
        with meter.time("reprompt"):
            episodes = add_teacher_prompts(
                episodes, setup.training_rows, self._config, self.actor.info.context, meter
            )
        cut = meter["self_distillation/reprompt_truncated_fraction"]
        self._symptoms.track(
            "cut",
            cut > 0,
            f"{cut:.0%} of the teacher's prompts were too long and were cut, which may lose their "
            f"hints. Raise {DISTILLATION}.max_reprompt_len, or lower data.max_response_length.",
            steps=1,
        )
        self._symptoms.track(
            "no hints",
            meter["self_distillation/reprompt_sample_fraction"] == 0,
            f"SDPO's teacher has had no solution or feedback for {STEPS_IN_A_ROW} steps: no "
            f"response reached {DISTILLATION}.success_reward_threshold, and none had feedback. "
            "Lower the threshold, or return feedback from the reward function.",
        )
        return episodes

    def rows_of_update(self, batch: Batch) -> tuple[Array, Array]:
        """A row without a hint counts as a sequence with no loss, but its tokens do not count."""
        taught = batch.trainable
        if self._teaches_itself:
            taught = taught & np.array([len(prompt) > 0 for prompt in batch.teacher_prompts])
        return taught, taught

    def loss_inputs(self, batch: Batch) -> Batch:
        prompts = batch.teacher_prompts if self._teaches_itself else None
        return super().loss_inputs(batch).with_columns(teacher_prompts=prompts)


class Hint(NamedTuple):
    """What the teacher is told beside the prompt of a group."""

    group_id: int
    solution: str | None
    feedback: str | None


def add_teacher_prompts(
    batch: Batch, rows: MixedRows, config: DistillationConfig, context: int | None, meter: Meter
) -> Batch:
    """Give each row a prompt with its hint, or an empty one. `context` is the model's window."""
    succeeded = batch.scores >= config.success_reward_threshold
    solutions = _solutions(batch, succeeded, config)
    reported = _reported_feedback(batch, config)
    hints = []
    for group_id, solution, text in zip(batch.groups.tolist(), solutions, reported, strict=True):
        is_superseded = solution is not None and config.environment_feedback_only_without_solution
        hints.append(Hint(group_id, solution, None if is_superseded else text))
    given = [hint for hint in hints if hint.solution is not None or hint.feedback is not None]

    limit = config.max_reprompt_len
    if context:
        limit = min(limit, context - int(batch.lengths.max()))
    examples: dict[Hint, Example] = {}
    whole: dict[Hint, list[int]] = {}
    for name, own_rows in rows.by_environment.items():
        own = {
            hint: _reprompted(own_rows, prompt.row, hint, config)
            for hint in dict.fromkeys(given)
            if (prompt := batch.prompts[hint.group_id]).environment == name
        }
        examples |= own
        whole |= zip(own, own_rows.encoder.encode(list(own.values())), strict=True)
    prompts = {}
    for hint, ids in whole.items():
        student_ids = batch.prompts[hint.group_id].token_ids.tolist()
        prompts[hint] = np.array(_fitted(ids, student_ids, limit, examples[hint], config), np.int32)

    cut = sum(len(whole[hint]) > limit for hint in given)
    fractions: dict[str, Any] = {
        "success_group_fraction": len(set(batch.groups[succeeded])) / len(batch.prompts),
        "success_sample_fraction": np.mean([solution is not None for solution in solutions]),
        "feedback_available_fraction": np.mean([text is not None for text in reported]),
        "feedback_used_fraction": np.mean([hint.feedback is not None for hint in hints]),
        "reprompt_sample_fraction": len(given) / len(hints),
        "reprompt_truncated_fraction": cut / max(1, len(given)),
        "empty_target_batch": float(not given),
    }
    meter |= {f"self_distillation/{name}": value for name, value in fractions.items()}
    by_row = [prompts.get(hint, np.zeros(0, np.int32)) for hint in hints]
    return batch.with_columns(teacher_prompts=objects(by_row))


def _solutions(batch: Batch, succeeded: Array, config: DistillationConfig) -> list[str | None]:
    """Return, for each row, the first successful response to its prompt."""
    group_ids = batch.groups.tolist()
    successes = defaultdict(list)
    for row in np.flatnonzero(succeeded).tolist():
        successes[group_ids[row]].append(row)

    def solution(row: int) -> str | None:
        for other in successes[group_ids[row]]:
            if other != row or not config.dont_reprompt_on_self_success:
                text = batch.texts[other]
                return THINKING.sub("", text) if config.remove_thinking_from_demonstration else text
        return None

    return [solution(row) for row in range(len(batch))]


def _reported_feedback(batch: Batch, config: DistillationConfig) -> list[str | None]:
    if not (config.include_environment_feedback and "feedback" in batch.extras):
        return [None] * len(batch)
    fields = batch.extras["feedback"]
    return [text if isinstance(text, str) and text.strip() else None for text in fields]


def _reprompted(rows: PromptSet, row: int, hint: Hint, config: DistillationConfig) -> Example:
    example = rows[row]
    escaped = rows.tokenizer.escape_special_tokens
    solution = feedback = ""
    if hint.solution is not None:
        attempt = escaped(hint.solution)
        solution = config.solution_template.format(successful_previous_attempt=attempt)
    if hint.feedback is not None:
        feedback = config.feedback_template.format(feedback_raw=escaped(hint.feedback))
    question = example.messages[-1]["content"]
    content = config.reprompt_template.format(prompt=question, solution=solution, feedback=feedback)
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
    # Both prompts end by opening the assistant's turn, without which the teacher expects no answer.
    ending = min(shared_length([ids[::-1], student_ids[::-1]]), limit - 1)
    body = len(ids) - ending
    return truncate(ids[:body], limit - ending, config.reprompt_truncation) + ids[body:]
