#!/usr/bin/env bash
# The demo's task with LoRA.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/run.sh" \
  actor_rollout_ref.model.lora_rank=16 \
  actor_rollout_ref.actor.optim.lr=3e-4 \
  "$@"
