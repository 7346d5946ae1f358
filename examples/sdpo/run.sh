#!/usr/bin/env bash
# The demo's task with SDPO: the model learns from itself, shown a sibling's answer or the reward function's feedback.
# It runs on a CPU. Further arguments are overrides, such as a form that no sample hits without feedback:
#   examples/sdpo/run.sh "custom_reward_function.reward_kwargs.form='Result: N'"
set -euo pipefail
here=$(dirname "$0")

"$here/../demo/run.sh" \
  actor_rollout_ref.actor.policy_loss.loss_mode=sdpo \
  actor_rollout_ref.actor.loss_agg_mode=seq-mean-token-mean \
  custom_reward_function.path="'$here/score.py'" \
  "$@"
