#!/usr/bin/env bash
# SmolLM2-135M-Instruct trains on three environments at once: a rule, an agent with a tool, and one of the verifiers library.
# It needs `make verifiers`. RL starts from a short SFT stage, in which one sum in three has its answer in \boxed{}, and one product in three calls the tool.
# That model does either only sometimes, and never when it decodes greedily. GRPO teaches it to do both every time; it does not teach arithmetic.
# The SFT stage has no task of verifiers.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides. They and TANDEM_ENTRY apply only to the GRPO stage.
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')

for name in boxed products; do
  "$python" -m trainer.prepare $name --out data/$name
done
"$python" -m trainer.main_sft trainer.device="$device" trainer.n_gpus_per_node=1 \
  model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  "data.system_prompt='You may use the tool calculate.'" \
  'data.train_files=[data/products/sft.parquet,data/boxed/sft.parquet]' \
  'data.train_weights=[9,5]' \
  data.train_batch_size=14 \
  optim.lr=1e-4 \
  trainer.total_training_steps=16 \
  trainer.default_local_dir=runs/mix-sft
exec "$python" -m "trainer.${TANDEM_ENTRY:-main_ppo}" --config-path "$here" --config-name mix \
  examples="'$here/..'" \
  trainer.device="$device" \
  "$@"
