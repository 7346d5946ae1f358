#!/usr/bin/env bash
# An agent that imports only `openai` teaches SmolLM2-135M-Instruct to use a calculator. It needs `pip install openai`.
# A short SFT stage shows the model a tool call in one example out of three. GRPO then trains it through the agent.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides. They and TANDEM_ENTRY apply only to the GRPO stage.
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')

"$python" -m trainer.prepare products --out data/products
"$python" -m trainer.main_sft trainer.device="$device" trainer.n_gpus_per_node=1 \
  model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  "data.system_prompt='You may use the tool calculate.'" \
  data.train_files=data/products/sft.parquet \
  data.train_batch_size=9 \
  optim.lr=1e-4 \
  trainer.total_training_steps=16 \
  trainer.default_local_dir=runs/calculator-sft
exec "$python" -m "trainer.${TANDEM_ENTRY:-main_ppo}" --config-name demo trainer.device="$device" \
  actor_rollout_ref.rollout.agent.command="'python \"$here/agent.py\"'" \
  actor_rollout_ref.model.path=./runs/calculator-sft \
  data.train_files=data/products/train.parquet \
  data.val_files=data/products/test.parquet \
  data.train_batch_size=4 \
  data.max_response_length=96 \
  trainer.total_training_steps=6 \
  trainer.test_freq=6 \
  trainer.default_local_dir="runs/agent-$(date +%Y%m%d-%H%M%S)" \
  "$@"
