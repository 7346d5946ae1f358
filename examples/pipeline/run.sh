#!/usr/bin/env bash
# The whole pipeline on SmolLM2-135M-Instruct: SFT, a reward model, PPO against it, and DPO beside those two.
# SFT leaves a model that evades half of all questions. The preferences then ask for right answers.
# Hardware: a CPU, or one GPU if there is one.
# Data: generated automatically.
# Extra arguments are passed on as overrides. They and TANDEM_ENTRY apply only to the PPO stage, which comes last.
set -euo pipefail
here=$(dirname "$0")
python=${PYTHON:-python}
device=$("$python" -c 'import torch; print("cuda" if torch.cuda.is_available() else "cpu")')
machine=(trainer.device="$device" trainer.n_gpus_per_node=1)
pairs=(
  data.train_files=data/answers/pairs.parquet
  data.val_files=data/answers/test_pairs.parquet
  data.train_batch_size=16
  trainer.total_training_steps=16
)

"$python" -m trainer.prepare answers --out data/answers
"$python" -m trainer.main_sft "${machine[@]}" \
  model.path=HuggingFaceTB/SmolLM2-135M-Instruct \
  data.train_files=data/answers/sft.parquet \
  data.train_batch_size=16 \
  optim.lr=1e-4 \
  trainer.total_epochs=1 \
  trainer.default_local_dir=runs/pipeline-sft
"$python" -m trainer.main_dpo "${machine[@]}" "${pairs[@]}" \
  model.path=./runs/pipeline-sft \
  optim.lr=5e-6 \
  trainer.default_local_dir=runs/pipeline-dpo
"$python" -m trainer.main_rm "${machine[@]}" "${pairs[@]}" \
  model.path=./runs/pipeline-sft \
  trainer.default_local_dir=runs/pipeline-rm
# The reward model scores the training responses, and the rule in score.py checks the held-out answers.
exec "$here/../demo/ppo.sh" \
  data.train_files=data/answers/train.parquet \
  data.val_files=data/answers/test.parquet \
  actor_rollout_ref.model.path=./runs/pipeline-sft \
  actor_rollout_ref.actor.use_kl_loss=true \
  reward.reward_model.enable=true \
  reward.reward_model.model_path=./runs/pipeline-rm \
  trainer.total_training_steps=10 \
  trainer.default_local_dir=runs/pipeline-ppo \
  "$@"
