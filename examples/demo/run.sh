#!/usr/bin/env bash
# GRPO teaches SmolLM2-135M-Instruct sums and differences below 50. The settings come from the demo preset.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides.
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')

"$python" -m trainer.prepare arithmetic --out data/arithmetic
exec "$python" -m "trainer.${TANDEM_ENTRY:-main_ppo}" --config-name demo \
  custom_reward_function.path="'$here/score.py'" \
  trainer.device="$device" \
  trainer.default_local_dir="runs/demo-$(date +%Y%m%d-%H%M%S)" \
  "$@"
