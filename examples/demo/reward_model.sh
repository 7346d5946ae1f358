#!/usr/bin/env bash
# The demo's questions, scored by a reward model that rates only how relevant a reply is. Validation checks the answers.
# The reward rises whether or not the answers are correct. The report's samples show how the policy exploits that.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")
pair='[CLS] {{ messages[-2].content }} [SEP] {{ messages[-1].content }} [SEP]'

exec "$here/run.sh" \
  reward.reward_model.enable=true \
  reward.reward_model.model_path=cross-encoder/ms-marco-MiniLM-L6-v2 \
  reward.reward_model.custom_chat_template="'$pair'" \
  trainer.total_training_steps=10 \
  "$@"
