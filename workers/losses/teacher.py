"""verl's distillation losses, between the actor and the teacher's log-probs in the batch.

Both sides are taken over the whole vocabulary at a temperature of 1, which is all that a server
gives. So a student that equals its teacher has no loss, however its responses were sampled.
"""

from dataclasses import replace

from torch import Tensor

from config.schema import ActorConfig, RolloutCorrectionConfig, TeacherLossConfig
from rollout.batch import Batch
from workers.losses.aggregation import Rows, Totals, aggregate
from workers.losses.kl import kl_estimate
from workers.losses.objectives import Loss, actor_loss, like, old_policy, token_sums
from workers.losses.policy import PolicyInputs, vanilla

METRICS = "distillation/"
# verl's distillation loss has no key for the dual clip, and takes PPO's default.
DUAL_CLIP = 3.0


def teacher_loss(
    outputs: dict[str, Tensor],
    batch: Batch,
    totals: Totals,
    config: TeacherLossConfig,
    actor: ActorConfig,
    correction: RolloutCorrectionConfig,
) -> Loss:
    """Return the distillation loss, together with the actor's usual one if task rewards count."""
    log_probs, student = outputs["log_probs"], outputs["listed_log_probs"]
    rows = Rows(batch, student.device)
    per_token, metrics = _divergence(student, like(student, batch.teacher_log_probs), config)
    if config.loss_max_clamp:
        per_token = per_token.clamp(-config.loss_max_clamp, config.loss_max_clamp)
    if config.use_policy_gradient:
        old_log_probs, weights = old_policy(log_probs, batch, rows, correction)
        inputs = PolicyInputs(log_probs, old_log_probs, -per_token.detach(), rows)
        with_own_clips = replace(
            actor,
            clip_ratio_low=config.clip_ratio_low,
            clip_ratio_high=config.clip_ratio_high,
            clip_ratio_c=DUAL_CLIP,
        )
        per_token, clipped = vanilla(inputs, with_own_clips)
        per_token = per_token if weights is None else per_token * weights
        metrics |= clipped | {"ppo_kl": -inputs.log_ratio}
    value = aggregate(per_token, rows, totals, actor.loss_agg_mode, actor.loss_scale_factor)
    terms = {f"{METRICS}loss": value}
    sums = token_sums({METRICS + name: one for name, one in metrics.items()}, rows, value.dtype)
    if not config.use_task_rewards:
        return Loss(value, terms, sums)
    task = actor_loss(outputs, batch, totals, actor, correction)
    total = task.value + config.distillation_loss_coef * value
    return Loss(total, task.terms | terms, task.token_sums | sums)


def _divergence(
    student: Tensor, teacher: Tensor, config: TeacherLossConfig
) -> tuple[Tensor, dict[str, Tensor]]:
    """Return each token's loss and metrics, given both sides' log-probs as [tokens, k]."""
    # A token that the two do not share gets the same log-prob on both sides, and so has no loss.
    is_shared = teacher.isfinite()
    student, teacher = student.where(is_shared, 0), teacher.where(is_shared, 0)
    if not config.top_k:
        estimate = kl_estimate(student[:, 0], teacher[:, 0], config.loss_mode)
        return estimate, {"abs_loss": estimate.abs()}
    masses = {
        "student_mass": (student.exp() * is_shared).sum(-1),
        "teacher_mass": (teacher.exp() * is_shared).sum(-1),
    }
    if (lowest := config.log_prob_min_clamp) is not None:
        student, teacher = student.clamp(min=lowest), teacher.clamp(min=lowest)
    # Neither side adds up to 1 over k tokens, so the sum can be negative.
    return (teacher.exp() * (teacher - student)).sum(-1).clamp(min=0), masses
