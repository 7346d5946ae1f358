"""The one place that knows older names: of settings, of defaults and of metrics."""

from collections.abc import Iterator
from typing import Any

from config.key_patterns import is_under, matches
from config.schema import ACTOR, COMPILE, DISTILLATION, MODEL, REF, REWARD_MODEL, ROLLOUT, ULYSSES, Config

# A name also stands for every key below it. The first that fits counts.
OLDER_NAMES = {
    "custom_reward_function": "reward.custom_reward_function",
    "reward_model.num_workers": "reward.num_workers",
    "reward_model.reward_manager": "reward.reward_manager.name",
    "reward_model.reward_kwargs": "reward.reward_kwargs",
    "reward_model.use_reward_loop": "reward.use_reward_loop",
    "reward_model.sandbox_fusion": "reward.sandbox_fusion",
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
# Caps on the sequences of a pass over all devices, each with its form per device and the switch that lifts it.
GLOBAL_CAPS = {
    f"{ACTOR}.ppo_micro_batch_size": f"{ACTOR}.use_dynamic_bsz",
    f"{ROLLOUT}.log_prob_micro_batch_size": f"{ROLLOUT}.log_prob_use_dynamic_bsz",
    f"{REF}.log_prob_micro_batch_size": f"{REF}.log_prob_use_dynamic_bsz",
    "critic.ppo_micro_batch_size": "critic.use_dynamic_bsz",
    "critic.log_prob_micro_batch_size": "critic.use_dynamic_bsz",
    f"{REWARD_MODEL}.forward_micro_batch_size": f"{REWARD_MODEL}.use_dynamic_bsz",
}
VERL_DEVICES_PER_NODE = 8
DEEPSCALER_KEYS = [
    f"{ROLLOUT}.{{n_val,val_temperature,compute_reward,async_engine,enable_log_prob}}",
    f"{ACTOR}.use_token_level_loss",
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
KEEP_ONE = "trainer.remove_previous_ckpt_in_save"
TRANSLATED_KEYS = [*GLOBAL_CAPS, f"{ACTOR}.use_token_level_loss", KEEP_ONE]


def current_name(key: str) -> str:
    for older, current in OLDER_NAMES.items():
        if is_under(key, older):
            return current + key.removeprefix(older)
    return key


def is_from_2025(spelt_keys: list[str]) -> bool:
    return any(matches(key, KEYS_OF_2025) for key in spelt_keys)


def translate_values(older: dict[str, Any], values: dict[str, Any], given: dict[str, str]) -> Iterator[str]:
    """Carry the `older` keys, whose values differ in kind, over into `values`. Yields problems."""
    devices = values["trainer.nnodes"] * (values["trainer.n_gpus_per_node"] or VERL_DEVICES_PER_NODE)
    for key, value in older.items():
        if value is None:
            continue
        if key == KEEP_ONE:
            values["trainer.max_actor_ckpt_to_keep"] = values["trainer.max_actor_ckpt_to_keep"] or (
                1 if value else None
            )
        elif key not in GLOBAL_CAPS:
            if not value and f"{ACTOR}.loss_agg_mode" not in given:
                values[f"{ACTOR}.loss_agg_mode"] = "seq-mean-token-mean"
        elif type(value) is not int or value < 1:
            yield f"{given[key]} must be a whole number of sequences (global), at least 1, not {value!r}."
        elif values[f"{key}_per_gpu"] is None:
            # The 2025 forks counted prompts here, except for the critic and the reward model.
            in_prompts = is_from_2025(list(given.values())) and key.startswith("actor_rollout_ref")
            values[f"{key}_per_gpu"] = max(1, value * (values[f"{ROLLOUT}.n"] if in_prompts else 1) // devices)


def changed_defaults(config: Config) -> Iterator[str]:
    """For a launch line of 2025: what it did then without saying so."""
    spelt = [*config.given.values()]
    if config.supervised or not is_from_2025(spelt):
        return
    tinyzero = not any(matches(key, DEEPSCALER_KEYS) for key in spelt)
    deepscaler = not config.given.keys() & {"critic.ppo_micro_batch_size", "critic.model.path"}
    earlier = [
        ("both forks had an entropy bonus", f"{ACTOR}.entropy_coeff", "0.001", True),
        (
            "TinyZero put the KL in the reward",
            "algorithm.use_kl_in_reward",
            "true",
            tinyzero and not config.actor.use_kl_loss,
        ),
        ("DeepScaleR dropped over-long prompts", "data.filter_overlong_prompts", "true", deepscaler),
        ("DeepScaleR validated on 8 samples", f"{ROLLOUT}.val_kwargs.n", "8", deepscaler),
        ("DeepScaleR validated at temperature 0.6", f"{ROLLOUT}.val_kwargs.temperature", "0.6", deepscaler),
    ]
    if changed := [f"{what} ({key}={value})" for what, key, value, fits in earlier if fits and key not in config.given]:
        yield f"This line has keys of 2025, and defaults have changed since. To restore them: {'; '.join(changed)}."


def with_older_metrics(metrics: dict[str, float]) -> dict[str, float]:
    """For dashboards made for TinyZero and DeepScaleR."""
    older = {name: metrics[current] for name, current in OLDER_METRICS.items() if current in metrics}
    for name, value in metrics.items():
        source, found, _ = name.partition("/")[2].rpartition("/reward/mean@")
        if found and name.startswith("val-"):
            older[f"val/test_score/{source}"] = value
    return metrics | older
