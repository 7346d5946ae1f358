"""Every setting, with its type, default and meaning. Key names are verl's."""

from dataclasses import dataclass, field
from typing import Any, Literal

from config.setting import section, setting, settings_of

KlEstimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"


@dataclass(frozen=True)
class DataConfig:
    train_files: list[str] = setting([], "Training files")
    val_files: list[str] = setting([], "Validation files")
    train_max_samples: int = setting(-1, "Training rows to use; -1 is all", at_least=-1)
    val_max_samples: int = setting(-1, "Validation rows to use; -1 is all", at_least=-1)
    train_batch_size: int = setting(1024, "Prompts per step, global", at_least=1)
    val_batch_size: int | None = setting(None, "Prompts per validation call, global; null is all", at_least=1)
    max_prompt_length: int = setting(512, "Limit on a prompt in tokens, after the chat template", at_least=1)
    max_response_length: int = setting(512, "Limit on a response in tokens", at_least=1)
    filter_overlong_prompts: bool = setting(False, "Drop rows whose prompt is over the limit")
    truncation: Literal["error", "left", "right", "middle"] = setting(
        "error", "Which part of an over-long prompt is cut; error refuses it"
    )
    prompt_key: str = setting("prompt", "Column that holds the prompt")
    reward_fn_key: str = setting("data_source", "Column that selects the scorer")
    apply_chat_template_kwargs: dict[str, Any] = setting({}, "Variables for the chat template")
    shuffle: bool = setting(True, "Visit training rows in a new random order each epoch")
    seed: int | None = setting(None, "Seed of that order", at_least=0, follows="trainer.seed")


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting("", "Starting model: a hub id or a folder")
    trust_remote_code: bool = setting(False, "Run Python code that ships with the model")
    override_config: dict[str, Any] = setting({}, "Values that replace those in the model's config.json")
    enable_gradient_checkpointing: bool | None = setting(
        None, "Recompute activations in the backward pass; null is on for a GPU and off for a CPU"
    )


@dataclass(frozen=True)
class PolicyModelConfig(ModelConfig):
    custom_chat_template: str | None = setting(None, "Jinja text that replaces the tokenizer's chat template")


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
class FrozenFsdpConfig:
    param_offload: bool | None = setting(None, "Keep weights in host memory between uses; null is when needed")


@dataclass(frozen=True)
class FsdpConfig(FrozenFsdpConfig):
    optimizer_offload: bool | None = setting(None, "The same for the optimizer's state")


@dataclass(frozen=True)
class UpdateConfig:
    """What the updates of actor and critic have in common."""

    ppo_mini_batch_size: int | None = setting(
        None, "Prompts per optimizer step, global; null is 256, or the batch if that is smaller", at_least=1
    )
    ppo_micro_batch_size_per_gpu: int | None = setting(None, "Cap on sequences per pass, per device", at_least=1)
    ppo_max_token_len_per_gpu: int | None = setting(
        None, "Tokens per pass, per device; null is 16,384 on a GPU and 1,024 on a CPU", at_least=1
    )
    ppo_epochs: int = setting(1, "Passes over a step's mini-batches", at_least=1)
    grad_clip: float = setting(1.0, "Limit on the gradient's norm", above=0)
    loss_agg_mode: Aggregation = setting("token-mean", "How the losses of tokens become one number")
    loss_scale_factor: float | None = setting(
        None, "Divisor of seq-mean-token-sum-norm", above=0, follows="data.max_response_length"
    )
    optim: OptimConfig = section(OptimConfig)


@dataclass(frozen=True)
class PolicyLossConfig:
    loss_mode: str = setting("vanilla", "The policy loss")


@dataclass(frozen=True)
class ActorConfig(UpdateConfig):
    policy_loss: PolicyLossConfig = section(PolicyLossConfig)
    clip_ratio: float = setting(0.2, "Both clip bounds at once", at_least=0)
    clip_ratio_low: float = setting(
        0.2, "The ratio is clipped at 1 minus this", at_least=0, follows=f"{ACTOR}.clip_ratio"
    )
    clip_ratio_high: float = setting(
        0.2, "The ratio is clipped at 1 plus this", at_least=0, follows=f"{ACTOR}.clip_ratio"
    )
    clip_ratio_c: float = setting(3.0, "Cap on the ratio where the advantage is negative", above=1)
    entropy_coeff: float = setting(0.0, "Weight of the entropy bonus")
    use_kl_loss: bool = setting(False, "Add the KL to the reference model to the loss")
    kl_loss_coef: float = setting(0.001, "Weight of that KL", at_least=0)
    kl_loss_type: KlEstimator = setting("low_var_kl", "Estimator of that KL")
    fsdp_config: FsdpConfig = section(FsdpConfig)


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
    fsdp_config: FrozenFsdpConfig = section(FrozenFsdpConfig)


@dataclass(frozen=True)
class SamplingConfig:
    n: int = setting(1, "Responses per prompt", at_least=1, at_most=65536)
    temperature: float = setting(1.0, "Sampling temperature; 0 is greedy", at_least=0)
    top_p: float = setting(1.0, "Nucleus cut; 1 is off", above=0, at_most=1)
    top_k: int = setting(-1, "Top-k cut; -1 and 0 are off", at_least=-1)


@dataclass(frozen=True)
class EngineKwargsConfig:
    vllm: dict[str, Any] = setting({}, "Further arguments for vLLM's engine")


