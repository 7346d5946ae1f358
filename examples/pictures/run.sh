#!/usr/bin/env bash
# Teach SmolVLM-256M to describe a shape by its colour, with GRPO.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

"${PYTHON:-python}" -m trainer.prepare shapes --out data/shapes
exec "$here/../demo/run.sh" \
  data.train_files=data/shapes/train.parquet \
  data.val_files=data/shapes/test.parquet \
  data.train_batch_size=4 \
  data.max_pixels=262144 \
  data.max_prompt_length=128 \
  data.max_response_length=8 \
  custom_reward_function.path="'$here/score.py'" \
  actor_rollout_ref.model.path=HuggingFaceTB/SmolVLM-256M-Instruct \
  actor_rollout_ref.model.freeze_vision_tower=true \
  actor_rollout_ref.rollout.n=16 \
  trainer.total_training_steps=10 \
  trainer.test_freq=10 \
  "$@"
