#!/usr/bin/env bash
# SDPO on tool use with Qwen3-8B. It uses the sdpo preset. For the GRPO baseline, add
#   --config-name baseline_grpo trainer.default_local_dir=runs/grpo-tooluse
# Hardware: 4 GPUs of 80 GB; the SDPO project used 4 GH200.
# Data: in the folder that holds a clone of the SDPO project, run
#   python -m trainer.prepare tooluse --source SDPO/datasets/tooluse --out data/tooluse
# Published, not reproduced here: 70.2% against GRPO's 66.6%, over tool use and science tasks together (arXiv:2601.20802).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" --config-name sdpo \
  actor_rollout_ref.actor.optim.lr_warmup_steps=10 \
  actor_rollout_ref.actor.self_distillation.include_environment_feedback=false \
  actor_rollout_ref.rollout.val_kwargs.n=16 \
  trainer.default_local_dir=runs/sdpo-tooluse \
  "$@"
