#!/usr/bin/env bash
# DeepScaleR, stage 1 of 3: GRPO on DeepSeek-R1-Distill-Qwen-1.5B with responses of up to 8k tokens.
# Hardware: 8 GPUs of 80 GB.
# Data: python -m trainer.prepare deepscaler --out data/deepscaler
# Published, not reproduced here: AIME 2024 from 28.8% to 43.1% after all three stages (DeepScaleR's README).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  data.train_files=data/deepscaler/train.parquet \
  data.val_files=data/deepscaler/test.parquet \
  data.train_batch_size=128 \
  data.max_prompt_length=1024 \
  data.max_response_length=8192 \
  data.filter_overlong_prompts=true \
  actor_rollout_ref.model.path=deepseek-ai/DeepSeek-R1-Distill-Qwen-1.5B \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 \
  actor_rollout_ref.actor.use_kl_loss=true \
  actor_rollout_ref.actor.entropy_coeff=0.001 \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.temperature=0.6 \
  actor_rollout_ref.rollout.val_kwargs.n=16 \
  actor_rollout_ref.rollout.val_kwargs.temperature=0.6 \
  trainer.total_training_steps=1040 \
  trainer.test_freq=20 \
  trainer.default_local_dir=runs/deepscaler-8k \
  "$@"
