defaults:
  - sdpo_common
  - _self_

actor_rollout_ref:
  actor:
    ppo_mini_batch_size: 8
    clip_ratio_high: 0.28
