"""Translate the keys, defaults and metric names of older verl releases and its 2025 forks."""

from collections.abc import Iterator
from types import NoneType
from typing import Any, get_args

from config.key_patterns import matches, renamed
from config.schema import (
    ACTOR,
    COMPILE,
    DISTILLATION,
    EXPERT_PARALLEL,
    MODEL,
    REF,
    REWARD_MODEL,
    ROLLOUT,
    SETTINGS,
    ULYSSES,
    Config,
)

# Each name also covers every key inside it. The first match wins.
OLDER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.use_reward_loop": "reward.use_reward_loop",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
    "sandbox_fusion": "reward.sandbox_fusion",
    "reward_model.model.path": f"{REWARD_MODEL}.model_path",
    "reward_model.model.trust_remote_code": f"{REWARD_MODEL}.trust_remote_code",
    "reward_model.model.fsdp_config": f"{REWARD_MODEL}.fsdp_config",
    "reward_model.micro_batch_size": f"{REWARD_MODEL}.forward_micro_batch_size",
    "reward_model.micro_batch_size_per_gpu": f"{REWARD_MODEL}.forward_micro_batch_size_per_gpu",
    **{f"{role}.{ULYSSES}": f"{role}.fsdp_config.{ULYSSES}" for role in (ACTOR, REF)},
    f"critic.{ULYSSES}": f"critic.fsdp.{ULYSSES}",
    f"reward_model.{ULYSSES}": f"{REWARD_MODEL}.fsdp_config.{ULYSSES}",
    **{f"{role}.{COMPILE}": f"{role}.fsdp_config.{COMPILE}" for role in (ACTOR, REF, REWARD_MODEL)},
    f"critic.{COMPILE}": f"critic.fsdp.{COMPILE}",
    f"reward_model.{COMPILE}": f"{REWARD_MODEL}.fsdp_config.{COMPILE}",
    **{
        f"{ACTOR}.{backend}.router_replay": f"{ACTOR}.router_replay"
        for backend in ("megatron", "veomni")
    },
    **{
        f"{role}.{spelling}": f"{section}.{EXPERT_PARALLEL}"
        for role, section in (
            (ACTOR, f"{ACTOR}.fsdp_config"),
            (REF, f"{REF}.fsdp_config"),
            ("critic", "critic.fsdp"),
        )
        for spelling in ("megatron.expert_model_parallel_size", "veomni.expert_parallel_size")
    },
    "reward_model": REWARD_MODEL,
    f"{DISTILLATION}.ema_update_rate": f"{DISTILLATION}.teacher_update_rate",
    "max_model_len": f"{ROLLOUT}.max_model_len",
    "critic.model.fsdp_config": "critic.fsdp",
    "critic.forward_max_token_len_per_gpu": "critic.log_prob_max_token_len_per_gpu",
    "critic.forward_micro_batch_size_per_gpu": "critic.log_prob_micro_batch_size_per_gpu",
    "critic.forward_micro_batch_size": "critic.log_prob_micro_batch_size",
    "critic.optim.warmup_style": "critic.optim.lr_scheduler_type",
    "critic.optim.clip_grad": "critic.grad_clip",
    f"{ACTOR}.optim.warmup_style": f"{ACTOR}.optim.lr_scheduler_type",
    f"{ACTOR}.optim.clip_grad": f"{ACTOR}.grad_clip",
    f"{ACTOR}.policy_loss.tau_pos": f"{ACTOR}.tau_pos",
    f"{ACTOR}.policy_loss.tau_neg": f"{ACTOR}.tau_neg",
    "rollout.nnodes": f"{ROLLOUT}.nnodes",
    "rollout.n_gpus_per_node": f"{ROLLOUT}.n_gpus_per_node",
    f"{ROLLOUT}.update_weights_bucket_megabytes": (
        f"{ROLLOUT}.checkpoint_engine.update_weights_bucket_megabytes"
    ),
    f"{ROLLOUT}.n_val": f"{ROLLOUT}.val_kwargs.n",
    f"{ROLLOUT}.val_temperature": f"{ROLLOUT}.val_kwargs.temperature",
    f"{ROLLOUT}.prompt_length": "data.max_prompt_length",
    f"{ROLLOUT}.response_length": "data.max_response_length",
    f"{ACTOR}.freeze_vision_tower": f"{MODEL}.freeze_vision_tower",
    "data.trust_remote_code": f"{MODEL}.trust_remote_code",
    "trainer.val_generations_to_log_to_wandb": "trainer.log_val_generations",
    "trainer.rejection_sample": "algorithm.filter_groups.enable",
    "trainer.profile_steps": "global_profiler.steps",
    "ray_init": "ray_kwargs.ray_init",
}
# The deprecated global micro-batch sizes, each with the switch that disables it and its `_per_gpu`
# form.
GLOBAL_MICRO_BATCH_KEYS = {
    f"{ACTOR}.ppo_micro_batch_size": f"{ACTOR}.use_dynamic_bsz",
    f"{ROLLOUT}.log_prob_micro_batch_size": f"{ROLLOUT}.log_prob_use_dynamic_bsz",
    f"{REF}.log_prob_micro_batch_size": f"{REF}.log_prob_use_dynamic_bsz",
    "critic.ppo_micro_batch_size": "critic.use_dynamic_bsz",
    "critic.log_prob_micro_batch_size": "critic.use_dynamic_bsz",
    f"{REWARD_MODEL}.forward_micro_batch_size": f"{REWARD_MODEL}.use_dynamic_bsz",
}
NULL_IN_VERL = ("data.custom_cls.name", f"{REWARD_MODEL}.model_path")
VERL_DEVICES_PER_NODE = 8
TOKEN_LEVEL_LOSS = f"{ACTOR}.use_token_level_loss"
DEEPSCALER_KEYS = [
    f"{ROLLOUT}.{{n_val,val_temperature,compute_reward,async_engine,enable_log_prob}}",
    TOKEN_LEVEL_LOSS,
    "trainer.rejection_sample",
]
KEYS_OF_2025 = [
    *DEEPSCALER_KEYS,
    "*.grad_offload",
    "critic.ppo_micro_batch_size",
    "trainer.{default_hdfs_dir,val_generations_to_log_to_wandb}",
]
OLDER_METRICS = {
    "critic/kl": "actor/reward_kl_penalty",
    "critic/kl_coeff": "actor/reward_kl_penalty_coeff",
    "actor/entropy_loss": "actor/entropy",
    "mfu/actor": "perf/mfu/actor",
    "mfu/critic": "perf/mfu/critic",
}
REMOVE_PREVIOUS_CHECKPOINT = "trainer.remove_previous_ckpt_in_save"
TRANSLATED_KEYS = [*GLOBAL_MICRO_BATCH_KEYS, TOKEN_LEVEL_LOSS, REMOVE_PREVIOUS_CHECKPOINT]
"""The older keys whose values need converting, and not only a new name."""


