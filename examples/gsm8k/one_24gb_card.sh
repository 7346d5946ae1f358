#!/usr/bin/env bash
# GRPO on GSM8K that trains all weights of Qwen2.5-1.5B-Instruct, which are stored in bf16 to fit in memory.
# Hardware: one GPU of 24 GB.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published: nothing for these settings.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/grpo.sh" \
  data.train_batch_size=64 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-1.5B-Instruct \
  actor_rollout_ref.actor.fsdp_config.model_dtype=bf16 \
  trainer.n_gpus_per_node=1 \
  trainer.total_epochs=1 \
  trainer.test_freq=20 \
  trainer.default_local_dir=runs/gsm8k-24gb \
  "$@"
