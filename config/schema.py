"""Every setting, with its type, default and meaning. Key names are verl's."""

from dataclasses import dataclass, field, replace
from operator import attrgetter
from pathlib import Path
from typing import Any, Literal

from config.setting import build, section, setting, settings_of

KlEstimator = Literal["kl", "k1", "abs", "mse", "k2", "low_var_kl", "k3", "k1+", "k3+", "low_var_kl+"]
Aggregation = Literal["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
Content = Literal["model", "optimizer", "extra", "hf_model"]
ACTOR = "actor_rollout_ref.actor"
MODEL = "actor_rollout_ref.model"
ROLLOUT = "actor_rollout_ref.rollout"
REF = "actor_rollout_ref.ref"
DISTILLATION = f"{ACTOR}.self_distillation"
REWARD_MODEL = "reward.reward_model"
ULYSSES = "ulysses_sequence_parallel_size"
FSDP_SECTIONS = {
    "actor": f"{ACTOR}.fsdp_config",
    "ref": f"{REF}.fsdp_config",
    "teacher": f"{REF}.fsdp_config",
    "critic": "critic.fsdp",
    "reward": f"{REWARD_MODEL}.fsdp_config",
}


@dataclass(frozen=True)
class CustomDatasetConfig:
    path: str | None = setting(None, "Python file with a class that reads the rows")
    name: str = setting("RLHFDataset", "Name of that class")
    options: dict[str, Any] = setting({}, "Further entries of the config that it is given")


@dataclass(frozen=True)
class DemonstrationsConfig:
    """The keys under `data` that SFT alone reads."""

    messages_key: str = setting("messages", "SFT: column that holds a conversation")
    tools_key: str = setting("tools", "SFT: column that holds its tools' schemas")
    enable_thinking_key: str = setting("enable_thinking", "SFT: column that sets this variable of the chat template")
    use_messages: bool | None = setting(None, "SFT: read conversations, not pairs; null is wherever a row has one")
    response_key: str = setting("answer", "SFT: column that holds the response to data.prompt_key")
    prompt_dict_keys: list[str] = setting([], "SFT: fields that lead to the prompt, if its column is a struct")
    response_dict_keys: list[str] = setting([], "SFT: the same for the response")
    max_length: int = setting(1024, "SFT: limit on a whole example in tokens", at_least=2)


@dataclass(frozen=True)
class DataConfig(DemonstrationsConfig):
    train_files: list[str] = setting([], "Training files or globs: Parquet, JSON or JSON Lines")
    val_files: list[str] = setting([], "Validation files or globs")
    val_fraction: float = setting(0.0, "Share of the training rows held out for validation", at_least=0, at_most=0.99)
    train_max_samples: int = setting(-1, "Training rows to use; -1 is all", at_least=-1)
    val_max_samples: int = setting(-1, "Validation rows to use; -1 is all", at_least=-1)
    train_batch_size: int = setting(1024, "Prompts per step (for SFT, examples), global", at_least=1)
    gen_batch_size: int | None = setting(
        None, "Prompts per round of dynamic sampling, global", at_least=1, follows="data.train_batch_size"
    )
    max_prompt_length: int = setting(512, "Limit on a prompt in tokens, after the chat template", at_least=1)
    max_response_length: int = setting(512, "Limit on a response in tokens", at_least=1)
    filter_overlong_prompts: bool = setting(False, "Drop rows whose prompt is over the limit")
    truncation: Literal["error", "left", "right", "middle"] = setting(
        "error", "Which part of an over-long prompt is cut; error refuses it"
    )
    prompt_key: str = setting("prompt", "Column that holds the prompt")
    answer_key: str | None = setting(None, "Column that holds the ground truth; null is reward_model.ground_truth")
    reward_fn_key: str = setting("data_source", "Column that selects the scorer")
    image_key: str = setting("images", "Column that holds images, one for each <image> in the text")
    image_dir: str | None = setting(None, "Folder in which relative paths of images start")
    min_pixels: int | None = setting(None, "Smaller images are enlarged; null is the model's own bound", at_least=1)
    max_pixels: int | None = setting(None, "Larger images are shrunk; null is the model's own bound", at_least=1)
    format_prompt: str | None = setting(None, "Jinja file that words a text prompt, which it gets as content")
    video_key: str = setting("videos", "Column that holds videos; a row that has any is refused")
    system_prompt: str | None = setting(None, "System message for the rows that have none")
    apply_chat_template: bool | None = setting(
        None, "Whether prompts go through the chat template; auto spares those that are finished text"
    )
    apply_chat_template_kwargs: dict[str, Any] = setting({}, "Variables for the chat template")
    shuffle: bool = setting(True, "Visit training rows in a new random order each epoch")
    seed: int | None = setting(
        None, "Seed of that order, of subsets and of the split", at_least=0, follows="trainer.seed"
    )
    max_row_bytes: int = setting(2**25, "Limit on the size of one row, in bytes", at_least=1)
    max_row_depth: int = setting(32, "Limit on the nesting of one row", at_least=1, at_most=400)
    custom_cls: CustomDatasetConfig = section(CustomDatasetConfig)


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting("", "Starting model: a hub id or a folder")
    trust_remote_code: bool = setting(False, "Run Python code that ships with the model")
    override_config: dict[str, Any] = setting({}, "Values that replace those in the model's config.json")
    enable_gradient_checkpointing: bool | None = setting(
        None, "Recompute activations in the backward pass; null is where a GPU needs it"
    )
    freeze_vision_tower: bool = setting(False, "Keep the image encoder's weights fixed")
    lora_rank: int = setting(0, "Rank of a LoRA adapter; 0 trains all weights", at_least=0)
    lora_alpha: float = setting(16.0, "The adapter's output is scaled by this over its rank", above=0)
    target_modules: str | list[str] = setting(
        "all-linear", "Linear layers that get an adapter: all-linear, a list of names, or a regular expression"
    )
    exclude_modules: str | list[str] = setting([], "Those that get none: a list of names, or a regular expression")
    lora_adapter_path: str | None = setting(
        None, "Folder of a peft adapter to start from, with its own rank and layers"
    )

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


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
    reshard_after_forward: bool | None = setting(
        None, "Gather a block's weights anew for each pass; null is only for a model too large to stay whole"
    )
    offload_policy: bool = setting(False, "Keep shards in host memory always, and step the optimizer there")
    fsdp_size: int = setting(-1, "Devices that share one copy of the shards; -1 is all", at_least=-1)
    ulysses_sequence_parallel_size: int = setting(1, "Devices that share each sequence", at_least=1)


@dataclass(frozen=True)
class FsdpConfig(FrozenFsdpConfig):
    optimizer_offload: bool | None = setting(
        None, "Keep the optimizer state in host memory between uses; null is when needed"
    )
    model_dtype: Literal["fp32", "float32", "bf16", "bfloat16"] = setting(
        "fp32", "Precision of the trained weights and of Adam's state"
    )

    @property
    def trains_in_bf16(self) -> bool:
        return self.model_dtype.startswith("b")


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
        None, "Tokens per pass, per device; null is planned for a GPU, and 1,024 on a CPU", at_least=1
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
class DistillationConfig:
    full_logit_distillation: bool = setting(True, "Compare distributions; false reads the sampled token alone")
    distillation_topk: int | None = setting(100, "The student's likeliest tokens to compare; null is all", at_least=1)
    distillation_add_tail: bool = setting(True, "Compare the rest as one more token, instead of renormalising")
    alpha: float = setting(
        0.5, "0 is the forward KL, 1 the reverse KL, between is Jensen-Shannon", at_least=0, at_most=1
    )
    is_clip: float | None = setting(2.0, "Cap on the off-policy ratio that weights the loss; null is no ratio", above=0)
    teacher_path: str | None = setting(None, "A frozen teacher with the same vocabulary, which sees the plain prompt")
    teacher_regularization: Literal["ema", "trust-region"] = setting(
        "ema", "The teacher's weights follow the student's, or its logits mix the first and the present model's"
    )
    teacher_update_rate: float = setting(0.05, "The student's share, per step or in that mix", at_least=0, at_most=1)
    success_reward_threshold: float = setting(0.5, "Score from which a response serves as a demonstration")
    dont_reprompt_on_self_success: bool = setting(True, "A response is never its own demonstration")
    remove_thinking_from_demonstration: bool = setting(True, "Drop what stands between <think> and </think>")
    include_environment_feedback: bool = setting(True, "Show the teacher the reward function's feedback field")
    environment_feedback_only_without_solution: bool = setting(True, "Only if there is no demonstration")
    max_reprompt_len: int = setting(10240, "Limit on the teacher's prompt in tokens", at_least=1)
    reprompt_truncation: Literal["left", "right", "error"] = setting("right", "Which part of a longer one is cut")
    reprompt_template: str = setting(
        "{prompt}{solution}{feedback}\n\nWith that in mind, answer the question at the top correctly.",
        "The teacher's last message",
    )
    solution_template: str = setting("\nThis answer was right:\n\n{successful_previous_attempt}", "Its {solution}")
    feedback_template: str = setting("\nAn earlier try failed, with this report:\n\n{feedback_raw}", "Its {feedback}")

    @property
    def teacher_follows(self) -> bool:
        """Whether its weights change."""
        return not self.teacher_path and self.teacher_regularization == "ema" and self.teacher_update_rate > 0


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
        FrozenFsdpConfig, ulysses_sequence_parallel_size={"follows": f"{ACTOR}.fsdp_config.{ULYSSES}"}
    )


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
class MultiTurnConfig:
    enable: bool = setting(False, "Let the model call tools")
    tool_config_path: str | None = setting(None, "YAML file that lists tool classes")
    function_tool_path: str | None = setting(None, "Python file whose functions are tools")
    format: str = setting("hermes", "The form in which the model writes its calls")
    max_assistant_turns: int | None = setting(None, "Limit on the model's turns", at_least=1)
    max_user_turns: int | None = setting(None, "Limit on the turns of tools and users between them", at_least=0)
    max_parallel_calls: int = setting(1, "Calls that are run in one turn; the rest are dropped", at_least=1)
    max_tool_response_length: int = setting(256, "Limit on a tool's output in characters", at_least=1)
    tool_response_truncate_side: Literal["left", "right", "middle"] = setting(
        "middle", "Which part of a longer output is kept; middle keeps both ends"
    )
    tool_timeout_s: float = setting(60.0, "Seconds that one call may take", above=0)
    tool_processes: int = setting(2, "Processes that run tools, per engine replica", at_least=1)


