"""The rules between the settings of distillation and the others."""

import string
from collections.abc import Iterator

from config.schema import ACTOR, DISTILLATION, ROLLOUT, Config, DistillationConfig

TEMPLATE_FIELDS = {
    "reprompt_template": ("prompt", "solution", "feedback"),
    "solution_template": ("successful_previous_attempt",),
    "feedback_template": ("feedback_raw",),
}
CLASHES = {
    f"{ACTOR}.use_kl_loss": "the teacher takes the reference model's place",
    "algorithm.use_kl_in_reward": (
        "it reads no token rewards, and the teacher takes the reference model's place"
    ),
    "algorithm.rollout_correction.bypass_mode": "bypass mode has its own loss",
}
SELF_DISTILLATION_ONLY = (
    "{teacher_regularization,teacher_update_rate,success_*,*reprompt*,*demonstration,*feedback*,"
    "solution_*}"
)


def conflicts(config: Config) -> Iterator[str]:
    """Yield a problem for each combination that cannot work."""
    if not (settings := config.sdpo):
        return
    if name := config.algorithm.name:
        yield f"algorithm.name={name} and loss_mode=sdpo each choose an algorithm. Set one of them."
    for key, reason in CLASHES.items():
        if config.value(key):
            yield f"SDPO cannot run with {key}=true, since {reason}. Turn it off."
    if not settings.full_logit_distillation and settings.alpha != 1:
        yield (
            "With full_logit_distillation=false, only reverse KL is possible. Set "
            f"{DISTILLATION}.alpha=1."
        )
    if config.rollout.agent.images:
        yield (
            f"Distillation does not take images. Turn {ROLLOUT}.agent.images off, or use another "
            "loss."
        )
    if not settings.teacher_path:
        yield from _hint_conflicts(config, settings)
    for name, fields in TEMPLATE_FIELDS.items():
        if not _holds_only(getattr(settings, name), fields):
            listed = ", ".join(f"{{{field}}}" for field in fields)
            yield (
                f"{DISTILLATION}.{name} may hold only the fields {listed}. Double any other brace."
            )


def effect_rules(config: Config) -> Iterator[tuple[str, bool, str]]:
    """Yield each key pattern, whether it has an effect, and the change that would give it one."""
    settings = config.actor.self_distillation
    yield f"{DISTILLATION}.*", bool(config.sdpo), f"{ACTOR}.policy_loss.loss_mode=sdpo"
    yield (
        f"{DISTILLATION}.distillation_*",
        settings.full_logit_distillation,
        f"{DISTILLATION}.full_logit_distillation=true",
    )
    yield (
        f"{DISTILLATION}.{SELF_DISTILLATION_ONLY}",
        not settings.teacher_path,
        f"removing {DISTILLATION}.teacher_path",
    )


def _hint_conflicts(config: Config, settings: DistillationConfig) -> Iterator[str]:
    has_no_demonstration = config.rollout.n == 1 and settings.dont_reprompt_on_self_success
    if has_no_demonstration and not settings.include_environment_feedback:
        yield (
            f"SDPO's teacher would see neither a demonstration nor feedback. Set {ROLLOUT}.n to 2 "
            "or more."
        )
    agent = config.rollout.agent
    writers = {
        f"{ROLLOUT}.agent.command": agent.command,
        f"{ROLLOUT}.agent.openenv_url": agent.openenv_url,
        "an environment of verifiers": agent.verifiers.name,
    }
    for writer in filter(writers.get, writers):
        yield (
            f"SDPO gives its teacher hints in the row's prompt, but with {writer} the agent writes "
            f"the prompt. Set {DISTILLATION}.teacher_path, or use another loss."
        )


def _holds_only(template: str, fields: tuple[str, ...]) -> bool:
    try:
        parts = list(string.Formatter().parse(template))
    except ValueError:
        return False
    return all(
        field is None or (field in fields and not (spec or conversion))
        for _, field, spec, conversion in parts
    )
