"""The schema: every setting with its type, default and description. Key names are verl's."""

from config.schema.agent import AgentConfig
from config.schema.algorithm import (
    AlgorithmConfig,
    FilterGroupsConfig,
    KlControlConfig,
    RolloutBudgetConfig,
    RolloutCorrectionConfig,
)
from config.schema.data import DataConfig, SftDataConfig
from config.schema.distillation import DistillationConfig
from config.schema.judge import JudgeConfig
from config.schema.keys import (
    ACTOR,
    ACTOR_ROLE,
    COMPILE,
    DISTILLATION,
    EXPERT_PARALLEL,
    FSDP_SECTIONS,
    JUDGE,
    MODE,
    MODEL,
    REF,
    REWARD_MODEL,
    ROLLOUT,
    TEACHER_LOSS,
    TEACHERS,
    ULYSSES,
)
from config.schema.model import FrozenFsdpConfig, FsdpConfig, ModelConfig, PolicyModelConfig
from config.schema.modes import Mode
from config.schema.multi_turn import MultiTurnConfig
from config.schema.preference import PreferenceConfig
from config.schema.reward import (
    CodeConfig,
    RewardConfig,
    RewardFunctionConfig,
    RewardKwargsConfig,
    RewardModelConfig,
)
from config.schema.rollout import RolloutConfig, SamplingConfig
from config.schema.root import SETTINGS, Config
from config.schema.server import RequestConfig, ServedConfig
from config.schema.teachers import TeacherConfig, TeacherLossConfig, TeachersConfig
from config.schema.trainer import TrainerConfig
from config.schema.training import (
    ActorConfig,
    Aggregation,
    Content,
    CriticConfig,
    OptimConfig,
    UpdateConfig,
)
from config.schema.workspace import WorkspaceConfig
