"""Settings of the passes through actor, reference and critic."""

from dataclasses import dataclass
from typing import Literal

from config.schema.algorithm import KlEstimator
from config.schema.distillation import DistillationConfig
from config.schema.fields import section, setting
from config.schema.keys import ACTOR, MODEL, ULYSSES
from config.schema.model import COMPILED_AS_THE_ACTOR, FrozenFsdpConfig, FsdpConfig, ModelConfig

Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
Content = Literal["model", "optimizer", "extra", "hf_model"]


@dataclass(frozen=True)
class OptimConfig:
    lr: float = setting(1e-6, "Peak learning rate", at_least=0)
    betas: list[float] = setting([0.9, 0.999], "AdamW's two decay rates", at_least=0, at_most=0.999999)
    weight_decay: float = setting(0.01, "AdamW's weight decay", at_least=0)
    lr_scheduler_type: Literal["constant", "cosine"] = setting("constant", "Shape of the rate after warm-up")
    lr_warmup_steps: int = setting(-1, "Warm-up in training steps; negative defers to the ratio")
    lr_warmup_steps_ratio: float = setting(0.0, "Warm-up as a share of all steps", at_least=0, at_most=1)
    min_lr_ratio: float = setting(0.0, "Where the cosine ends, as a share of the peak", at_least=0, at_most=1)


@dataclass(frozen=True)
class ContentsConfig:
    save_contents: list[Content] = setting(
        ["model", "optimizer", "extra"], "Parts of a checkpoint; hf_model adds a Hugging Face folder of the actor"
    )
    load_contents: list[Content] = setting(
        ["model", "optimizer", "extra"], "Parts that are restored, if they were saved"
    )


@dataclass(frozen=True)
class UpdateConfig:
    """What the updates of actor and critic have in common."""

    ppo_mini_batch_size: int | None = setting(
        None, "Prompts per optimizer step, global; null is 256, or the batch if that is smaller", at_least=1
    )
    ppo_micro_batch_size_per_gpu: int | None = setting(None, "Cap on sequences per pass, per device", at_least=1)
    ppo_max_token_len_per_gpu: int | None = setting(
        None, "Tokens per pass, per device; null is planned from the lengths and the memory", at_least=1
    )
    use_dynamic_bsz: bool = setting(False, "Lift the cap on sequences, so that the token budget alone counts")
    shuffle: bool = setting(False, "Visit the mini-batches in a new order in each epoch after the first")
    ppo_epochs: int = setting(1, "Passes over a step's mini-batches", at_least=1)
    grad_clip: float = setting(1.0, "Limit on the gradient's norm", above=0)
    loss_agg_mode: Aggregation = setting("token-mean", "How the losses of tokens become one number")
    loss_scale_factor: float | None = setting(
        None, "Divisor of seq-mean-token-sum-norm", above=0, follows="data.max_response_length"
    )
    optim: OptimConfig = section(OptimConfig)
    checkpoint: ContentsConfig = section(ContentsConfig)


@dataclass(frozen=True)
class PolicyLossConfig:
    loss_mode: str = setting("vanilla", "The policy loss")


@dataclass(frozen=True)
class ProfiledRanksConfig:
    ranks: list[int] = setting([], "Ranks that write a trace; empty is all", at_least=0)
    all_ranks: bool = setting(False, "Every rank, whatever ranks says")


@dataclass(frozen=True)
class ActorConfig(UpdateConfig):
    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    self_distillation: DistillationConfig = section(DistillationConfig)
    clip_ratio: float = setting(0.2, "Both clip bounds at once", at_least=0)
    clip_ratio_low: float = setting(
        0.2, "The ratio is clipped at 1 minus this", at_least=0, follows=f"{ACTOR}.clip_ratio"
    )
    clip_ratio_high: float = setting(
        0.2, "The ratio is clipped at 1 plus this", at_least=0, follows=f"{ACTOR}.clip_ratio"
    )
    clip_ratio_c: float = setting(3.0, "Cap on the ratio where the advantage is negative", above=1)
    tau_pos: float = setting(1.0, "Temperature of sapo's gate where the advantage is positive", above=0)
    tau_neg: float = setting(1.05, "Temperature of sapo's gate elsewhere", above=0)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus")
    use_kl_loss: bool = setting(False, "Add the KL to the reference model to the loss")
    kl_loss_coef: float = setting(0.001, "Weight of that KL", at_least=0)
    kl_loss_type: KlEstimator = setting("low_var_kl", "Estimator of that KL")
    fsdp_config: FsdpConfig = section(FsdpConfig)
    profiler: ProfiledRanksConfig = section(ProfiledRanksConfig)


@dataclass(frozen=True)
class LogProbPassConfig:
    log_prob_micro_batch_size_per_gpu: int | None = setting(
        None, "Cap on sequences per log-prob pass, per device", at_least=1
    )
    log_prob_max_token_len_per_gpu: int | None = setting(
        None, "Tokens per log-prob pass, per device", at_least=1, follows=f"{ACTOR}.ppo_max_token_len_per_gpu"
    )


@dataclass(frozen=True)
class RefConfig(LogProbPassConfig):
    log_prob_use_dynamic_bsz: bool = setting(False, "Lift the cap on sequences", follows=f"{ACTOR}.use_dynamic_bsz")
    fsdp_config: FrozenFsdpConfig = section(
        FrozenFsdpConfig,
        ulysses_sequence_parallel_size={"follows": f"{ACTOR}.fsdp_config.{ULYSSES}"},
        **COMPILED_AS_THE_ACTOR,
    )


@dataclass(frozen=True)
class CriticConfig(UpdateConfig, LogProbPassConfig):
    enable: bool | None = setting(None, "Must not be false if the estimator needs a critic")
    model: ModelConfig = section(
        ModelConfig,
        path={"follows": f"{MODEL}.path"},
        trust_remote_code={"follows": f"{MODEL}.trust_remote_code"},
    )
    optim: OptimConfig = section(OptimConfig, lr={"default": 1e-5})
    cliprange_value: float = setting(0.5, "How far a value may move from the old one before it is clipped", above=0)
    fsdp: FsdpConfig = section(FsdpConfig, **COMPILED_AS_THE_ACTOR)
