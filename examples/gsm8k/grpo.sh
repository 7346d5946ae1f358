#!/usr/bin/env bash
# GRPO on GSM8K with Qwen2-7B-Instruct.
# Hardware: 8 GPUs of 80 GB.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published, not reproduced here: 89% (verl, docs/algo/baseline.md).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  data.train_files=data/gsm8k/train.parquet \
  data.val_files=data/gsm8k/test.parquet \
  data.train_batch_size=1024 \
  data.max_response_length=1024 \
  actor_rollout_ref.model.path=Qwen/Qwen2-7B-Instruct \
  actor_rollout_ref.actor.use_kl_loss=true \
  actor_rollout_ref.rollout.n=5 \
  trainer.total_epochs=15 \
  trainer.test_freq=5 \
  trainer.default_local_dir=runs/gsm8k-grpo \
  "$@"
