"""Map the keys and defaults of verl's two SFT trainers to Tandem's settings."""

from typing import Any

from config.key_patterns import renamed
from config.schema import ACTOR, MODEL, ROLLOUT

# Each name also covers every key inside it. The first match wins, and users are shown the last name
# of a setting.
SFT_NAMES = {
    "model.partial_pretrain": f"{MODEL}.path",
    "model.strategy": f"{ACTOR}.fsdp_config.strategy",
    "model.fsdp_config.cpu_offload": f"{ACTOR}.fsdp_config.offload_policy",
    "model.fsdp_config.offload_params": f"{ACTOR}.fsdp_config.offload_policy",
    "model.fsdp_config": f"{ACTOR}.fsdp_config",
    "model": MODEL,
    "optim.lr_scheduler": f"{ACTOR}.optim.lr_scheduler_type",
    "optim.warmup_steps_ratio": f"{ACTOR}.optim.lr_warmup_steps_ratio",
    "optim.clip_grad": f"{ACTOR}.grad_clip",
    "optim": f"{ACTOR}.optim",
    "profiler": f"{ACTOR}.profiler",
    "engine": f"{ACTOR}.fsdp_config",
    "trainer.checkpoint": f"{ACTOR}.checkpoint",
    "checkpoint": f"{ACTOR}.checkpoint",
    "data.micro_batch_size": f"{ACTOR}.ppo_micro_batch_size",
    "data.micro_batch_size_per_gpu": f"{ACTOR}.ppo_micro_batch_size_per_gpu",
    "data.max_token_len_per_gpu": f"{ACTOR}.ppo_max_token_len_per_gpu",
    "data.use_dynamic_bsz": f"{ACTOR}.use_dynamic_bsz",
    "data.chat_template": f"{MODEL}.custom_chat_template",
    "data.balance_dp_token": "trainer.balance_batch",
    "data.multiturn.enable": "data.use_messages",
    "data.multiturn": "data",
    "trainer.max_ckpt_to_keep": "trainer.max_actor_ckpt_to_keep",
    "ulysses_sequence_parallel_size": f"{ACTOR}.ulysses_sequence_parallel_size",
    "use_remove_padding": f"{MODEL}.use_remove_padding",
}
GROUPS = ("engine", "optim")
"""The Hydra config groups of verl's SFT trainer, whose value names the training backend."""
DEFAULTS: dict[str, Any] = {
    "data.train_batch_size": 256,
    "data.prompt_key": "question",
    "trainer.total_epochs": 4,
    f"{ACTOR}.optim.lr": 1e-5,
    f"{ACTOR}.use_dynamic_bsz": True,
    f"{ROLLOUT}.name": "hf",
    "algorithm.adv_estimator": "grpo",
}
OLD_TRAINERS_DEFAULTS: dict[str, Any] = {
    f"{ACTOR}.optim.betas": [0.9, 0.95],
    f"{ACTOR}.optim.lr_scheduler_type": "cosine",
    f"{ACTOR}.optim.lr_warmup_steps_ratio": 0.1,
    f"{ACTOR}.use_dynamic_bsz": False,
}
RL_ONLY = [
    "{algorithm,critic,distillation,reward,actor_rollout_ref.ref,actor_rollout_ref.rollout}.*",
    "data.{gen_batch_size,max_prompt_length,max_response_length,answer_key,reward_fn_key,sampler.*}",
    "data.{reward_style_key,agent_name_key,csv.parse_answers}",
    f"{ACTOR}.{{ppo_mini_batch_size,ppo_epochs,shuffle,clip_ratio*,tau_*,mask_*,entropy_coeff,*kl_loss*}}",
    f"{ACTOR}.{{policy_loss,self_distillation,router_replay}}.*",
    "trainer.{critic_warmup,max_critic_ckpt_to_keep,log_val_generations,rollout_data_dir,validation_data_dir}",
    "trainer.{sampled_groups,save_episodes,replay_episodes,v1.*}",
]


def from_sft_name(key: str) -> str:
    """Return the RL trainer's name for a key of the SFT trainer."""
    return f"{ACTOR}.strategy" if key in GROUPS else renamed(key, SFT_NAMES.items())


def sft_name(key: str) -> str:
    """Return the SFT trainer's name for a setting."""
    backwards = ((name, sft) for sft, name in reversed(SFT_NAMES.items()))
    return key if key.startswith("data.") else renamed(key, backwards)
