"""Settings for the actor, the reference model and the critic."""

from dataclasses import dataclass
from typing import Literal

from config.schema.algorithm import KlEstimator
from config.schema.distillation import DistillationConfig
from config.schema.fields import section, setting
from config.schema.keys import ACTOR, EXPERT_PARALLEL, MODEL, ULYSSES
from config.schema.model import COMPILED_AS_THE_ACTOR, FrozenFsdpConfig, FsdpConfig, ModelConfig

Aggregation = Literal[
    "token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"
]
Content = Literal["model", "optimizer", "extra", "hf_model"]
DEFAULT_MINI_BATCH_PROMPTS = 256


@dataclass(frozen=True)
class OptimConfig:
    """The AdamW optimizer and its learning rate schedule."""

    lr: float = setting(1e-6, at_least=0)
    """Peak learning rate."""
    betas: list[float] = setting([0.9, 0.999], at_least=0, at_most=0.999999)
    """AdamW's beta1 and beta2."""
    weight_decay: float = setting(0.01, at_least=0)
    """AdamW's weight decay."""
    lr_scheduler_type: Literal["constant", "cosine"] = setting("constant")
    """Learning rate schedule after warmup."""
    lr_warmup_steps: int = setting(-1)
    """Number of training steps of learning rate warmup; a negative value uses
    lr_warmup_steps_ratio."""
    lr_warmup_steps_ratio: float = setting(0.0, at_least=0, at_most=1)
    """Learning rate warmup as a fraction of all training steps."""
    min_lr_ratio: float = setting(0.0, at_least=0, at_most=1)
    """Final learning rate of the cosine schedule, as a fraction of the peak."""


@dataclass(frozen=True)
class CheckpointContentsConfig:
    """The parts of a model's checkpoint that are saved and loaded."""

    save_contents: list[Content] = setting(["model", "optimizer", "extra"])
    """Parts that a checkpoint saves; hf_model adds the actor in Hugging Face format."""
    load_contents: list[Content] = setting(["model", "optimizer", "extra"])
    """Parts that are loaded from a checkpoint, if it has them."""


@dataclass(frozen=True)
class UpdateConfig:
    """The training settings that the actor and the critic have in common."""

    ppo_mini_batch_size: int | None = setting(None, at_least=1)
    """Prompts per optimizer step, over all devices; null is 256, or the batch size if that is
    smaller."""
    ppo_micro_batch_size_per_gpu: int | None = setting(None, at_least=1)
    """Maximum sequences per training micro-batch, per device."""
    ppo_max_token_len_per_gpu: int | None = setting(None, at_least=1)
    """Maximum tokens per training micro-batch, per device; null is planned from sequence lengths
    and memory."""
    use_dynamic_bsz: bool = setting(False)
    """Size micro-batches by tokens alone, ignoring the limit on sequences."""
    shuffle: bool = setting(False)
    """Shuffle the order of the mini-batches in each PPO epoch after the first."""
    ppo_epochs: int = setting(1, at_least=1)
    """Number of epochs over each step's mini-batches."""
    grad_clip: float = setting(1.0, above=0)
    """Maximum gradient norm."""
    loss_agg_mode: Aggregation = setting("token-mean")
    """How per-token losses are aggregated into one loss."""
    loss_scale_factor: float | None = setting(None, above=0, follows="data.max_response_length")
    """Constant by which seq-mean-token-sum-norm divides the loss."""
    optim: OptimConfig = section(OptimConfig)
    checkpoint: CheckpointContentsConfig = section(CheckpointContentsConfig)


@dataclass(frozen=True)
class PolicyLossConfig:
    """The choice of policy loss."""

    loss_mode: str = setting("vanilla")
    """Policy loss, such as vanilla (PPO's clipped loss), gspo, cispo, sapo, dppo_tv or sdpo."""
    clip_cov_ratio: float = setting(0.0002, above=0, at_most=1)
    """Fraction of a mini-batch's tokens that clip_cov leaves out of the loss."""
    clip_cov_lb: float = setting(1.0)
    """Lower bound on the covariance of the tokens that clip_cov may leave out."""
    clip_cov_ub: float = setting(5.0)
    """Upper bound on the covariance of the tokens that clip_cov may leave out."""
    kl_cov_ratio: float = setting(0.0002, above=0, at_most=1)
    """Fraction of a mini-batch's tokens, those with the highest covariance, that kl_cov
    penalises."""
    ppo_kl_coef: float = setting(0.1, at_least=0)
    """Coefficient of kl_cov's penalty."""
    centering_top_k: int = setting(8, at_least=1, at_most=20)
    """Number of the engine's likeliest tokens over which score_centering is exact."""
    centering_ratio_min: float = setting(0.5, at_least=0, at_most=1)
    """Ratio of trainer to engine probability below which score_centering masks a token."""
    centering_ratio_max: float = setting(5.0, at_least=1)
    """Ratio of trainer to engine probability above which score_centering masks a token."""

    @property
    def centers_scores(self) -> bool:
        return self.loss_mode == "score_centering"

    @property
    def sampler_top_k(self) -> int:
        """How many of the engine's likeliest tokens the loss reads at each position."""
        return self.centering_top_k if self.centers_scores else 0


