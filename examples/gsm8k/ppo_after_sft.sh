#!/usr/bin/env bash
# PPO on GSM8K, starting from the model that sft.sh trained.
# Hardware: 4 GPUs of 80 GB.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published, not reproduced here: from 52.1% to 64.0% (verl, docs/algo/baseline.md).
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/ppo.sh" \
  data.train_batch_size=512 \
  actor_rollout_ref.model.path=./runs/gsm8k-sft \
  actor_rollout_ref.actor.ppo_mini_batch_size=128 \
  trainer.default_local_dir=runs/gsm8k-sft-ppo \
  "$@"
