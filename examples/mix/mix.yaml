# run.sh makes the data and the starting model, and names the folder of the examples.
examples: examples

algorithm:
  adv_estimator: grpo
data:
  train_batch_size: 16
  max_prompt_length: 64
  max_response_length: 16
  val_max_samples: 100
  system_prompt: You may use the tool calculate.
actor_rollout_ref:
  model:
    path: ./runs/mix-sft
  actor:
    optim:
      lr: 1.0e-5
  rollout:
    n: 8
trainer:
  n_gpus_per_node: 1
  total_training_steps: 10
  default_local_dir: runs/mix

environments:
  sums:
    weight: 2
    data:
      train_files: data/boxed/train.parquet
      val_files: data/boxed/test.parquet
    custom_reward_function:
      path: ${examples}/mix/boxed.py
  products:
    data:
      train_files: data/products/train.parquet
      val_files: data/products/test.parquet
      val_max_samples: 32
      max_response_length: 96
    custom_reward_function:
      path: ${examples}/demo/score.py
    actor_rollout_ref:
      rollout:
        n: 4
        multi_turn:
          enable: true
          function_tool_path: ${examples}/calculator/tools.py
          max_assistant_turns: 2
  # This one scores its own episodes.
  words:
    data:
      train_files: verifiers:${examples}/verifiers/pick_word.py
      val_files: verifiers:${examples}/verifiers/pick_word.py
    actor_rollout_ref:
      rollout:
        agent:
          verifiers:
            env:
              taskset:
                num_words: 5
