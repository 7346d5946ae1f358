#!/usr/bin/env bash
# GRPO on geometry3k with Qwen2.5-VL-7B-Instruct.
# Hardware: 8 GPUs of 80 GB.
# Data: python -m trainer.prepare geo3k --out data/geo3k
# Published, not reproduced here: from 37% to 48% (EasyR1, assets/baselines.md).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  data.train_files=data/geo3k/train.parquet \
  data.val_files=data/geo3k/test.parquet \
  data.train_batch_size=512 \
  data.max_prompt_length=2048 \
  data.max_response_length=2048 \
  data.filter_overlong_prompts=true \
  data.min_pixels=262144 \
  data.max_pixels=4194304 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-VL-7B-Instruct \
  actor_rollout_ref.actor.ppo_mini_batch_size=128 \
  actor_rollout_ref.actor.use_kl_loss=true \
  actor_rollout_ref.actor.kl_loss_coef=0.01 \
  actor_rollout_ref.rollout.n=5 \
  actor_rollout_ref.rollout.val_kwargs.temperature=0.6 \
  actor_rollout_ref.rollout.val_kwargs.top_p=0.95 \
  trainer.total_epochs=15 \
  trainer.test_freq=5 \
  trainer.experiment_name=geometry3k \
  trainer.default_local_dir=runs/geometry3k \
  "$@"
