#!/usr/bin/env bash
# PPO on GSM8K with Qwen2.5-0.5B-Instruct.
# Hardware: one GPU of 24 GB or more.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published, not reproduced here: from 36.4% to 56.7% (verl, docs/algo/baseline.md).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=gae \
  algorithm.use_kl_in_reward=true \
  data.train_files=data/gsm8k/train.parquet \
  data.val_files=data/gsm8k/test.parquet \
  data.train_batch_size=256 \
  data.max_prompt_length=1024 \
  data.max_response_length=512 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-0.5B-Instruct \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 \
  trainer.total_epochs=15 \
  trainer.test_freq=10 \
  trainer.default_local_dir=runs/gsm8k-ppo \
  "$@"
