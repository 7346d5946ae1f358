"""The rules between the settings of verl's `distillation` section and the others."""

from collections.abc import Iterator

from config.checks.servers import server_problems
from config.schema import ACTOR, DISTILLATION, ROLLOUT, TEACHER_LOSS, TEACHERS, Config

KL_TERMS = (f"{ACTOR}.use_kl_loss", "algorithm.use_kl_in_reward")


def conflicts(config: Config) -> Iterator[str]:
    """Yield a problem for each combination that cannot work."""
    if not config.distillation.enabled:
        return
    if name := config.algorithm.name:
        yield f"algorithm.name={name} and distillation.enabled each choose an algorithm. Set one."
    if config.sdpo:
        yield (
            "loss_mode=sdpo reads the teacher's log-probs at the student's top k tokens, or at all "
            "tokens, and the teachers of distillation.enabled give only their own top k. Remove "
            f"loss_mode=sdpo and set {TEACHER_LOSS}.loss_mode=forward_kl_topk, or load one teacher "
            f"with {DISTILLATION}.teacher_path in place of distillation.enabled."
        )
    if config.rollout.agent.images:
        yield f"Distillation does not take images. Turn {ROLLOUT}.agent.images off."
    yield from _teacher_problems(config)
    yield from _loss_problems(config)


def effect_rules(config: Config) -> Iterator[tuple[str, bool, str]]:
    """Yield each key pattern, whether it has an effect, and the change that would give it one."""
    settings = config.distillation
    loss, teachers = settings.distillation_loss, settings.teachers.values()
    yield "distillation.*", settings.enabled, "distillation.enabled=true"
    yield "distillation.requests.*", any(one.url for one in teachers), "a teacher that has a url"
    yield (
        f"{{distillation.teacher_key,{TEACHERS}.*.key}}",
        len(teachers) > 1,
        "a second teacher: a lone one takes every row",
    )
    yield (
        f"{TEACHER_LOSS}.{{topk,log_prob_min_clamp}}",
        bool(loss.top_k),
        f"{TEACHER_LOSS}.loss_mode=forward_kl_topk",
    )
    yield (
        f"{TEACHER_LOSS}.{{policy_loss_mode,clip_ratio*}}",
        loss.use_policy_gradient,
        f"{TEACHER_LOSS}.use_policy_gradient=true",
    )
    yield (
        f"{{{TEACHER_LOSS}.distillation_loss_coef,{ACTOR}.{{entropy_coeff,clip_*,policy_loss.*}}}}",
        not settings.replaces_rewards,
        f"{TEACHER_LOSS}.use_task_rewards=true",
    )


def _teacher_problems(config: Config) -> Iterator[str]:
    teachers = config.distillation.teachers
    if not teachers:
        yield (
            f"distillation.enabled needs a teacher. Set {TEACHERS}.teacher_model.url, or its "
            "model_path."
        )
    # An entry that has only keys for verl's engines has left no trace in the settings.
    written = {key.split(".")[2] for key in config.given if key.startswith(f"{TEACHERS}.")}
    named = {name for name, teacher in teachers.items() if teacher.url or teacher.model_path}
    for name in sorted((written - {"teacher_model"} | teachers.keys()) - named):
        yield f"{TEACHERS}.{name} names no model. Set its url or its model_path."
    owners: dict[str, str] = {}
    for name, teacher in teachers.items():
        yield from server_problems(f"{TEACHERS}.{name}", teacher)
        if len(teachers) > 1 and not teacher.key:
            yield (
                f"{TEACHERS}.{name}.key is not set, and there are several teachers. Set it to the "
                f"{config.distillation.teacher_key} of the rows that this one takes."
            )
        for key in teacher.key:
            if owners.setdefault(key, name) != name:
                yield (
                    f"The teachers {owners[key]} and {name} both have the key {key!r}, and a row "
                    "goes to one teacher. Remove it from one of them."
                )


def _loss_problems(config: Config) -> Iterator[str]:
    loss = config.distillation.distillation_loss
    if loss.loss_mode in ("k1", "kl") and not loss.use_policy_gradient:
        yield (
            f"The gradient of {TEACHER_LOSS}.loss_mode={loss.loss_mode} does not depend on the "
            f"teacher. Set {TEACHER_LOSS}.use_policy_gradient=true, or use k3."
        )
    if loss.loss_mode == "forward_kl_topk" and not loss.topk:
        yield (
            f"{TEACHER_LOSS}.topk must be a number for forward_kl_topk. For the whole vocabulary, "
            f"load one teacher with {DISTILLATION}.teacher_path in place of distillation.enabled."
        )
    if loss.use_policy_gradient and config.correction.bypass_mode:
        yield (
            f"{TEACHER_LOSS}.use_policy_gradient cannot run in bypass mode, which has its own "
            "loss. Turn algorithm.rollout_correction.bypass_mode off."
        )
    for key in KL_TERMS:
        if config.value(key) and not loss.use_task_rewards:
            yield (
                f"{key} is part of the policy loss, which {TEACHER_LOSS}.use_task_rewards=false "
                "leaves out. Turn it off."
            )