@dataclass(frozen=True)
class AgentConfig:
    default_agent_loop: Literal["single_turn_agent", "tool_agent"] | None = setting(
        None, "For rows without an agent_name; null is tool_agent with multi_turn.enable"
    )
    path: str | None = setting(None, "Python file with an agent loop of your own, which then runs every row")
    name: str = setting("run", "Name of that async function")
    timeout_s: float = setting(600.0, "Seconds that an episode may spend between two generations", above=0)


@dataclass(frozen=True)
class PartialConfig:
    enable: bool = setting(False, "Stop generating once enough groups are complete, and continue the rest next step")
    over_sampling: float = setting(1.5, "Groups in flight, as a multiple of those a step needs", above=1, at_most=2)
    max_staleness: int = setting(2, "Steps by which a group may be put off", at_least=1)


@dataclass(frozen=True)
class RolloutConfig(SamplingConfig, LogProbPassConfig):
    name: Literal["auto", "vllm", "hf"] = setting(
        "auto", "The engine: hf is the built-in one, and auto is vLLM where it is installed"
    )
    log_prob_use_dynamic_bsz: bool = setting(False, "Lift the cap on sequences", follows=f"{ACTOR}.use_dynamic_bsz")
    max_model_len: int | None = setting(
        None, "Limit on prompt plus response in tokens; null is both limits' sum", at_least=2
    )
    ignore_eos: bool = setting(False, "Generate up to the length limit, past end-of-sequence tokens")
    val_kwargs: SamplingConfig = section(SamplingConfig, temperature={"default": 0.0})
    tensor_model_parallel_size: int = setting(1, "Devices per vLLM replica", at_least=1)
    gpu_memory_utilization: float | None = setting(
        None, "vLLM's share of each GPU while it generates; null is planned", above=0, at_most=1
    )
    max_num_seqs: int = setting(256, "Sequences in flight per replica", at_least=1)
    max_num_batched_tokens: int = setting(8192, "Tokens per scheduler step of a vLLM replica", at_least=1)
    enforce_eager: bool = setting(False, "Run vLLM without compilation and CUDA graphs; always so on a CPU")
    enable_chunked_prefill: bool = setting(True, "Let vLLM split long prompts over steps; never on a CPU")
    enable_prefix_caching: bool = setting(True, "Let vLLM compute a shared prefix once")
    free_cache_engine: bool = setting(True, "Free the engine's memory while the models train")
    engine_kwargs: EngineKwargsConfig = section(EngineKwargsConfig)
    dynamic_dispatch: bool = setting(False, "Hand groups to replicas as they have room, and not in fixed shares")
    partial: PartialConfig = section(PartialConfig)
    multi_turn: MultiTurnConfig = section(MultiTurnConfig)
    agent: AgentConfig = section(AgentConfig)

    @property
    def has_agents(self) -> bool:
        return self.multi_turn.enable or self.agent.default_agent_loop == "tool_agent" or bool(self.agent.path)

    @property
    def has_tools(self) -> bool:
        return self.has_agents and bool(self.multi_turn.tool_config_path or self.multi_turn.function_tool_path)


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
class CriticConfig(UpdateConfig, LogProbPassConfig):
    enable: bool | None = setting(None, "Must not be false if the estimator needs a critic")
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
class FilterGroupsConfig:
    enable: bool = setting(False, "Dynamic sampling: replace the groups whose responses all score the same")
    metric: str | None = setting(None, "Field of the reward function's dict to compare; null is the reward")
    max_num_gen_batches: int = setting(0, "Limit on the rounds of sampling for one step; 0 or less is none")


