#!/usr/bin/env bash
# GRPO through an agent harness: Qwen3-4B-Instruct-2507 multiplies two numbers, and writes the answer to a file.
# HARNESS is codex, claude_code, mini_swe_agent, smolagents, pydantic_ai or dspy. See docs/harnesses.md.
# HARNESS_PYTHON names the interpreter of a harness that is a library in an environment of its own.
# The model gets a shell with your permissions, so run this in a container.
# Hardware: 8 GPUs of 80 GB.
# Data: python -m trainer.prepare products --out data/products
# Published: nothing for these settings.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")
harness=${HARNESS:-codex}

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_ppo}" \
  algorithm.adv_estimator=grpo \
  data.train_files=data/products/train.parquet \
  data.val_files=data/products/test.parquet \
  data.train_batch_size=32 \
  data.max_prompt_length=28672 \
  data.max_response_length=4096 \
  actor_rollout_ref.model.path=Qwen/Qwen3-4B-Instruct-2507 \
  actor_rollout_ref.rollout.n=8 \
  actor_rollout_ref.rollout.agent.command="'${HARNESS_PYTHON:-python} $here/run_$harness.py'" \
  actor_rollout_ref.rollout.agent.max_processes=16 \
  trainer.n_gpus_per_node=8 \
  trainer.total_training_steps=20 \
  trainer.default_local_dir="runs/$harness" \
  "$@"
