#!/usr/bin/env bash
# SFT of gemma-2-2b-it, a gated model, on GSM8K's solutions. ppo_after_sft.sh continues from the result.
# Hardware: 4 GPUs of 80 GB.
# Data: python -m trainer.prepare gsm8k --out data/gsm8k
# Published, not reproduced here: from 23.9% to 52.1% (verl, docs/algo/baseline.md).
# Extra arguments are passed on as overrides.
set -euo pipefail

exec "${PYTHON:-python}" -m "trainer.${TANDEM_ENTRY:-main_sft}" ${TANDEM_ENTRY:+--entry=sft} \
  data.train_files=data/gsm8k/train.parquet \
  data.val_files=data/gsm8k/test.parquet \
  data.response_key=extra_info \
  'data.response_dict_keys=[answer]' \
  data.prompt_key=prompt \
  model.path=google/gemma-2-2b-it \
  optim.lr=1e-5 \
  optim.lr_scheduler_type=cosine \
  optim.lr_warmup_steps_ratio=0.1 \
  trainer.total_epochs=2 \
  trainer.default_local_dir=runs/gsm8k-sft \
  "$@"