@dataclass(frozen=True)
class RolloutCorrectionConfig:
    rollout_is: Literal["token", "sequence"] | None = setting(
        None, "Weight the loss by trainer over sampler probability"
    )
    rollout_is_threshold: float = setting(2.0, "Cap on those weights", above=0)
    rollout_is_batch_normalize: bool = setting(False, "Divide them by their mean")
    rollout_rs: list[str] = setting([], "Rules that reject tokens or sequences, such as token_k1 or seq_max_k2")
    rollout_rs_threshold: list[str] = setting([], "Their bounds, one for all or one each; low_high for k1")
    bypass_mode: bool = setting(False, "Take the sampler's log-probs as the old policy")
    loss_type: Literal["ppo_clip", "reinforce"] = setting("ppo_clip", "The loss in bypass mode")

    @property
    def weighs(self) -> bool:
        """In bypass mode, PPO's ratio already is the importance weight."""
        return bool(self.rollout_is) and (not self.bypass_mode or self.loss_type == "reinforce")


@dataclass(frozen=True)
class AlgorithmConfig:
    adv_estimator: str = setting("gae", "How rewards become advantages; gae trains a critic")
    gamma: float = setting(1.0, "Discount per token", at_least=0, at_most=1)
    lam: float = setting(1.0, "GAE's lambda", at_least=0, at_most=1)
    norm_adv_by_std_in_grpo: bool = setting(True, "Divide by the group's standard deviation")
    use_kl_in_reward: bool = setting(False, "Subtract the KL to the reference model from each token's reward")
    kl_penalty: KlEstimator = setting("kl", "Estimator of that KL")
    kl_ctrl: KlControlConfig = section(KlControlConfig)
    mask_truncated_samples: bool = setting(False, "No advantage for a response that was cut off and scored 0")
    filter_groups: FilterGroupsConfig = section(FilterGroupsConfig)
    rollout_correction: RolloutCorrectionConfig = section(RolloutCorrectionConfig)