def current_name(key: str) -> str:
    """Return the current name of a key, which is the key itself unless it was renamed."""
    return renamed(key, OLDER_NAMES.items())


def is_placeholder(key: str, value: Any) -> bool:
    """Return whether this is how verl's own config says that a setting is not set."""
    if key == f"{ROLLOUT}.name":
        return value == "???"
    name = current_name(key)
    is_nullable = name not in SETTINGS or NoneType in get_args(SETTINGS[name].kind)
    return value is None and not is_nullable and (name != key or key in NULL_IN_VERL)


def _has_any(given: dict[str, str], patterns: list[str]) -> bool:
    """Return whether any key, as the user spelt it, matches one of the patterns."""
    return any(matches(spelling, patterns) for spelling in given.values())


def translate_values(
    older: dict[str, Any], values: dict[str, Any], given: dict[str, str]
) -> Iterator[str]:
    """Convert the values of `TRANSLATED_KEYS` into `values`, and yield any problems."""
    devices = values["trainer.nnodes"] * (
        values["trainer.n_gpus_per_node"] or VERL_DEVICES_PER_NODE
    )
    for key, value in older.items():
        if value is None:
            continue
        if key == REMOVE_PREVIOUS_CHECKPOINT:
            if value and values["trainer.max_actor_ckpt_to_keep"] is None:
                values["trainer.max_actor_ckpt_to_keep"] = 1
        elif key == TOKEN_LEVEL_LOSS:
            if not value and f"{ACTOR}.loss_agg_mode" not in given:
                values[f"{ACTOR}.loss_agg_mode"] = "seq-mean-token-mean"
        elif type(value) is not int or value < 1:
            yield (
                f"{given[key]} must be a whole number of sequences (global), at least 1, not "
                f"{value!r}."
            )
        elif values[f"{key}_per_gpu"] is None:
            # The 2025 forks counted prompts here, except for the critic and the reward model.
            counts_prompts = _has_any(given, KEYS_OF_2025) and key.startswith("actor_rollout_ref")
            sequences = value * values[f"{ROLLOUT}.n"] if counts_prompts else value
            values[f"{key}_per_gpu"] = max(1, sequences // devices)


def changed_defaults(config: Config) -> Iterator[str]:
    """Yield a note on the defaults that have changed, if the keys come from a 2025 fork."""
    if config.supervised or not _has_any(config.given, KEYS_OF_2025):
        return
    had_kl_in_reward = not _has_any(config.given, DEEPSCALER_KEYS) and not config.actor.use_kl_loss
    deepscaler = not config.given.keys() & {"critic.ppo_micro_batch_size", "critic.model.path"}
    old_defaults = {f"{ACTOR}.entropy_coeff": ("both forks had an entropy bonus", "0.001")}
    if had_kl_in_reward:
        old_defaults["algorithm.use_kl_in_reward"] = "TinyZero put the KL in the reward", "true"
    if deepscaler:
        old_defaults |= {
            "data.filter_overlong_prompts": ("DeepScaleR dropped over-long prompts", "true"),
            f"{ROLLOUT}.val_kwargs.n": ("DeepScaleR validated on 8 samples", "8"),
            f"{ROLLOUT}.val_kwargs.temperature": ("DeepScaleR validated at temperature 0.6", "0.6"),
        }
    changed = [
        f"{what} ({key}={value})"
        for key, (what, value) in old_defaults.items()
        if key not in config.given
    ]
    if changed:
        yield (
            "These overrides use keys from 2025, when defaults differed. To restore them: "
            f"{'; '.join(changed)}."
        )


def with_older_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """Return the metrics plus copies under their names in TinyZero and DeepScaleR."""
    older = {
        name: metrics[current] for name, current in OLDER_METRICS.items() if current in metrics
    }
    for name, value in metrics.items():
        source, separator, _ = name.partition("/")[2].rpartition("/reward/mean@")
        if separator and name.startswith("val-"):
            older[f"val/test_score/{source}"] = value
    return metrics | older
