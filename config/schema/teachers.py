"""Settings for on-policy distillation from other models: verl's `distillation` section."""

from dataclasses import dataclass
from typing import Literal

from config.schema.fields import section, setting
from config.schema.keys import TEACHER_LOSS
from config.schema.server import RequestConfig, ServedConfig

LossMode = Literal["k1", "kl", "abs", "k2", "mse", "k3", "low_var_kl", "forward_kl_topk"]


@dataclass(frozen=True)
class TeacherConfig(ServedConfig):
    """One teacher."""

    key: list[str] = setting([])
    """Value, or list of values, of the column teacher_key whose rows this teacher takes."""
    model_path: str | None = setting(None)
    """Teacher model: a Hugging Face Hub id or a local folder."""


@dataclass(frozen=True)
class TeacherLossConfig:
    """The loss between the student and its teacher."""

    loss_mode: LossMode = setting("k3")
    """An estimator of the reverse KL on the sampled token, or the forward KL over the teacher's top
    k tokens."""
    topk: int | None = setting(32, at_least=1)
    """Number of the teacher's likeliest tokens that forward_kl_topk compares."""
    use_task_rewards: bool = setting(True)
    """Add the policy loss of the task's rewards; false learns from the teacher alone."""
    distillation_loss_coef: float = setting(1.0, at_least=0)
    """Coefficient of the distillation loss beside the policy loss."""
    loss_max_clamp: float | None = setting(None, above=0)
    """Upper bound on the size of each token's distillation loss."""
    log_prob_min_clamp: float | None = setting(None, at_most=0)
    """Lower bound on both models' log-probs in forward_kl_topk."""
    use_policy_gradient: bool = setting(False)
    """Use each token's negated loss as its advantage in PPO's loss, instead of backpropagating
    it."""
    policy_loss_mode: Literal["vanilla"] = setting("vanilla")
    """Policy loss that takes those advantages."""
    clip_ratio: float = setting(0.2, at_least=0)
    """That loss's clip range, the default of both clip_ratio_low and clip_ratio_high."""
    clip_ratio_low: float = setting(0.2, at_least=0, follows=f"{TEACHER_LOSS}.clip_ratio")
    """That loss clips the probability ratio from below at 1 - clip_ratio_low."""
    clip_ratio_high: float = setting(0.2, at_least=0, follows=f"{TEACHER_LOSS}.clip_ratio")
    """That loss clips the probability ratio from above at 1 + clip_ratio_high."""

    @property
    def top_k(self) -> int:
        """How many of its likeliest tokens a teacher gives. With 0, it gives the sampled one."""
        return (self.topk or 0) if self.loss_mode == "forward_kl_topk" else 0


@dataclass(frozen=True)
class TeachersConfig:
    """The `distillation` section: the teachers, which rows each takes, and the loss."""

    enabled: bool = setting(False)
    """Distill from the models in teacher_models, on the student's own responses."""
    teacher_models: dict[str, TeacherConfig] = setting({})
    """The teachers, by names of your choice. Each takes key, model_path, url, served_model_name and
    api_key_env."""
    teacher_key: str = setting("data_source")
    """Column whose value chooses a row's teacher, if there are several."""
    distillation_loss: TeacherLossConfig = section(TeacherLossConfig)
    requests: RequestConfig = section(RequestConfig)

    @property
    def teachers(self) -> dict[str, TeacherConfig]:
        """The teachers that a run uses, without the empty entry of verl's default config."""
        entries = self.teacher_models.items() if self.enabled else ()
        empty = "teacher_model", TeacherConfig()
        return dict(entry for entry in entries if entry != empty)

    @property
    def replaces_rewards(self) -> bool:
        """Whether the student learns from its teachers alone."""
        return self.enabled and not self.distillation_loss.use_task_rewards
