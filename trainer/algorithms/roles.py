"""The usual models of a run, from which an algorithm puts its declaration together.

Each takes the section of the config that verl gives it. `dataclasses.replace` makes variants.
"""

from dataclasses import replace

from config.schema import (
    ACTOR,
    ACTOR_ROLE,
    MODEL,
    REF,
    REWARD_MODEL,
    ROLLOUT,
    Config,
)
from config.schema.environments import key_in
from workers.roles import Role, RoleKeys, Roles

ACTOR_KEYS = RoleKeys(
    path=f"{MODEL}.path",
    fsdp=f"{ACTOR}.fsdp_config",
    forward=f"{ROLLOUT}.log_prob",
    model=MODEL,
    training=ACTOR,
)
REFERENCE_KEYS = RoleKeys(ACTOR_KEYS.path, fsdp=f"{REF}.fsdp_config", forward=f"{REF}.log_prob")
CRITIC_KEYS = RoleKeys(
    path="critic.model.path",
    fsdp="critic.fsdp",
    forward="critic.log_prob",
    model="critic.model",
    training="critic",
)
REWARD_MODEL_KEYS = RoleKeys(
    path=f"{REWARD_MODEL}.model_path",
    fsdp=f"{REWARD_MODEL}.fsdp_config",
    forward=f"{REWARD_MODEL}.forward",
)


def actor_role(config: Config) -> Role:
    """Declare the policy that is trained, sampled and exported."""
    fsdp = config.actor.fsdp_config
    actor = Role("policy", config.model, fsdp, ACTOR_KEYS, config.actor, seed=config.trainer.seed)
    if config.supervised:
        return replace(actor, keys=ACTOR_KEYS._replace(path="model.path"), learns_turn_end=True)
    return replace(
        actor,
        temperature=config.rollout.temperature,
        generation_length=config.context_length,
        router_replay=config.actor.router_replay.mode,
    )


def with_reference(config: Config, actor: Role, name: str = "ref") -> Roles:
    """Declare the actor and a frozen copy of it, which under LoRA needs no weights of its own."""
    actor = replace(actor, keeps_starting_adapter=config.ref.keep_adapter)
    reference = replace(
        actor,
        fsdp=config.ref.fsdp_config,
        keys=REFERENCE_KEYS,
        training=None,
        shares_weights_of=ACTOR_ROLE if actor.model.uses_lora else None,
        is_copy=True,
        router_replay="disabled",
    )
    return {ACTOR_ROLE: actor, name: reference}


def critic_role(config: Config) -> Role:
    """Declare a model that learns a value for each of the actor's tokens."""
    critic = config.critic
    return Role("value", critic.model, critic.fsdp, CRITIC_KEYS, critic, seed=config.trainer.seed)


def reward_model_role(config: Config) -> Role:
    """Declare a frozen sequence classifier that scores responses."""
    settings = config.reward.reward_model
    keys = REWARD_MODEL_KEYS._replace(path=key_in(config.membership.name, REWARD_MODEL_KEYS.path))
    return Role("reward", settings.model, settings.fsdp_config, keys)
