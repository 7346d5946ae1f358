#!/usr/bin/env bash
# GRPO on GSM8K with Qwen3.5-4B, with its thinking turned off.
# Hardware: 4 GPUs of 80 GB. Install flash-linear-attention first, or the update is several times slower.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published: no result for these settings.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/grpo.sh" \
  data.train_batch_size=128 \
  +data.apply_chat_template_kwargs.enable_thinking=false \
  actor_rollout_ref.model.path=Qwen/Qwen3.5-4B \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 \
  actor_rollout_ref.rollout.n=8 \
  trainer.total_epochs=1 \
  trainer.default_local_dir=runs/gsm8k-qwen3_5 \
  "$@"
