#!/usr/bin/env bash
# SmolLM2-135M-Instruct learns to ask a calculator for products of three-digit numbers.
# A short SFT stage shows it a tool call in one example out of three. GRPO then teaches it to call the tool every time.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides. They and TANDEM_ENTRY apply only to the GRPO stage.
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')
shared=("data.system_prompt='You may use the tool calculate.'" trainer.device="$device" trainer.n_gpus_per_node=1)

"$python" -m trainer.prepare products --out data/products
"$python" -m trainer.main_sft "${shared[@]}" \
  model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  data.train_files=data/products/sft.parquet \
  data.train_batch_size=9 \
  optim.lr=1e-4 \
  trainer.total_training_steps=16 \
  trainer.default_local_dir=runs/calculator-sft
exec "$here/../demo/run.sh" "${shared[@]}" \
  data.train_files=data/products/train.parquet \
  data.val_files=data/products/test.parquet \
  data.train_batch_size=4 \
  data.max_response_length=96 \
  actor_rollout_ref.model.path=./runs/calculator-sft \
  actor_rollout_ref.rollout.multi_turn.enable=true \
  actor_rollout_ref.rollout.multi_turn.function_tool_path="'$here/tools.py'" \
  actor_rollout_ref.rollout.multi_turn.max_assistant_turns=2 \
  trainer.total_training_steps=6 \
  trainer.test_freq=6 \
  "$@"