@dataclass(frozen=True)
class RolloutConfig(SamplingConfig, LogProbPassConfig):
    name: Literal["auto", "vllm", "hf"] = setting(
        "auto", "The engine: hf is the built-in one, and auto is vLLM where it is installed"
    )
    ignore_eos: bool = setting(False, "Generate up to the length limit, past end-of-sequence tokens")
    val_kwargs: SamplingConfig = section(SamplingConfig, temperature={"default": 0.0})
    tensor_model_parallel_size: int = setting(1, "Devices per vLLM replica", at_least=1)
    gpu_memory_utilization: float | None = setting(
        None, "vLLM's share of each GPU while it generates; null is 0.7", above=0, at_most=1
    )
    max_num_seqs: int = setting(256, "Sequences in flight per replica", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Tokens per scheduler step of a vLLM replica", at_least=1)
    enforce_eager: bool = setting(False, "Run vLLM without compilation and CUDA graphs; always so on a CPU")
    enable_chunked_prefill: bool = setting(True, "Let vLLM split long prompts over steps; never on a CPU")
    enable_prefix_caching: bool = setting(True, "Let vLLM compute a shared prefix once")
    free_cache_engine: bool = setting(True, "Free the engine's memory while the models train")
    engine_kwargs: EngineKwargsConfig = section(EngineKwargsConfig)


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
class CriticConfig(UpdateConfig):
    model: ModelConfig = section(
        ModelConfig,
        path={"follows": f"{MODEL}.path"},
        trust_remote_code={"follows": f"{MODEL}.trust_remote_code"},
    )
    optim: OptimConfig = section(OptimConfig, lr={"default": 1e-5})
    cliprange_value: float = setting(0.5, "How far a value may move from the old one before it is clipped", above=0)
    fsdp: FsdpConfig = section(FsdpConfig)


@dataclass(frozen=True)
class KlControlConfig:
    type: Literal["fixed", "adaptive"] = setting("fixed", "Whether the coefficient steers towards target_kl")
    kl_coef: float = setting(0.001, "Weight of the KL in the reward", at_least=0)
    target_kl: float = setting(0.1, "KL at which the adaptive coefficient rests", above=0)
    horizon: float = setting(10000.0, "Sequences over which it adapts", above=0)


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = setting("gae", "How rewards become advantages; gae trains a critic")
    gamma: float = setting(1.0, "Discount per token", at_least=0, at_most=1)
    lam: float = setting(1.0, "GAE's lambda", at_least=0, at_most=1)
    norm_adv_by_std_in_grpo: bool = setting(True, "Divide by the group's standard deviation")
    use_kl_in_reward: bool = setting(False, "Subtract the KL to the reference model from each token's reward")
    kl_penalty: KlEstimator = setting("kl", "Estimator of that KL")
    kl_ctrl: KlControlConfig = section(KlControlConfig)


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = setting(None, "Python file whose function replaces the built-in scorers")
    name: str = setting("compute_score", "Name of that function")
    reward_kwargs: dict[str, Any] = setting({}, "Further keyword arguments for it")


@dataclass(frozen=True)
class RewardConfig:
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    num_workers: int | None = setting(None, "Processes that score; null is the cores, up to 8", at_least=1)
    max_concurrent: int = setting(64, "Calls of an async function in flight at once", at_least=1)
    timeout_s: float = setting(60.0, "Seconds that one call may take", above=0)
    startup_timeout_s: float = setting(300.0, "Seconds that importing the reward file may take", above=0)
    failure_score: float | None = setting(None, "Score of a call that failed; null leaves the sample out")


@dataclass(frozen=True)
class TrainerConfig:
    device: Literal["cuda", "cpu"] = setting("cuda", "Where the workers compute")
    nnodes: int = setting(1, "Nodes", at_least=1)
    n_gpus_per_node: int | None = setting(
        None, "Workers per node; null is every GPU, or one worker on a CPU", at_least=1
    )
    precision: Literal["auto", "bf16", "fp32"] = setting(
        "auto", "Precision of computation; auto is bf16 where the hardware has it"
    )
    seed: int = setting(1, "Seed of sampling", at_least=0)
    total_epochs: int = setting(30, "Limit on passes over the training rows", at_least=1)
    total_training_steps: int | None = setting(None, "Limit on steps", at_least=1)
    critic_warmup: int = setting(0, "First step at which the actor is updated", at_least=0)
    val_before_train: bool = setting(True, "Validate before the first step")
    test_freq: int = setting(-1, "Steps between validations, with one after the last step; 0 or less is none")
    project_name: str = setting("tandem", "Project, for loggers and the run folder")
    experiment_name: str = setting("default", "Run, for loggers and the run folder")
    default_local_dir: str = setting("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run folder")
    logger: list[str] = setting(["console"], "Where metrics go, beside metrics.jsonl")
    ray_wait_register_center_timeout: float = setting(300.0, "Seconds to wait for devices and workers", above=0)


@dataclass(frozen=True)
class Config:
    data: DataConfig = section(DataConfig)
    actor_rollout_ref: ActorRolloutRefConfig = section(ActorRolloutRefConfig)
    critic: CriticConfig = section(
        CriticConfig,
        **{
            name: {"follows": f"{ACTOR}.{name}"}
            for name in ("ppo_mini_batch_size", "ppo_max_token_len_per_gpu", "ppo_epochs", "loss_agg_mode")
        },
    )
    algorithm: AlgorithmConfig = section(AlgorithmConfig)
    reward: RewardConfig = section(RewardConfig)
    trainer: TrainerConfig = section(TrainerConfig)
    given: dict[str, str] = field(default_factory=dict)
    """The settings that the user gave, each with the key as they spelt it."""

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
    def needs_reference(self) -> bool:
        return self.actor.use_kl_loss or self.algorithm.use_kl_in_reward


SETTINGS = dict(settings_of(Config))
