#!/usr/bin/env bash
# DAPO with Qwen2.5-32B: a higher upper clip ratio, dynamic sampling, and a penalty on long responses.
# Hardware: 16 nodes with 8 GPUs of 80 GB.
# Data: for name in DAPO-Math-17k AIME-2024; do hf download "BytedTsinghua-SIA/$name" --repo-type dataset --local-dir data/dapo; done
# Published, not reproduced here: 52% on AIME 2024 (verl, docs/algo/dapo.md).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  'algorithm.filter_groups={enable:true,metric:acc,max_num_gen_batches:10}' \
  data.train_files=data/dapo/data/dapo-math-17k.parquet \
  data.val_files=data/dapo/data/aime-2024.parquet \
  data.train_batch_size=512 \
  data.gen_batch_size=1536 \
  data.max_prompt_length=2048 \
  data.max_response_length=20480 \
  data.truncation=left \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-32B \
  actor_rollout_ref.actor.ppo_mini_batch_size=32 \
  actor_rollout_ref.actor.clip_ratio_high=0.28 \
  actor_rollout_ref.actor.clip_ratio_c=10 \
  actor_rollout_ref.actor.optim.lr_warmup_steps=10 \
  actor_rollout_ref.actor.optim.weight_decay=0.1 \
  actor_rollout_ref.actor.fsdp_config.ulysses_sequence_parallel_size=8 \
  actor_rollout_ref.rollout.n=16 \
  actor_rollout_ref.rollout.tensor_model_parallel_size=4 \
  actor_rollout_ref.rollout.val_kwargs.temperature=1 \
  actor_rollout_ref.rollout.val_kwargs.top_p=0.7 \
  reward.reward_manager.name=dapo \
  'reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:4096}' \
  trainer.nnodes=16 \
  trainer.total_epochs=1 \
  trainer.test_freq=5 \
  trainer.default_local_dir=runs/dapo \
  "$@"
