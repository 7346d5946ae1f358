"""Typical launch commands of verl, checked by the settings that they lead to."""

import shlex

import pytest

from config.schema import ACTOR, MODEL, REF, REWARD_MODEL, ROLLOUT
from tests.support.launches import REQUIRED, job_of

RL = " ".join(REQUIRED)
SFT = "--entry=sft data.train_files=train.parquet"
# Each case is a command as it is typed in a shell, and the values that it must give.
COMMANDS = {
    "grpo": (
        f"""
        {RL} algorithm.adv_estimator=grpo data.train_files="['a.parquet', 'b.parquet']"
        data.val_files=c.parquet data.train_batch_size=96 {ACTOR}.ppo_mini_batch_size=24
        {ACTOR}.ppo_micro_batch_size_per_gpu=6 {ROLLOUT}.n=6 {ACTOR}.use_kl_loss=True
        {ACTOR}.optim.lr=2e-6 {MODEL}.use_remove_padding=True {ROLLOUT}.name=vllm
        {REF}.fsdp_config.param_offload=True trainer.logger='["console","wandb"]'
        trainer.experiment_name=sums
        """,
        {
            "data.train_files": ["a.parquet", "b.parquet"],
            "data.val_files": ["c.parquet"],
            "actor.ppo_mini_batch_size": 24,  # It counts prompts, so n does not multiply it.
            "actor.ppo_micro_batch_size_per_gpu": 6,
            "actor.optim.lr": 2e-6,
            f"{ACTOR}.use_kl_loss": True,
            "ref.fsdp_config.param_offload": True,
            "trainer.logger": ["console", "wandb"],
            "trainer.default_local_dir": "checkpoints/tandem/sums",
        },
    ),
    "ppo with a reward model": (
        f"""
        {RL} {ACTOR}.ppo_mini_batch_size=64 {ACTOR}.use_dynamic_bsz=True
        {ACTOR}.ppo_max_token_len_per_gpu=9000 critic.ppo_max_token_len_per_gpu=18000
        critic.model.fsdp_config.optimizer_offload=True critic.optim.warmup_style=cosine
        reward_model.enable=True reward_model.model.path=judge
        reward_model.micro_batch_size_per_gpu=12 algorithm.use_kl_in_reward=True
        """,
        {
            "algorithm.adv_estimator": "gae",
            "critic.model.path": "model",
            "critic.ppo_mini_batch_size": 64,
            "critic.use_dynamic_bsz": True,
            "critic.log_prob_max_token_len_per_gpu": 18000,
            "ref.log_prob_max_token_len_per_gpu": 9000,
            "critic.fsdp.optimizer_offload": True,
            "critic.optim.lr_scheduler_type": "cosine",
            f"{REWARD_MODEL}.model_path": "judge",
            f"{REWARD_MODEL}.forward_micro_batch_size_per_gpu": 12,
        },
    ),
    "dapo": (
        f"""
        {RL} algorithm.adv_estimator=grpo data.max_response_length=6000 data.gen_batch_size=1536
        {ROLLOUT}.n=12 {ACTOR}.clip_ratio_high=0.28 +algorithm.filter_groups.enable=True
        +algorithm.filter_groups.metric=acc reward_model.reward_manager=dapo
        +reward_model.reward_kwargs.overlong_buffer_cfg.enable=True
        +reward_model.reward_kwargs.overlong_buffer_cfg.len=1500
        {ACTOR}.ulysses_sequence_parallel_size=2
        +{MODEL}.override_config.max_position_embeddings=16384 {ROLLOUT}.val_kwargs.do_sample=True
        """,
        {
            "actor.clip_ratio_low": 0.2,
            "actor.clip_ratio_high": 0.28,
            "algorithm.filter_groups.metric": "acc",
            "reward.reward_manager.name": "dapo",
            "reward.reward_kwargs.max_resp_len": 6000,
            "reward.reward_kwargs.overlong_buffer_cfg.len": 1500,
            "ref.fsdp_config.ulysses_sequence_parallel_size": 2,
            "model.override_config": {"max_position_embeddings": 16384},
            # As in verl, do_sample alone leaves validation greedy.
            "rollout.val_kwargs.temperature": 0,
        },
    ),
    "lora": (
        f"""
        {RL} algorithm.adv_estimator=grpo {MODEL}.lora_rank=16 {MODEL}.lora_alpha=32
        {MODEL}.use_shm=True {MODEL}.target_modules=[q_proj,v_proj]
        {MODEL}.exclude_modules='.*visual.*' {ROLLOUT}.load_format=safetensors
        {ROLLOUT}.layered_summon=True
        """,
        {
            "model.lora_rank": 16,
            "model.lora_alpha": 32,
            "model.target_modules": ["q_proj", "v_proj"],
            "model.exclude_modules": ".*visual.*",
            "critic.model.uses_lora": False,
        },
    ),
    "multi-turn": (
        f"""
        --config-name=gsm8k_multiturn_grpo {RL} algorithm.adv_estimator=grpo
        data.max_prompt_length=700 data.return_raw_chat=True {ROLLOUT}.mode=async
        {ROLLOUT}.multi_turn.tool_config_path=tools.yaml {ACTOR}.use_torch_compile=False
        custom_reward_function.path=score.py
        """,
        {
            "rollout.has_tools": True,
            "rollout.multi_turn.max_assistant_turns": 5,
            "context_length": 700 + 1024,
            "ref.fsdp_config.use_torch_compile": False,
            "reward.custom_reward_function.path": "score.py",
        },
    ),
    "global micro-batch sizes count sequences": (
        f"{RL} {ROLLOUT}.n=4 {ACTOR}.ppo_micro_batch_size=48 {REF}.log_prob_micro_batch_size=96 "
        "trainer.nnodes=2",
        {"actor.ppo_micro_batch_size_per_gpu": 3, "ref.log_prob_micro_batch_size_per_gpu": 6},
    ),
    "in the 2025 forks they count prompts, except for the critic": (
        f"""
        {RL} {ROLLOUT}.n=4 {ACTOR}.ppo_micro_batch_size=6 critic.ppo_micro_batch_size=6
        trainer.n_gpus_per_node=2 {ACTOR}.fsdp_config.grad_offload=False
        trainer.default_hdfs_dir=null +trainer.val_before_train=False
        """,
        {
            "actor.ppo_micro_batch_size_per_gpu": 12,
            "critic.ppo_micro_batch_size_per_gpu": 3,
            "trainer.val_before_train": False,
        },
    ),
    "deepscaler's names": (
        f"""
        {RL} algorithm.adv_estimator=grpo {ROLLOUT}.n=4 {ROLLOUT}.n_val=3
        {ROLLOUT}.val_temperature=0.5 {ACTOR}.use_token_level_loss=False
        trainer.rejection_sample=True trainer.remove_previous_ckpt_in_save=True
        """,
        {
            "rollout.val_kwargs.n": 3,
            "rollout.val_kwargs.temperature": 0.5,
            "actor.loss_agg_mode": "seq-mean-token-mean",
            "algorithm.filter_groups.enable": True,
            "trainer.max_actor_ckpt_to_keep": 1,
        },
    ),
    "older sft trainer": (
        f"""
        {SFT} model.partial_pretrain=base data.multiturn.enable=true
        data.multiturn.messages_key=chat +data.prompt_dict_keys=['question']
        model.fsdp_config.cpu_offload=True ulysses_sequence_parallel_size=2
        """,
        {
            "model.path": "base",
            "data.use_messages": True,
            "data.messages_key": "chat",
            "data.prompt_dict_keys": ["question"],
            "actor.fsdp_config.offload_policy": True,
            "actor.fsdp_config.ulysses_sequence_parallel_size": 2,
        },
    ),
    "newer sft trainer": (
        f"""
        {SFT} model.path=base engine=fsdp engine.fsdp_size=4 optim.lr=3e-5
        data.max_token_len_per_gpu=5000 data.pad_mode=no_padding
        checkpoint.save_contents=[model,hf_model] trainer.max_ckpt_to_keep=3
        """,
        {
            "actor.optim.lr": 3e-5,
            "actor.fsdp_config.fsdp_size": 4,
            "actor.ppo_max_token_len_per_gpu": 5000,
            "actor.checkpoint.save_contents": ["model", "hf_model"],
            "trainer.max_actor_ckpt_to_keep": 3,
        },
    ),
}


@pytest.mark.parametrize(("command", "expected"), COMMANDS.values(), ids=COMMANDS)
def test_a_command_gives_these_values(command, expected):
    config = job_of(*shlex.split(command))
    assert {key: config.value(key) for key in expected} == expected
