defaults:
  - sdpo_common
  - _self_

actor_rollout_ref:
  actor:
    policy_loss:
      loss_mode: sdpo
    ppo_mini_batch_size: ${data.train_batch_size}
    optim:
      lr: 1.0e-5

trainer:
  val_before_train: false
