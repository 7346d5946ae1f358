"""Settings for SDPO's teacher and loss."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import setting


@dataclass(frozen=True)
class DistillationConfig:
    """The teacher and the loss of self-distillation (SDPO)."""

    full_logit_distillation: bool = setting(True)
    """Distill the teacher's distribution over tokens; false uses only the sampled token's
    log-prob."""
    distillation_topk: int | None = setting(100, at_least=1)
    """Distill only over the student's top-k tokens; null uses the full vocabulary."""
    distillation_add_tail: bool = setting(True)
    """Treat the probability outside the top k as one extra token instead of renormalizing."""
    alpha: float = setting(0.5, at_least=0, at_most=1)
    """Divergence to minimize: 0 is forward KL, 1 is reverse KL, and values between are
    Jensen-Shannon."""
    is_clip: float | None = setting(2.0, above=0)
    """Upper clip of the importance ratio that weights the loss; null turns the weighting off."""
    teacher_path: str | None = setting(None)
    """Frozen teacher model with the same vocabulary, which sees the original prompt; null is
    self-distillation."""
    teacher_regularization: Literal["ema", "trust-region"] = setting("ema")
    """With ema, the teacher's weights are a moving average of the student's. With trust-region, its
    logits mix those of the initial and the current model."""
    teacher_update_rate: float = setting(0.05, at_least=0, at_most=1)
    """Weight of the student in each step's EMA update, or in the trust-region mix."""
    success_reward_threshold: float = setting(0.5)
    """Minimum score for a response to serve as a demonstration."""
    dont_reprompt_on_self_success: bool = setting(True)
    """Never use a response as its own demonstration."""
    remove_thinking_from_demonstration: bool = setting(True)
    """Remove the text between <think> and </think> from a demonstration."""
    include_environment_feedback: bool = setting(True)
    """Show the teacher the feedback field of the reward function's result."""
    environment_feedback_only_without_solution: bool = setting(True)
    """Show the feedback only if there is no demonstration."""
    max_reprompt_len: int = setting(10240, at_least=1)
    """Maximum length of the teacher's prompt in tokens."""
    reprompt_truncation: Literal["left", "right", "error"] = setting("right")
    """Which side of an overlong teacher prompt is cut off; error refuses the prompt instead."""
    reprompt_template: str = setting(
        "{prompt}{solution}{feedback}\n\nWith that in mind, answer the question at the top "
        "correctly."
    )
    """Template for the last message of the teacher's prompt."""
    solution_template: str = setting("\nThis answer was right:\n\n{successful_previous_attempt}")
    """Template for the {solution} field of reprompt_template."""
    feedback_template: str = setting("\nAn earlier try failed, with this report:\n\n{feedback_raw}")
    """Template for the {feedback} field of reprompt_template."""

    @property
    def has_ema_teacher(self) -> bool:
        """Whether the teacher's weights are updated, as a moving average of the student's."""
        return (
            not self.teacher_path
            and self.teacher_regularization == "ema"
            and self.teacher_update_rate > 0
        )