@dataclass(frozen=True)
class ProfiledRanksConfig:
    """The choice of ranks that write profiler traces."""

    ranks: list[int] = setting([], at_least=0)
    """Ranks that write a profiler trace; an empty list means all."""
    all_ranks: bool = setting(False)
    """Profile every rank, regardless of ranks."""


@dataclass(frozen=True)
class RouterReplayConfig:
    """Routing replay, in which an update uses the experts that were chosen earlier."""

    mode: Literal["disabled", "R2", "R3"] = setting("disabled")
    """Whose choices of experts the update repeats: R2 those of the old log-probs, and R3 the
    engine's."""


@dataclass(frozen=True)
class ActorConfig(UpdateConfig):
    """The `actor_rollout_ref.actor` section: the policy's loss, optimizer and sharding."""

    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    self_distillation: DistillationConfig = section(DistillationConfig)
    clip_ratio: float = setting(0.2, at_least=0)
    """PPO's clip range, the default of both clip_ratio_low and clip_ratio_high."""
    clip_ratio_low: float = setting(0.2, at_least=0, follows=f"{ACTOR}.clip_ratio")
    """The probability ratio is clipped from below at 1 - clip_ratio_low."""
    clip_ratio_high: float = setting(0.2, at_least=0, follows=f"{ACTOR}.clip_ratio")
    """The probability ratio is clipped from above at 1 + clip_ratio_high."""
    clip_ratio_c: float = setting(3.0, above=1)
    """Dual-clip PPO's upper bound on the ratio where the advantage is negative."""
    tau_pos: float = setting(1.0, above=0)
    """Temperature of SAPO's gate where the advantage is positive."""
    tau_neg: float = setting(1.05, above=0)
    """Temperature of SAPO's gate where the advantage is not positive."""
    mask_truncated_responses: bool = setting(False)
    """Leave the responses that hit the length limit out of the actor's loss and its divisor."""
    entropy_coeff: float = setting(0.0)
    """Coefficient of the entropy bonus."""
    use_kl_loss: bool = setting(False)
    """Add a KL term against the reference model to the loss."""
    kl_loss_coef: float = setting(0.001, at_least=0)
    """Coefficient of the KL loss."""
    kl_loss_type: KlEstimator = setting("low_var_kl")
    """Estimator of the KL loss."""
    router_replay: RouterReplayConfig = section(RouterReplayConfig)
    fsdp_config: FsdpConfig = section(FsdpConfig)
    profiler: ProfiledRanksConfig = section(ProfiledRanksConfig)


@dataclass(frozen=True)
class LogProbPassConfig:
    """The micro-batch limits of a forward pass without gradients."""

    log_prob_micro_batch_size_per_gpu: int | None = setting(None, at_least=1)
    """Maximum sequences per micro-batch when computing log-probs, per device."""
    log_prob_max_token_len_per_gpu: int | None = setting(
        None, at_least=1, follows=f"{ACTOR}.ppo_max_token_len_per_gpu"
    )
    """Maximum tokens per micro-batch when computing log-probs, per device."""


@dataclass(frozen=True)
class RefConfig(LogProbPassConfig):
    """The `actor_rollout_ref.ref` section: the reference model's micro-batches and sharding."""

    log_prob_use_dynamic_bsz: bool = setting(False, follows=f"{ACTOR}.use_dynamic_bsz")
    """Size the reference model's micro-batches by tokens alone, ignoring the limit on sequences."""
    keep_adapter: bool = setting(False)
    """Make the starting policy the reference, with the adapter of model.lora_adapter_path, and not
    the base model."""
    fsdp_config: FrozenFsdpConfig = section(
        FrozenFsdpConfig,
        ulysses_sequence_parallel_size={"follows": f"{ACTOR}.fsdp_config.{ULYSSES}"},
        expert_parallel_size={"follows": f"{ACTOR}.fsdp_config.{EXPERT_PARALLEL}"},
        **COMPILED_AS_THE_ACTOR,
    )


@dataclass(frozen=True)
class CriticConfig(UpdateConfig, LogProbPassConfig):
    """The `critic` section: the value model, its loss, optimizer and sharding."""

    log_prob_micro_batch_size_per_gpu: int | None = setting(None, at_least=1)
    """Maximum sequences per micro-batch when computing values, per device; null uses the training
    limit."""
    log_prob_max_token_len_per_gpu: int | None = setting(
        None, at_least=1, follows="critic.ppo_max_token_len_per_gpu"
    )
    """Maximum tokens per micro-batch when computing values, per device."""
    enable: bool | None = setting(None)
    """The advantage estimator decides whether there is a critic; false is refused if it needs
    one."""
    model: ModelConfig = section(
        ModelConfig,
        path={"follows": f"{MODEL}.path"},
        trust_remote_code={"follows": f"{MODEL}.trust_remote_code"},
    )
    optim: OptimConfig = section(OptimConfig, lr={"default": 1e-5})
    cliprange_value: float = setting(0.5, above=0)
    """Clip range of the value loss: how far a value may move from the old value."""
    fsdp: FsdpConfig = section(FsdpConfig, **COMPILED_AS_THE_ACTOR)
