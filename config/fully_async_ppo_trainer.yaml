# verl's fully asynchronous trainer. A step is all that it trains on between two weight transfers:
# trigger_parameter_sync_step x require_batches x actor_rollout_ref.actor.ppo_mini_batch_size prompts.
defaults:
  - _self_

trainer:
  v1:
    trainer_mode: separate_async
async_training:
  trigger_parameter_sync_step: 4
  require_batches: 1
actor_rollout_ref:
  rollout:
    n_gpus_per_node: 8
algorithm:
  rollout_correction:
    bypass_mode: true
