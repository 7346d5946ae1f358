# Teaches SmolLM2-135M-Instruct sums and differences below 50 with GRPO. Make the data first:
#   tandem prepare arithmetic --out data/arithmetic
defaults:
  - _self_

algorithm:
  adv_estimator: grpo
data:
  train_files: data/arithmetic/train.parquet
  val_files: data/arithmetic/test.parquet
  train_batch_size: 8
  max_prompt_length: 64
  max_response_length: 16
actor_rollout_ref:
  model:
    path: HuggingFaceTB/SmolLM2-135M-Instruct
  actor:
    optim:
      lr: 1.0e-5
  rollout:
    n: 8
trainer:
  n_gpus_per_node: 1
  total_training_steps: 30
  test_freq: 10
  default_local_dir: runs/demo
