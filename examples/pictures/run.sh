#!/usr/bin/env bash
# Teach SmolVLM-256M to count dots with GRPO. It runs on a CPU.
# Further arguments are overrides.
set -euo pipefail
here=$(dirname "$0")

"${PYTHON:-python}" -m trainer.prepare dots --out data/dots
"$here/../demo/run.sh" \
  data.train_files=data/dots/train.parquet \
  data.val_files=data/dots/test.parquet \
  data.train_batch_size=4 \
  data.max_pixels=262144 \
  data.max_prompt_length=128 \
  data.max_response_length=8 \
  actor_rollout_ref.model.path=HuggingFaceTB/SmolVLM-256M-Instruct \
  actor_rollout_ref.model.freeze_vision_tower=true \
  trainer.total_training_steps=15 \
  trainer.test_freq=15 \
  "$@"
