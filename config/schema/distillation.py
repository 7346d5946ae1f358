"""Settings of SDPO's teacher and loss."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import setting


@dataclass(frozen=True)
class DistillationConfig:
    full_logit_distillation: bool = setting(True, "Compare distributions; false reads the sampled token alone")
    distillation_topk: int | None = setting(100, "The student's likeliest tokens to compare; null is all", at_least=1)
    distillation_add_tail: bool = setting(True, "Compare the rest as one more token, instead of renormalising")
    alpha: float = setting(
        0.5, "0 is the forward KL, 1 the reverse KL, between is Jensen-Shannon", at_least=0, at_most=1
    )
    is_clip: float | None = setting(2.0, "Cap on the off-policy ratio that weights the loss; null is no ratio", above=0)
    teacher_path: str | None = setting(None, "A frozen teacher with the same vocabulary, which sees the plain prompt")
    teacher_regularization: Literal["ema", "trust-region"] = setting(
        "ema", "The teacher's weights follow the student's, or its logits mix the first and the present model's"
    )
    teacher_update_rate: float = setting(0.05, "The student's share, per step or in that mix", at_least=0, at_most=1)
    success_reward_threshold: float = setting(0.5, "Score from which a response serves as a demonstration")
    dont_reprompt_on_self_success: bool = setting(True, "A response is never its own demonstration")
    remove_thinking_from_demonstration: bool = setting(True, "Drop what stands between <think> and </think>")
    include_environment_feedback: bool = setting(True, "Show the teacher the reward function's feedback field")
    environment_feedback_only_without_solution: bool = setting(True, "Only if there is no demonstration")
    max_reprompt_len: int = setting(10240, "Limit on the teacher's prompt in tokens", at_least=1)
    reprompt_truncation: Literal["left", "right", "error"] = setting("right", "Which part of a longer one is cut")
    reprompt_template: str = setting(
        "{prompt}{solution}{feedback}\n\nWith that in mind, answer the question at the top correctly.",
        "The teacher's last message",
    )
    solution_template: str = setting("\nThis answer was right:\n\n{successful_previous_attempt}", "Its {solution}")
    feedback_template: str = setting("\nAn earlier try failed, with this report:\n\n{feedback_raw}", "Its {feedback}")

    @property
    def teacher_follows(self) -> bool:
        """Whether its weights change."""
        return not self.teacher_path and self.teacher_regularization == "ema" and self.teacher_update_rate > 0
