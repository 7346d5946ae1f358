# This preset has the values of verl's example of the same name, for commands that start from it.
defaults:
  - _self_

data:
  train_batch_size: 256
  max_prompt_length: 1024
  max_response_length: 1024

actor_rollout_ref:
  rollout:
    multi_turn:
      enable: true
      max_assistant_turns: 5
