"""List the features of verl that Tandem lacks, with the keys that turn them on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from config.schema import ACTOR, MODEL, REF, REWARD_MODEL, ROLLOUT

ROLES = f"{{{ACTOR},{REF},critic,{REWARD_MODEL}}}"
FSDP = f"{{{ACTOR}.fsdp_config,{REF}.fsdp_config,critic.fsdp,{REWARD_MODEL}.fsdp_config}}"
MODELS = f"{{{MODEL},critic.model,{REWARD_MODEL}.model}}"
PROFILED = f"{{{ACTOR},{REF},{ROLLOUT},critic}}.profiler"
OPTIM = f"{{{ACTOR},critic}}.optim"
QAT = f"{{{ACTOR},{ROLLOUT},{FSDP}}}.qat"


def _is_set(value: Any) -> bool:
    return bool(value) and str(value).lower() not in ("false", "none", "null", "0")


def _other_than(*allowed: Any) -> Callable[[Any], bool]:
    return lambda value: value is not None and str(value) not in map(str, allowed)


@dataclass(frozen=True)
class Feature:
    """A feature of verl that Tandem lacks.

    Its keys are accepted unless one of its switches turns it on.
    """

    name: str
    switches: list[str]
    """The patterns of the keys that can turn the feature on."""
    fix: str = "Remove the key."
    is_on: Callable[[Any], bool] = _is_set
    """The test of whether a switch's value turns the feature on."""
    options: tuple[str, ...] = ()
    """The patterns of the keys that matter only while the feature is on."""


