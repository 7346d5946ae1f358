#!/usr/bin/env bash
# GRPO on tasks in Harbor's format: Qwen3-4B-Instruct-2507 works on them through mini-swe-agent, and their tests score it.
# Each episode runs in bubblewrap, with this node's programs and no network. See docs/workspaces.md.
# AGENT_VENV names the virtual environment that has mini-swe-agent==2.4.6.
# Hardware: 8 GPUs of 80 GB.
# Data: the three tasks beside this script. For a real run, name a folder of your own in data.train_files.
# Published: nothing for these settings.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")
# Without these, it would ask its first-time questions, fail on a model without a price, and download a price list.
settings='MSWEA_CONFIGURED=true MSWEA_COST_TRACKING=ignore_errors LITELLM_LOCAL_MODEL_COST_MAP=True'
# shellcheck disable=SC2016  # The workspace's shell fills in $TASK.
agent='mini --model=openai/policy --agent-class=default --task="$TASK"'

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  data.train_files="$here/tasks" \
  data.train_batch_size=3 \
  data.max_prompt_length=4096 \
  data.max_response_length=4096 \
  actor_rollout_ref.model.path=Qwen/Qwen3-4B-Instruct-2507 \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.agent.command="'$settings $agent'" \
  actor_rollout_ref.rollout.agent.max_processes=16 \
  actor_rollout_ref.rollout.agent.workspace.enable=true \
  actor_rollout_ref.rollout.agent.workspace.image=host \
  actor_rollout_ref.rollout.agent.workspace.mounts="[${AGENT_VENV:-mini-swe-agent}]" \
  trainer.n_gpus_per_node=8 \
  trainer.total_training_steps=20 \
  trainer.default_local_dir=runs/harbor \
  "$@"
