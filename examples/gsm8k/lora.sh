#!/usr/bin/env bash
# GRPO with LoRA on GSM8K with Qwen2.5-7B-Instruct.
# Hardware: one GPU of 24 GB or more; verl's example used 8. It fills such a card, so one with less usable memory,
#   such as an L4 or an A10, needs actor_rollout_ref.actor.fsdp_config.offload_policy=true.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published, not reproduced here: 93.4% (verl, docs/algo/baseline.md).
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/grpo.sh" \
  data.train_batch_size=64 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-7B-Instruct \
  actor_rollout_ref.model.lora_rank=32 \
  actor_rollout_ref.model.lora_alpha=32 \
  actor_rollout_ref.actor.optim.lr=3e-5 \
  trainer.total_epochs=1 \
  trainer.default_local_dir=runs/gsm8k-lora \
  "$@"
