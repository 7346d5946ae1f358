#!/usr/bin/env bash
# Teach SmolLM2-135M-Instruct sums and differences below 50 with GRPO, on a GPU if there is one.
# Further arguments are overrides.
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')

"$python" -m trainer.prepare arithmetic --out data/arithmetic
"$python" -m trainer.main_ppo \
  algorithm.adv_estimator=grpo \
  data.train_files=data/arithmetic/train.parquet \
  data.val_files=data/arithmetic/test.parquet \
  data.train_batch_size=8 \
  data.max_prompt_length=64 \
  data.max_response_length=16 \
  custom_reward_function.path="'$here/score.py'" \
  actor_rollout_ref.model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  actor_rollout_ref.actor.optim.lr=1e-5 \
  actor_rollout_ref.rollout.n=8 \
  trainer.device="$device" \
  trainer.n_gpus_per_node=1 \
  trainer.total_training_steps=30 \
  trainer.test_freq=10 \
  trainer.default_local_dir="runs/demo-$(date +%Y%m%d-%H%M%S)" \
  "$@"
