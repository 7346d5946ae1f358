"""All sections together, and what follows from several of them."""

from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from config.schema.algorithm import AlgorithmConfig, RolloutCorrectionConfig
from config.schema.data import DataConfig
from config.schema.distillation import DistillationConfig
from config.schema.fields import build, section, setting, settings_of
from config.schema.keys import ACTOR, FSDP_SECTIONS, ULYSSES
from config.schema.model import FrozenFsdpConfig, PolicyModelConfig
from config.schema.reward import RewardConfig
from config.schema.rollout import RolloutConfig
from config.schema.trainer import ProfilerConfig, RayConfig, TrainerConfig
from config.schema.training import ActorConfig, Content, CriticConfig, RefConfig, UpdateConfig


@dataclass(frozen=True)
class ActorRolloutRefConfig:
    model: PolicyModelConfig = section(PolicyModelConfig)
    actor: ActorConfig = section(ActorConfig)
    ref: RefConfig = section(RefConfig)
    rollout: RolloutConfig = section(
        RolloutConfig, temperature={"above": 0, "meaning": "Sampling temperature, also used for log-probs"}
    )
    nccl_timeout: float = setting(1800.0, "Seconds that a rank waits for the others in a collective", above=0)


@dataclass(frozen=True)
class Config:
    data: DataConfig = section(DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(ActorRolloutRefConfig)
    critic: CriticConfig = section(
        CriticConfig,
        **{
            name: {"follows": f"{ACTOR}.{name}"}
            for name in (
                "ppo_mini_batch_size",
                "ppo_max_token_len_per_gpu",
                "ppo_epochs",
                "loss_agg_mode",
                "use_dynamic_bsz",
                "shuffle",
            )
        },
        log_prob_micro_batch_size_per_gpu={
            "meaning": "Cap on sequences per value pass, per device; null is the update's"
        },
        log_prob_max_token_len_per_gpu={
            "meaning": "Tokens per value pass, per device",
            "follows": "critic.ppo_max_token_len_per_gpu",
        },
    )
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    reward: RewardConfig = section(RewardConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    global_profiler: ProfilerConfig = section(ProfilerConfig)
    ray_kwargs: RayConfig = section(RayConfig)
    supervised: bool = False
    """Whether the launch line is that of SFT."""
    given: dict[str, str] = field(default_factory=dict)
    """The keys that the user gave, by today's name, each as they spelt it."""
    accepted: dict[str, str] = field(default_factory=dict)
    """The user's keys that are no settings, each with the reason why it cannot matter."""

    def value(self, key: str) -> Any:
        return attrgetter(key)(self)

    def with_values(self, values: dict[str, Any]) -> "Config":
        """By dotted key. The values are not checked, and settings that follow these keep theirs."""
        present = {key: self.value(key) for key in (*SETTINGS, "supervised", "given", "accepted")}
        return build(Config, present | values)

    @property
    def model(self) -> PolicyModelConfig:
        return self.actor_rollout_ref.model

    @property
    def actor(self) -> ActorConfig:
        return self.actor_rollout_ref.actor

    @property
    def ref(self) -> RefConfig:
        return self.actor_rollout_ref.ref

    @property
    def rollout(self) -> RolloutConfig:
        return self.actor_rollout_ref.rollout

    @property
    def correction(self) -> RolloutCorrectionConfig:
        return self.algorithm.rollout_correction

    @property
    def distillation(self) -> DistillationConfig | None:
        return self.actor.self_distillation if self.actor.policy_loss.loss_mode == "sdpo" else None

    @property
    def teacher_model(self) -> PolicyModelConfig:
        path = self.actor.self_distillation.teacher_path
        return PolicyModelConfig(path, self.model.trust_remote_code) if path else self.model

    def fsdp_of(self, role: str) -> FrozenFsdpConfig:
        """A teacher's shards and tokens must lie as its student's do."""
        own, actors = self.value(FSDP_SECTIONS[role]), self.actor.fsdp_config
        return (
            replace(own, fsdp_size=actors.fsdp_size, **{ULYSSES: getattr(actors, ULYSSES)})
            if role == "teacher"
            else own
        )

    def update_of(self, role: str) -> UpdateConfig:
        return self.critic if role == "critic" else self.actor

    def saved_contents(self, roles: list[str]) -> dict[str, list[Content]]:
        return {role: self.update_of(role).checkpoint.save_contents for role in roles if self.trainer.keeps_checkpoints}

    @property
    def context_length(self) -> int:
        if self.supervised:
            return self.data.max_length
        both = self.data.max_prompt_length + self.data.max_response_length
        return min(both, self.rollout.max_model_len or both)

    @property
    def needs_engine(self) -> bool:
        return not (self.supervised or self.trainer.replay_episodes)

    @property
    def needs_reference(self) -> bool:
        return self.actor.use_kl_loss or self.algorithm.use_kl_in_reward

    @property
    def needs_old_log_prob_pass(self) -> bool:
        """Whether anything before the loss reads them. Otherwise the actor's update finds them as it goes."""
        correction = self.correction
        in_reward = self.algorithm.use_kl_in_reward and not correction.bypass_mode
        return in_reward or bool(correction.rollout_rs) or (correction.weighs and correction.rollout_is_batch_normalize)


SETTINGS = dict(settings_of(Config))
