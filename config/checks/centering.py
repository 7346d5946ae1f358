"""The rules between score centering and the other settings."""

from collections.abc import Iterator

from config.schema import TEACHER_LOSS, Config

CORRECTION = "algorithm.rollout_correction"
CHOICE = "loss_mode=score_centering"


def conflicts(config: Config) -> Iterator[str]:
    """Yield a problem for each combination that cannot work."""
    if not config.actor.policy_loss.centers_scores:
        return
    correction = config.correction
    if correction.bypass_mode:
        yield (
            f"Bypass mode would replace {CHOICE}, which starts from the engine's log-probs anyway. "
            f"Set {CORRECTION}.bypass_mode=false."
        )
    elif correction.rollout_is:
        yield (
            f"{CHOICE} has importance weights of its own, so they would count twice. Set "
            f"{CORRECTION}.rollout_is=null."
        )
    if correction.rollout_rs:
        yield (
            f"{CHOICE} makes up only for the tokens that it masks itself. Remove "
            f"{CORRECTION}.rollout_rs, and narrow the loss's band of ratios if need be."
        )
    teacher_loss = config.distillation.distillation_loss
    if config.distillation.enabled and teacher_loss.use_policy_gradient:
        yield (
            f"{TEACHER_LOSS}.use_policy_gradient has PPO's loss, which {CHOICE} would leave "
            "without importance weights. Turn one of them off."
        )
    if config.distillation.replaces_rewards:
        yield (
            f"{CHOICE} is a loss on rewards, which {TEACHER_LOSS}.use_task_rewards=false leaves "
            "out. Remove one of them."
        )
