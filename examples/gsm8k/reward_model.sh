#!/usr/bin/env bash
# PPO with Qwen2-7B-Instruct, where a reward model scores the training responses. Validation checks the answers.
# Hardware: 8 GPUs of 80 GB.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published: nothing. The models are those of verl's example, which reports no result.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/ppo.sh" \
  algorithm.use_kl_in_reward=false \
  data.train_batch_size=1024 \
  actor_rollout_ref.model.path=Qwen/Qwen2-7B-Instruct \
  actor_rollout_ref.actor.ppo_mini_batch_size=256 \
  actor_rollout_ref.actor.optim.lr_warmup_steps_ratio=0.1 \
  critic.optim.lr_warmup_steps_ratio=0.05 \
  reward.reward_model.enable=true \
  reward.reward_model.model_path=sfairXC/FsfairX-LLaMA3-RM-v0.1 \
  trainer.default_local_dir=runs/gsm8k-reward-model \
  "$@"
