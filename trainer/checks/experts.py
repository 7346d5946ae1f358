"""Check expert parallelism and routing replay against a model's layers of experts."""

from collections.abc import Iterator
from typing import Any

from config.schema import ACTOR, EXPERT_PARALLEL, FSDP_SECTIONS, ROLLOUT, Config
from rollout.models.experts import choices_per_token, expert_count
from workers.roles import Role


def asks_for_experts(config: Config, role: Role) -> bool:
    return (
        role.fsdp.expert_ranks > 1
        or role.router_replay != "disabled"
        or config.rollout.expert_parallel_size > 1
    )


def expert_problems(config: Config, name: str, role: Role, network: Any) -> Iterator[str]:
    """Yield what is wrong with a role's settings for experts, given its meta model."""
    experts = expert_count(network)
    key = f"{FSDP_SECTIONS['actor' if name == 'teacher' else name]}.{EXPERT_PARALLEL}"
    is_dense = f"{role.model.path} has no fused experts"
    # A teacher of its own takes the student's size if it has experts, and the reference the
    # actor's.
    sizes = (
        {key: role.fsdp.expert_ranks}
        if (experts if name == "teacher" else key in config.given)
        else {}
    )
    if name == "actor":
        sizes[f"{ROLLOUT}.{EXPERT_PARALLEL}"] = config.rollout.expert_parallel_size
    for key, size in sizes.items():
        if size > 1 and not experts:
            yield (
                f"{config.given.get(key, key)}={size} divides experts, but {is_dense}. Remove the "
                "key."
            )
        elif experts % size:
            spelling = config.given.get(key, key)
            yield (
                f"{spelling}={size} does not divide the {experts} experts of {role.model.path}. "
                "Choose a divisor."
            )
    if role.router_replay != "disabled" and (not experts or choices_per_token(network.config) < 2):
        cause = f"{role.model.path} gives a token only one" if experts else is_dense
        yield (
            f"{ACTOR}.router_replay.mode={role.router_replay} repeats choices of experts, but "
            f"{cause}. Remove it."
        )
