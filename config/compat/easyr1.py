"""Translate an EasyR1 command into Tandem's overrides.

EasyR1's keys are not accepted directly, because several of them mean something else in verl.
"""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from config.errors import UserError, first_line
from config.key_patterns import expand, matches
from config.schema import ACTOR, MODEL, REF, ROLLOUT, SETTINGS
from config.show import flattened


def _same(easyr1_section: str, section: str, names: str) -> dict[str, str]:
    """Map keys that keep their last name from a section of EasyR1 to one of Tandem."""
    return {f"{easyr1_section}.{name}": f"{section}.{name}" for name in names.split()}


NAMES = {
    **_same("data", "data", "train_files val_files prompt_key answer_key image_key video_key"),
    **_same("data", "data", "image_dir format_prompt max_prompt_length max_response_length"),
    **_same("data", "data", "shuffle seed min_pixels max_pixels filter_overlong_prompts"),
    "data.rollout_batch_size": "data.train_batch_size",
    "data.mini_rollout_batch_size": "data.gen_batch_size",
    "data.override_chat_template": f"{MODEL}.custom_chat_template",
    **_same("algorithm", "algorithm", "adv_estimator gamma lam"),
    "algorithm.online_filtering": "algorithm.filter_groups.enable",
    "algorithm.filter_key": "algorithm.filter_groups.metric",
    "trainer.max_try_make_batch": "algorithm.filter_groups.max_num_gen_batches",
    **_same("worker.actor", ACTOR, "ppo_epochs clip_ratio_low clip_ratio_high"),
    "worker.actor.global_batch_size": f"{ACTOR}.ppo_mini_batch_size",
    "worker.actor.micro_batch_size_per_device_for_update": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "worker.actor.micro_batch_size_per_device_for_experience": (
        f"{ROLLOUT}.log_prob_micro_batch_size_per_gpu"
    ),
    "worker.actor.max_grad_norm": f"{ACTOR}.grad_clip",
    "worker.actor.dynamic_batching": f"{ACTOR}.use_dynamic_bsz",
    "worker.actor.ulysses_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    "worker.actor.model.model_path": f"{MODEL}.path",
    **_same(
        "worker.actor.model",
        MODEL,
        "enable_gradient_checkpointing trust_remote_code freeze_vision_tower",
    ),
    **_same("worker.actor.model.lora", MODEL, "target_modules exclude_modules"),
    "worker.actor.model.lora.rank": f"{MODEL}.lora_rank",
    "worker.actor.model.lora.alpha": f"{MODEL}.lora_alpha",
    **_same("worker.actor.optim", f"{ACTOR}.optim", "lr weight_decay"),
    "worker.actor.optim.lr_warmup_ratio": f"{ACTOR}.optim.lr_warmup_steps_ratio",
    "worker.actor.offload.offload_params": f"{ACTOR}.fsdp_config.param_offload",
    "worker.actor.offload.offload_optimizer": f"{ACTOR}.fsdp_config.optimizer_offload",
    "worker.ref.offload.offload_params": f"{REF}.fsdp_config.param_offload",
    **_same(
        "worker.rollout", ROLLOUT, "n temperature top_p top_k gpu_memory_utilization enforce_eager"
    ),
    **_same("worker.rollout", ROLLOUT, "enable_chunked_prefill max_num_batched_tokens"),
    "worker.rollout.tensor_parallel_size": f"{ROLLOUT}.tensor_model_parallel_size",
    **_same(
        "worker.rollout.val_override_config", f"{ROLLOUT}.val_kwargs", "temperature top_p top_k n"
    ),
    **_same(
        "trainer",
        "trainer",
        "total_epochs project_name experiment_name logger nnodes n_gpus_per_node",
    ),
    **_same("trainer", "trainer", "val_before_train val_only save_freq"),
    "trainer.max_steps": "trainer.total_training_steps",
    "trainer.val_freq": "trainer.test_freq",
    "trainer.val_generations_to_log": "trainer.log_val_generations",
    "trainer.save_limit": "trainer.max_actor_ckpt_to_keep",
    "trainer.save_checkpoint_path": "trainer.default_local_dir",
    "trainer.load_checkpoint_path": "trainer.resume_from_path",
}
EXAMPLE_CONFIG = {
    "data.prompt_key": "problem",
    "data.answer_key": "answer",
    "data.rollout_batch_size": 512,
    **dict.fromkeys(expand("data.max_{prompt,response}_length"), 2048),
    "data.min_pixels": 262144,
    "data.max_pixels": 4194304,
    "data.filter_overlong_prompts": True,
    "algorithm.adv_estimator": "grpo",
    "algorithm.use_kl_loss": True,
    "algorithm.kl_penalty": "low_var_kl",
    "algorithm.kl_coef": 0.01,
    "worker.actor.global_batch_size": 128,
    "worker.rollout.val_override_config.temperature": 0.6,
    "worker.rollout.val_override_config.top_p": 0.95,
}
"""The values of EasyR1's example config, which are used if the command's YAML file is missing."""
FILTER_KEYS = [
    "algorithm.filter_{key,low,high}",
    "trainer.max_try_make_batch",
    "data.mini_rollout_batch_size",
]
REWARD_FUNCTION = "worker.reward.reward_function"
REWARD_KWARGS = "worker.reward.reward_function_kwargs."


