#!/usr/bin/env bash
# GRPO on DAPO's data with Qwen3-30B-A3B, a mixture of experts, with expert parallelism and routing replay.
# Hardware: 8 GPUs of 80 GB, and 512 GB of host memory.
# Data: for name in DAPO-Math-17k AIME-2024; do hf download "BytedTsinghua-SIA/$name" --repo-type dataset --local-dir data/dapo; done
# Published, not reproduced here: 80.4% on AIME 2024 for the model as released (Qwen's announcement). No result is published for these settings.
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  algorithm.rollout_correction.rollout_is=token \
  data.train_files=data/dapo/data/dapo-math-17k.parquet \
  data.val_files=data/dapo/data/aime-2024.parquet \
  data.train_batch_size=32 \
  data.max_prompt_length=2048 \
  data.max_response_length=8192 \
  data.truncation=left \
  actor_rollout_ref.model.path=Qwen/Qwen3-30B-A3B \
  actor_rollout_ref.actor.clip_ratio_high=0.28 \
  actor_rollout_ref.actor.router_replay.mode=R3 \
  actor_rollout_ref.actor.fsdp_config.expert_parallel_size=8 \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.tensor_model_parallel_size=4 \
  actor_rollout_ref.rollout.val_kwargs.temperature=0.6 \
  actor_rollout_ref.rollout.val_kwargs.top_p=0.95 \
  trainer.n_gpus_per_node=8 \
  trainer.total_training_steps=500 \
  trainer.test_freq=20 \
  trainer.default_local_dir=runs/qwen3-30b-a3b \
  "$@"