MISSING_FEATURES = [
    Feature(
        "a sandbox service",
        ["reward.sandbox_fusion.url"],
        "Call the service from a custom_reward_function.",
        options=("reward.sandbox_fusion.{max_concurrent,memory_limit_mb}",),
    ),
    Feature(
        "data or pipeline parallelism inside an engine",
        [f"{ROLLOUT}.{{data_parallel_size,pipeline_model_parallel_size}}"],
        "Remove the key: the devices are split into independent replicas automatically.",
        _other_than(1),
    ),
    Feature(
        "a training backend other than FSDP",
        [f"{{{ROLES},{FSDP}}}.strategy"],
        "Use fsdp2.",
        _other_than("fsdp", "fsdp2"),
    ),
    Feature(
        "copying checkpoints to HDFS",
        ["trainer.default_hdfs_dir"],
        "Put trainer.default_local_dir on shared storage.",
    ),
    Feature(
        "rollout tracing",
        [f"{ROLLOUT}.trace.backend"],
        "Use trainer.rollout_data_dir.",
        options=(
            f"{ROLLOUT}.trace.{{token2text,project_name,experiment_name,max_samples_per_step_per_worker}}",
        ),
    ),
    Feature("the optimal-token-baseline estimator", [f"{ACTOR}.calculate_sum_pi_squared"]),
    Feature(
        "a command after profiling",
        [f"{{global_profiler,{PROFILED}}}.finish_hook_cmd"],
        options=(f"{{global_profiler,{PROFILED}}}.finish_hook_{{all_ranks,ranks}}",),
    ),
    Feature("preference-feedback PPO", ["algorithm.use_pf_ppo"], options=("algorithm.pf_ppo.*",)),
    Feature(
        "importing an external model library",
        [f"{MODELS}.external_lib"],
        "Name its file in trainer.plugins.",
    ),
    Feature(
        "a reward model on dedicated GPUs",
        [f"{REWARD_MODEL}.enable_resource_pool"],
        f"Remove the key to share the actor's GPUs, or serve the model and set {REWARD_MODEL}.url.",
        options=(f"{REWARD_MODEL}.{{n_gpus_per_node,nnodes}}",),
    ),
    Feature(
        "a verl interaction or agent loop class",
        [f"{ROLLOUT}.{{multi_turn.interaction_config_path,agent.agent_loop_config_path}}"],
        "Write it as a function or an environment class, and name its file in "
        f"{ROLLOUT}.agent.path.",
    ),
    Feature(
        "lending the trainer's devices to separate engines",
        [
            "trainer.v1.separate_async.hybrid_rollout.enable_switch",
            "async_training.use_dynamic_resource_scheduling",
        ],
        "Remove the key. The summary of a run says which split of the devices should be fastest.",
        options=("trainer.v1.separate_async.hybrid_rollout.*", "async_training.dynamic_schedule_*"),
    ),
    Feature(
        "weight transfers that wait for running responses",
        ["async_training.partial_rollout"],
        "Remove the key: responses go on from their last token.",
        lambda value: value is not None and not _is_set(value),
    ),
    Feature(
        "a memory fraction for some of the engines",
        [f"{ROLLOUT}.standalone_gpu_memory_utilization"],
        f"Use {ROLLOUT}.gpu_memory_utilization.",
    ),
    Feature(
        "a custom sampler of episodes",
        ["trainer.v1.sampler.{custom_sampler.path,sync_refill_failed_groups}"],
        options=("trainer.v1.sampler.custom_sampler.name",),
    ),
    Feature(
        "over-sampling with aborts",
        [f"{ROLLOUT}.over_sample_rate"],
        f"Use {ROLLOUT}.partial.enable=true.",
    ),
    Feature(
        "repeated multi-turn rollouts",
        [f"{ROLLOUT}.multi_turn.num_repeat_rollouts"],
        f"Use {ROLLOUT}.n.",
    ),
    Feature(
        "files of routing choices",
        [f"{ACTOR}.router_replay.{{record_file,replay_file}}"],
        "Use trainer.save_episodes, which stores the choices of R3.",
    ),
    Feature(
        "a file of quantisation settings",
        [f"{ROLLOUT}.quantization_config_file"],
        f"Use {ROLLOUT}.quantization.",
    ),
    Feature("quantisation-aware training", [f"{QAT}.enable"], options=(QAT, f"{QAT}.*")),
    Feature(
        "multi-token prediction",
        [f"{{{MODELS},{ROLLOUT}}}.mtp.enable"],
        options=(f"{{{MODELS},{ROLLOUT}}}.mtp{{,.*}}",),
    ),
    Feature(
        "tiled MLPs",
        [f"{MODELS}.tiled_mlp.enabled"],
        "Use enable_gradient_checkpointing, or sequence parallelism.",
        options=(f"{MODELS}.tiled_mlp.num_shards",),
    ),
    Feature(
        "Megatron's LoRA settings",
        [f"{MODELS}.lora.{{rank,adapter_path}}"],
        "Use model.lora_rank, model.lora_alpha and model.lora_adapter_path.",
        options=(
            f"{MODELS}.lora.{{type,alpha,dropout,dropout_position,dtype,a2a_experimental,lora_{{A,B}}_init_method}}",
            f"{MODELS}.lora.{{target_modules,exclude_modules,freeze_{{vision_model,vision_projection,language_model}}}}",
        ),
    ),
    Feature("an optimizer other than AdamW", [f"{OPTIM}.optimizer"], is_on=_other_than("AdamW")),
    Feature(
        "an optimizer from another library",
        [f"{OPTIM}.optimizer_impl"],
        is_on=_other_than("torch.optim"),
    ),
    Feature("further optimizer arguments", [f"{OPTIM}.override_optimizer_config{{,.*}}"]),
    Feature("a cosine schedule of several cycles", [f"{OPTIM}.num_cycles"], is_on=_other_than(0.5)),
    Feature(
        "a schedule that counts from 1",
        [f"{OPTIM}.zero_indexed_step"],
        is_on=_other_than(True, "true"),
    ),
    Feature("deterministic GPU kernels", [f"{{{FSDP},{ROLLOUT}}}.full_determinism"]),
    Feature(
        "a config or tokenizer from another folder",
        [f"{MODELS}.hf_config_path", f"{MODEL}.tokenizer_path", "data.tokenizer"],
        "Copy those files into the model's folder, or use model.override_config.",
    ),
    Feature("audio", ["data.audio_key"], is_on=_other_than("audios")),
    Feature(
        "log-probs before sampling",
        [f"{ROLLOUT}.logprobs_mode"],
        is_on=_other_than("processed_logprobs"),
    ),
    Feature("scheduling by priority", [f"{ROLLOUT}.scheduling_policy"], is_on=_other_than("fcfs")),
    Feature(
        "this key for CUDA graph sizes",
        [f"{ROLLOUT}.cudagraph_capture_sizes"],
        f"Set {ROLLOUT}.engine_kwargs.vllm.compilation_config.cudagraph_capture_sizes.",
    ),
    Feature(
        "a custom router, server or weight transfer",
        [
            f"{ROLLOUT}.{{router_config_path,agent.custom_async_server.path,checkpoint_engine.custom_backend_module}}"
        ],
        options=(f"{ROLLOUT}.agent.custom_async_server.name",),
    ),
    Feature(
        "prefill on separate GPUs",
        [f"{ROLLOUT}.disaggregation.enabled"],
        options=(f"{ROLLOUT}.disaggregation.*",),
    ),
    Feature(
        "Prometheus metrics", [f"{ROLLOUT}.prometheus.enable"], options=(f"{ROLLOUT}.prometheus.*",)
    ),
    Feature(
        "a reward manager class",
        ["reward.reward_manager.module.path", f"{REWARD_MODEL}.reward_loop_module_path"],
        "Use a custom_reward_function.",
        options=(
            "reward.reward_manager.{source,module.name}",
            f"{REWARD_MODEL}.reward_loop_{{source,class_name}}",
        ),
    ),
    Feature("a checkpoint callback", ["trainer.checkpoint_callback_class"]),
    Feature(
        "skipping generation",
        ["skip.{rollout,rollout_tq,async_rollout}.enable"],
        "Use trainer.save_episodes, and then trainer.replay_episodes.",
        options=("skip.{rollout,rollout_tq,async_rollout}.{dump_dir,steps,action}",),
    ),
    Feature("Ray's timeline", ["ray_kwargs.timeline_json_file"], "Use global_profiler.steps."),
    Feature(
        "a default for the enable_thinking column",
        ["data.enable_thinking_default"],
        "Use data.apply_chat_template_kwargs.enable_thinking.",
        lambda value: str(value).lower() != "none",
    ),
    Feature(
        "profiling an interval of SFT steps",
        ["trainer.profile_interval"],
        "List them in global_profiler.steps.",
        _other_than([-1, -1]),
    ),
]