@dataclass(frozen=True)
class RewardFunctionConfig:
    path: str | None = setting(None, "Python file whose function replaces the built-in scorers")
    name: str = setting("compute_score", "Name of that function")
    reward_kwargs: dict[str, Any] = setting({}, "Further keyword arguments for it")


@dataclass(frozen=True)
class RewardManagerConfig:
    name: Literal["naive", "prime", "batch", "dapo"] = setting(
        "naive", "batch calls the function once with lists, and dapo allows the overlong penalty"
    )


@dataclass(frozen=True)
class OverlongConfig:
    enable: bool = setting(False, "DAPO's penalty on long responses")
    len: int = setting(0, "Tokens before max_resp_len over which it grows", at_least=0)
    penalty_factor: float = setting(1.0, "The penalty at max_resp_len", at_least=0)
    log: bool = setting(False, "Report it as the fields overlong_reward and overlong")


@dataclass(frozen=True)
class ManagerArgumentsConfig:
    max_resp_len: int = setting(
        1, "Tokens at which the penalty is full", at_least=1, follows="data.max_response_length"
    )
    overlong_buffer_cfg: OverlongConfig = section(OverlongConfig)


@dataclass(frozen=True)
class RewardModelConfig:
    enable: bool = setting(False, "Score with a sequence classifier the rows whose reward_model.style is not rule")
    model_path: str = setting("", "That classifier: a hub id or a folder")
    trust_remote_code: bool = setting(False, "Run Python code that ships with it")
    custom_chat_template: str | None = setting(None, "Jinja text that replaces its tokenizer's chat template")
    max_length: int | None = setting(
        None, "Limit on its input in tokens, past which the middle is cut; null is its context", at_least=2
    )
    forward_micro_batch_size_per_gpu: int | None = setting(None, "Cap on sequences per pass, per device", at_least=1)
    forward_max_token_len_per_gpu: int | None = setting(
        None, "Tokens per pass, per device", at_least=1, follows=f"{ACTOR}.ppo_max_token_len_per_gpu"
    )
    use_dynamic_bsz: bool = setting(False, "Lift the cap on sequences", follows=f"{ACTOR}.use_dynamic_bsz")
    fsdp_config: FrozenFsdpConfig = section(FrozenFsdpConfig)

    @property
    def model(self) -> PolicyModelConfig:
        return PolicyModelConfig(
            self.model_path, self.trust_remote_code, custom_chat_template=self.custom_chat_template
        )


