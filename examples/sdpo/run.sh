#!/usr/bin/env bash
# The demo's task with SDPO: the teacher is the model itself, shown a correct response or the reward's feedback.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides. This one requires a unit that the model can learn only from feedback:
#   examples/sdpo/run.sh custom_reward_function.reward_kwargs.unit=apples
set -euo pipefail
here=$(dirname "$0")
own=actor_rollout_ref.actor.self_distillation

# A model this small gains little from the default templates, but it can repeat a sentence.
# The forward KL over all tokens lets it learn a word that is not yet among its top-k tokens.
exec "$here/../demo/run.sh" \
  actor_rollout_ref.actor.policy_loss.loss_mode=sdpo \
  "$own.reprompt_template='{prompt} Repeat this sentence: \"{solution}{feedback}\"'" \
  "$own.solution_template='{successful_previous_attempt}'" \
  "$own.feedback_template='{feedback_raw}'" \
  "$own.distillation_topk=null" \
  "$own.alpha=0" \
  actor_rollout_ref.actor.optim.lr=3e-5 \
  custom_reward_function.path="'$here/score.py'" \
  "$@"