def is_easyr1(overrides: Sequence[str]) -> bool:
    return any(
        re.match(r"config=.*\.ya?ml$|worker\.(actor|rollout|reward|ref)\.", text)
        for text in overrides
    )


def translate_easyr1(overrides: Sequence[str]) -> tuple[list[str], list[str]]:
    """Return Tandem's overrides for an EasyR1 command, and notes on what will differ."""
    notes: list[str] = []
    easyr1 = {key: value for key, value in _read(overrides, notes).items() if value is not None}
    if easyr1.get("algorithm.online_filtering"):
        notes.append(
            "Dynamic sampling here drops the groups whose scores are all equal, whatever their "
            "mean."
        )
    else:
        easyr1 = {key: value for key, value in easyr1.items() if not matches(key, FILTER_KEYS)}
    if easyr1.get("trainer.save_limit", 1) < 1:
        del easyr1["trainer.save_limit"]
    translated = dict(_translate(easyr1))
    if easyr1:
        notes.append(f"These have no counterpart, and are left out: {', '.join(easyr1)}.")
    changed = {
        key: value
        for key, value in translated.items()
        if key not in SETTINGS or value != SETTINGS[key].default
    }
    return [f"{key}={_hydra_literal(value)}" for key, value in changed.items()], notes


def _read(overrides: Sequence[str], notes: list[str]) -> dict[str, Any]:
    try:
        given: Any = OmegaConf.to_container(OmegaConf.from_dotlist(list(overrides)))
        file = Path(given.pop("config", ""))
        stored: Any = (
            OmegaConf.to_container(OmegaConf.load(file)) if file.is_file() else EXAMPLE_CONFIG
        )
    except (OmegaConfBaseException, yaml.YAMLError, OSError, ValueError) as error:
        raise UserError(f"This EasyR1 command cannot be read: {first_line(error)}") from None
    if not file.is_file():
        notes.append(
            "The YAML file is missing, so a few values of EasyR1's example are used. Run this "
            "beside the file."
        )
    return dict(flattened(stored)) | dict(flattened(given))


def _translate(easyr1: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    """Yield Tandem's keys and values, and remove each key that was translated from `easyr1`."""
    for key in [key for key in easyr1 if key in NAMES]:
        value = easyr1.pop(key)
        is_list = key.endswith("_modules") and "," in str(value)
        yield NAMES[key], [name.strip() for name in value.split(",")] if is_list else value
    estimator = easyr1.pop("algorithm.kl_penalty", "kl")
    coefficient = easyr1.pop("algorithm.kl_coef", 0.001)
    if easyr1.pop("algorithm.use_kl_loss", False):
        kl_keys = expand(f"{ACTOR}.{{use_kl_loss,kl_loss_type,kl_loss_coef}}")
    else:
        kl_keys = expand("algorithm.{use_kl_in_reward,kl_penalty,kl_ctrl.kl_coef}")
    if not easyr1.pop("algorithm.disable_kl", False):
        yield from zip(kl_keys, (True, estimator, coefficient), strict=True)
    if REWARD_FUNCTION in easyr1:
        file, _, name = easyr1.pop(REWARD_FUNCTION).partition(":")
        yield "custom_reward_function.path", file
        yield "custom_reward_function.name", name or "main"
    for key in [key for key in easyr1 if key.startswith(REWARD_KWARGS)]:
        yield key.replace(REWARD_KWARGS, "custom_reward_function.reward_kwargs."), easyr1.pop(key)
    if easyr1.pop("trainer.find_last_checkpoint", True) is False:
        yield "trainer.resume_mode", "disable"


def _hydra_literal(value: Any) -> str:
    """Return a value in Hydra's override syntax."""
    if isinstance(value, list):
        return f"[{','.join(map(_hydra_literal, value))}]"
    if not isinstance(value, str):
        return json.dumps(value)
    return value if re.fullmatch(r"[\w./@*-]+", value) else "'" + value.replace("'", "\\'") + "'"
