#!/usr/bin/env bash
# TinyZero: PPO on Countdown with the base model Qwen2.5-3B.
# Hardware: 2 GPUs of 80 GB.
# Data: python -m trainer.prepare countdown --out data/countdown
# Published, not reproduced here: the 3B model learns to search and to verify its answers, and the 0.5B
# model does not (TinyZero's README, which gives no figure). The tasks and their wording are Tandem's own.
# Extra arguments are passed on as overrides.
set -euo pipefail
# A base model continues plain text, so this template writes the prompt as a dialogue.
dialogue=$'User: {{ messages[-1].content }}\nAssistant: <think>'

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=gae \
  algorithm.use_kl_in_reward=true \
  data.train_files=data/countdown/train.parquet \
  data.val_files=data/countdown/test.parquet \
  data.train_batch_size=256 \
  data.max_prompt_length=256 \
  data.max_response_length=1024 \
  actor_rollout_ref.model.path=Qwen/Qwen2.5-3B \
  actor_rollout_ref.model.custom_chat_template="'$dialogue'" \
  actor_rollout_ref.actor.ppo_mini_batch_size=64 \
  actor_rollout_ref.actor.entropy_coeff=0.001 \
  trainer.total_epochs=15 \
  trainer.test_freq=100 \
  trainer.default_local_dir=runs/countdown \
  "$@"
