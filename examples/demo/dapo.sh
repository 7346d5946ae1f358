#!/usr/bin/env bash
# The demo's task with DAPO: groups whose responses all score the same are replaced, and long responses are penalised.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")

exec "$here/run.sh" \
  algorithm.filter_groups.enable=true \
  algorithm.filter_groups.metric=acc \
  actor_rollout_ref.actor.ppo_mini_batch_size=4 \
  actor_rollout_ref.actor.clip_ratio_high=0.28 \
  reward.reward_manager.name=dapo \
  'reward.reward_kwargs.overlong_buffer_cfg={enable:true,len:4,penalty_factor:0.25}' \
  trainer.total_training_steps=10 \
  "$@"
