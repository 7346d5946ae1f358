#!/usr/bin/env bash
# DeepScaleR, stage 2 of 3: responses of up to 16k tokens, starting from the model that 8k.sh trained.
# Hardware: 4 nodes with 8 GPUs of 80 GB.
# Data: python -m trainer.prepare deepscaler --out data/deepscaler
# Published, not reproduced here: AIME 2024 from 28.8% to 43.1% after all three stages (DeepScaleR's README).
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/8k.sh" \
  data.max_response_length=16384 \
  actor_rollout_ref.model.path=./runs/deepscaler-8k \
  actor_rollout_ref.rollout.n=16 \
  trainer.nnodes=4 \
  trainer.total_training_steps=480 \
  trainer.default_local_dir=runs/deepscaler-16k \
  "$@"
