"""The dotted names of the sections that messages and checks refer to."""

ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
DISTILLATION = f"{ACTOR}.self_distillation"
TEACHERS = "distillation.teacher_models"
TEACHER_LOSS = "distillation.distillation_loss"
REWARD_MODEL = "reward.reward_model"
JUDGE = "reward.judge"
MODE = "trainer.v1.trainer_mode"
ULYSSES = "ulysses_sequence_parallel_size"
EXPERT_PARALLEL = "expert_parallel_size"
COMPILE = "use_torch_compile"
FSDP_SECTIONS = (
    f"{ACTOR}.fsdp_config",
    f"{REF}.fsdp_config",
    "critic.fsdp",
    f"{REWARD_MODEL}.fsdp_config",
)
ACTOR_ROLE = "actor"
"""The name of the model that is sampled and exported, and of its folder in a checkpoint."""
