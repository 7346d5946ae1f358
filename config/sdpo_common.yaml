# The sdpo and baseline_grpo presets share these values of lasgroup/SDPO. The variable TASK names the data folder.
vars:
  task: ${oc.env:TASK,data/tooluse}

data:
  train_files: ${vars.task}/train.parquet
  val_files: ${vars.task}/test.parquet
  train_batch_size: 32
  max_prompt_length: 2048
  max_response_length: 8192
  filter_overlong_prompts: true
  apply_chat_template_kwargs:
    enable_thinking: false

actor_rollout_ref:
  model:
    path: Qwen/Qwen3-8B
  actor:
    # This is equivalent to their micro-batches of one sequence.
    loss_agg_mode: seq-mean-token-mean
  rollout:
    n: 8
    gpu_memory_utilization: 0.55
    val_kwargs:
      temperature: 0.6
      top_p: 0.95
      n: 4

algorithm:
  adv_estimator: grpo
  norm_adv_by_std_in_grpo: false
  rollout_correction:
    rollout_is: token
    rollout_is_threshold: 2.0

reward:
  use_reward_loop: false

trainer:
  test_freq: 5
