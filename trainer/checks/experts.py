"""Check expert parallelism and routing replay against a model's layers of experts."""

from collections.abc import Iterator
from typing import Any

from config.schema import ACTOR, ACTOR_ROLE, EXPERT_PARALLEL, ROLLOUT, Config
from rollout.models.experts import choices_per_token, expert_count
from workers.roles import Role, Roles


def asks_for_experts(config: Config, role: Role) -> bool:
    return (
        role.fsdp.expert_ranks > 1
        or role.router_replay != "disabled"
        or config.rollout.expert_parallel_size > 1
    )


def expert_problems(config: Config, roles: Roles, name: str, network: Any) -> Iterator[str]:
    """Yield what is wrong with a role's settings for experts, given its meta model."""
    role = roles[name]
    experts = expert_count(network)
    key = f"{roles[role.runs_within or name].keys.fsdp}.{EXPERT_PARALLEL}"
    is_dense = f"{role.model.path} has no fused experts"
    # A model takes the size of the one that it runs within only if it has experts. A size that
    # just follows the actor's is reported for the actor.
    has_size = experts if role.runs_within else key in config.given
    sizes = {key: role.fsdp.expert_ranks} if has_size else {}
    if name == ACTOR_ROLE:
        sizes[f"{ROLLOUT}.{EXPERT_PARALLEL}"] = config.rollout.expert_parallel_size
    for key, size in sizes.items():
        setting = f"{config.given.get(key, key)}={size}"
        if size > 1 and not experts:
            yield f"{setting} divides experts, but {is_dense}. Remove the key."
        elif experts % size:
            yield (
                f"{setting} does not divide the {experts} experts of {role.model.path}. Choose a "
                "divisor."
            )
    if role.router_replay != "disabled" and (not experts or choices_per_token(network.config) < 2):
        cause = f"{role.model.path} gives a token only one" if experts else is_dense
        yield (
            f"{ACTOR}.router_replay.mode={role.router_replay} repeats choices of experts, but "
            f"{cause}. Remove it."
        )
