#!/usr/bin/env bash
# GRPO on GSM8K with Qwen2.5-3B-Instruct, which may call a calculator.
# Hardware: 8 GPUs of 80 GB.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published: nothing for these settings.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/grpo.sh" \
  data.train_batch_size=256 \
  data.max_prompt_length=1024 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-3B-Instruct \
  actor_rollout_ref.rollout.n=16 \
  actor_rollout_ref.rollout.multi_turn.enable=true \
  actor_rollout_ref.rollout.multi_turn.function_tool_path="'$here/../calculator/tools.py'" \
  actor_rollout_ref.rollout.multi_turn.max_assistant_turns=5 \
  trainer.default_local_dir=runs/gsm8k-tools \
  "$@"
