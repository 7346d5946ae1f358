# verl's one-step-off trainer: separate devices generate the next batch while this one is trained.
defaults:
  - _self_

trainer:
  v1:
    trainer_mode: separate_async
    sampler:
      max_off_policy_threshold: 2
actor_rollout_ref:
  rollout:
    n_gpus_per_node: 8
algorithm:
  rollout_correction:
    bypass_mode: true