@dataclass(frozen=True)
class CodeConfig:
    enable: bool = setting(False, "Let the built-in code scorer run what the model writes")
    timeout_s: float = setting(6.0, "Seconds for one test", above=0)
    memory_mb: int = setting(1024, "Address space of each of its processes, in MiB", at_least=32)
    max_processes: int = setting(16, "Its processes and threads", at_least=1)
    max_output_bytes: int = setting(2**24, "Limit on its output, and on each file that it writes", at_least=1)


@dataclass(frozen=True)
class RewardConfig:
    reward_manager: RewardManagerConfig = section(RewardManagerConfig)
    reward_kwargs: ManagerArgumentsConfig = section(ManagerArgumentsConfig)
    use_reward_loop: bool = setting(True, "Also report a bare score as acc, which names the headline metric")
    custom_reward_function: RewardFunctionConfig = section(RewardFunctionConfig)
    reward_model: RewardModelConfig = section(RewardModelConfig)
    code_execution: CodeConfig = section(CodeConfig)
    num_workers: int | None = setting(None, "Processes that score; null is the cores, up to 8", at_least=1)
    max_concurrent: int = setting(64, "Calls of an async function in flight at once", at_least=1)
    timeout_s: float = setting(60.0, "Seconds that one call may take", above=0)
    startup_timeout_s: float = setting(300.0, "Seconds that importing the reward file may take", above=0)
    failure_score: float | None = setting(None, "Score of a call that failed; null leaves the sample out")
    max_failure_ratio: float = setting(
        0.5, "Share of failed calls above which a batch is retried", at_least=0, at_most=1
    )
    max_retries: int = setting(3, "Retries of such a batch before the run saves and stops", at_least=0)
    retry_wait_s: float = setting(
        5.0, "Seconds before the first retry; each later one waits 4 times as long", at_least=0
    )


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
    gpu_memory_gb: float | None = setting(None, "GiB per device to plan for; null is the GPU's own", above=0)
    seed: int = setting(1, "Seed of sampling", at_least=0)
    total_epochs: int = setting(30, "Limit on passes over the training rows", at_least=1)
    total_training_steps: int | None = setting(None, "Limit on steps", at_least=1)
    critic_warmup: int = setting(0, "First step at which the actor is updated", at_least=0)
    val_before_train: bool = setting(True, "Validate before the first step")
    test_freq: int = setting(-1, "Steps between validations, with one after the last step; 0 or less is none")
    val_only: bool = setting(False, "Validate once and stop")
    save_freq: int | None = setting(
        None, "Steps between checkpoints; null goes by save_interval_s, and 0 or less writes just the final model"
    )
    save_interval_s: float = setting(1800.0, "Seconds between checkpoints while save_freq is null", above=0)
    max_actor_ckpt_to_keep: int | None = setting(
        None, "How many of the newest are kept; null is all if save_freq is set, and else 2", at_least=1
    )
    max_critic_ckpt_to_keep: int | None = setting(None, "How many of those keep their critic; null is all", at_least=1)
    best_metric: str | None = setting(None, "Validation metric by which the best model is kept, as best_step_<N>")
    best_metric_mode: Literal["max", "min"] = setting("max", "Which end of that metric is best")
    resume_mode: Literal["auto", "disable", "resume_path"] = setting(
        "auto", "auto goes on from the run folder's last checkpoint, or else from resume_from_path if that is set"
    )
    resume_from_path: str | None = setting(None, "A checkpoint's folder, global_step_<N>")
    max_restarts: int = setting(2, "Recoveries from a dead or hung worker since the last checkpoint", at_least=0)
    log_val_generations: int = setting(0, "Validation samples sent to the loggers", at_least=0)
    rollout_data_dir: str | None = setting(None, "Folder for each step's responses, as <step>.jsonl")
    validation_data_dir: str | None = setting(None, "The same for validation")
    plugins: list[str] = setting([], "Python files that register estimators, losses or loggers")
    group_name: str | None = setting(None, "Group of runs, for wandb")
    project_name: str = setting("tandem", "Project, for loggers and the run folder")
    experiment_name: str = setting("default", "Run, for loggers and the run folder")
    default_local_dir: str = setting("checkpoints/${trainer.project_name}/${trainer.experiment_name}", "The run folder")
    logger: list[str] = setting(["console"], "Where metrics go, beside metrics.jsonl")
    logger_timeout_s: float = setting(120.0, "Seconds that the loggers get to finish at the end", above=0)
    ray_wait_register_center_timeout: float = setting(300.0, "Seconds to wait for devices and workers", above=0)
    probe_timeout_s: float = setting(120.0, "Seconds for each probe of a node, a device or the collectives", above=0)
    load_timeout_s: float = setting(
        3600.0, "Seconds each for the imports, the engine's start and loading models", above=0
    )
    stall_timeout_s: float = setting(1200.0, "Seconds without progress after which a step counts as hung", above=0)

    @property
    def run_folder(self) -> Path:
        return Path(self.default_local_dir).expanduser().absolute()

    @property
    def keeps_checkpoints(self) -> bool:
        return not self.val_only and (self.save_freq is None or self.save_freq > 0)

    @property
    def checkpoints_kept(self) -> int | None:
        return self.max_actor_ckpt_to_keep or (2 if self.save_freq is None else None)


@dataclass(frozen=True)
class ProfilerConfig:
    steps: list[int] = setting([], "Steps of which each rank writes a trace; also trainer.profile_steps", at_least=1)
    tool: str | None = setting("torch", "The profiler, which must be torch")
    save_path: str | None = setting(None, "Folder for the traces; null is profile in the run folder")


@dataclass(frozen=True)
class RayConfig:
    ray_init: dict[str, Any] = setting({}, "Further arguments for ray.init")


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
    def needs_reference(self) -> bool:
        return self.actor.use_kl_loss or self.algorithm.use_kl_in_reward

    @property
    def needs_old_log_prob_pass(self) -> bool:
        """Whether anything before the loss reads them. Otherwise the actor's update finds them as it goes."""
        correction = self.correction
        in_reward = self.algorithm.use_kl_in_reward and not correction.bypass_mode
        return in_reward or bool(correction.rollout_rs) or (correction.weighs and correction.rollout_is_batch_normalize)


SETTINGS = dict(settings_of(Config))
