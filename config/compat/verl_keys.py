"""List verl's keys that are not settings in Tandem: those that cannot affect a run, and those of missing features."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from config.key_patterns import expand, matches
from config.schema import ACTOR, MODEL, REF, REWARD_MODEL, ROLLOUT

ROLES = f"{{{ACTOR},{REF},critic,{REWARD_MODEL}}}"
FSDP = f"{{{ACTOR}.fsdp_config,{REF}.fsdp_config,critic.fsdp,{REWARD_MODEL}.fsdp_config}}"
MODELS = f"{{{MODEL},critic.model,{REWARD_MODEL}.model}}"
PROFILED = f"{{{ACTOR},{REF},{ROLLOUT},critic}}.profiler"

# Each reason is listed with the patterns of the keys that it applies to.
CANNOT_MATTER = {
    "sequences are always packed without padding, and a shared prompt is computed once": [
        f"{{{MODELS},{ACTOR}}}.use_remove_padding",
        f"{ACTOR}.use_prefix_grouper",
        "data.pad_mode",
    ],
    "log-probs and entropy are always computed from the logits in chunks": [
        f"{MODEL}.{{use_fused_kernels,fused_kernel_options.impl_backend,use_liger}}",
        f"{{{ROLES},{FSDP}}}.{{entropy_from_logits_with_chunking,entropy_checkpointing}}",
        f"{ACTOR}.{{use_fused_kernels,calculate_entropy}}",
    ],
    "the load is always balanced across ranks, which does not change the gradient": ["trainer.balance_batch"],
    "gradients are freed after each update": [f"{FSDP}.grad_offload"],
    "FSDP2 always wraps each transformer block and prefetches automatically": [
        f"{FSDP}.{{use_orig_params,forward_prefetch,wrap_policy.*,min_num_params}}",
    ],
    "trainer.precision decides the precision": [
        f"{MODEL}.torch_dtype",
        f"{{{REF},{REWARD_MODEL}}}.fsdp_config.model_dtype",
    ],
    "each rank memory-maps the model's files and loads only its own shards": [f"{MODELS}.use_shm"],
    "each turn is tokenized in the context in which the model would generate it": ["data.ignore_input_ids_mismatch"],
    "the LoRA adapter is always merged into the weights that the engine gets": [f"{MODELS}.lora.merge"],
    "the reward model is an FSDP classifier that reads the decoded response, so it needs no engine": [
        f"{REWARD_MODEL}.{{rollout.*,profiler.*,model.input_tokenizer}}"
    ],
    "the patch size comes from the model's image processor": ["data.image_patch_size"],
    "earlier turns are never retokenized": [
        f"{ROLLOUT}.multi_turn.{{tokenization_sanity_check_mode,use_inference_chat_template}}"
    ],
    "it is only a variable for interpolations": ["vars.*"],
    "the critic uses the actor's token ids": ["critic.model.tokenizer_path"],
    "weight sync always copies one transformer block at a time, inside the worker's process": [
        f"{ROLLOUT}.{{load_format,layered_summon,multi_stage_wake_up,update_weights_bucket_megabytes}}",
        f"{ROLLOUT}.checkpoint_engine.{{update_weights_bucket_megabytes,backend}}",
        "actor_rollout_ref.hybrid_engine",
    ],
    "the engine always runs inside the worker and schedules requests individually": [
        f"{ROLLOUT}.{{mode,async_engine,disable_log_stats,agent.num_workers}}",
        "trainer.use_legacy_worker_impl",
    ],
    "the rollout log-probs are always kept": [f"{ROLLOUT}.{{calculate_log_probs,enable_log_prob}}"],
    "the temperature alone decides whether sampling is greedy, as in verl": [f"{ROLLOUT}{{,.val_kwargs}}.do_sample"],
    "vLLM no longer has this argument": [f"{ROLLOUT}.engine_kwargs.vllm.{{disable_mm_preprocessor_cache,swap_space}}"],
    "reward functions always run in a process pool": [
        f"{ROLLOUT}.compute_reward",
        "reward.reward_model.launch_reward_fn_async",
    ],
    "the full validation set is always scored, and the engine does its own batching": [
        "data.{val_batch_size,validation_shuffle}"
    ],
    "there is no DataLoader: rows are read once, and prompts are tokenized on all cores": [
        "data.{return_raw_chat,return_raw_input_ids,return_full_prompt,dataloader_num_workers,num_workers}",
        "data.filter_overlong_prompts_workers",
    ],
    "dynamic sampling continues until the batch is full": [
        "trainer.rejection_sample_multiplier",
        "algorithm.filter_groups.max_inflight_gen_batches",
    ],
    "the learning rate schedule always spans all steps of the run": [f"{{{ACTOR},critic}}.optim.total_training_steps"],
    "each rank writes one trace per profiled step, which covers all its roles and devices": [
        "global_profiler.{profile_continuous_steps,relocate_results,global_tool_config.*}",
        f"{PROFILED}.{{enable,tool,save_path,tool_config.*}}",
        f"{{{REF},{ROLLOUT},critic}}.profiler.{{all_ranks,ranks}}",
    ],
    "it names one of verl's own classes": ["*._target_"],
    "Hydra writes no output folder or log; see trainer.default_local_dir": ["hydra.*", "hydra/*"],
}


def _is_set(value: Any) -> bool:
    return value not in (None, False, 0, "", []) and str(value).lower() not in ("false", "none", "null", "0")


def _other_than(*allowed: Any) -> Callable[[Any], bool]:
    return lambda value: value is not None and str(value) not in map(str, allowed)


@dataclass(frozen=True)
class Feature:
    """A feature of verl that Tandem lacks. Its keys are accepted unless one of its switches turns it on."""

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
        "distillation from teachers on dedicated GPUs",
        ["distillation.enabled"],
        options=("distillation.{n_gpus_per_node,nnodes,teacher_key,distillation_loss.*,teacher_models.*}",),
    ),
    Feature(
        "a sandbox service",
        ["reward.sandbox_fusion.url"],
        "Call the service from a custom_reward_function.",
        options=("reward.sandbox_fusion.{max_concurrent,memory_limit_mb}",),
    ),
    Feature("expert parallelism", [f"{ROLLOUT}.expert_parallel_size"], is_on=_other_than(1)),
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
        "copying checkpoints to HDFS", ["trainer.default_hdfs_dir"], "Put trainer.default_local_dir on shared storage."
    ),
    Feature(
        "rollout tracing",
        [f"{ROLLOUT}.trace.backend"],
        "Use trainer.rollout_data_dir.",
        options=(f"{ROLLOUT}.trace.token2text",),
    ),
    Feature(
        "float16", [f"{{{ROLLOUT},{FSDP}}}.dtype"], "Use trainer.precision.", _other_than("bfloat16", "bf16", "auto")
    ),
    Feature("the optimal-token-baseline estimator", [f"{ACTOR}.calculate_sum_pi_squared"]),
    Feature("a command after profiling", ["global_profiler.finish_hook_cmd"]),
    Feature("the GDPO estimator", ["algorithm.gdpo_reward_keys"]),
    Feature("preference-feedback PPO", ["algorithm.use_pf_ppo"], options=("algorithm.pf_ppo.*",)),
    Feature("activation offloading", [f"{MODELS}.enable_activation_offload"], "Use enable_gradient_checkpointing."),
    Feature("importing an external model library", [f"{MODELS}.external_lib"], "Name its file in trainer.plugins."),
    Feature(
        "a reward model on dedicated GPUs",
        [f"{REWARD_MODEL}.enable_resource_pool"],
        "Remove the key: the reward model shares the actor's GPUs.",
        options=(f"{REWARD_MODEL}.{{n_gpus_per_node,nnodes}}",),
    ),
    Feature(
        "a verl interaction or agent loop class",
        [f"{ROLLOUT}.{{multi_turn.interaction_config_path,agent.agent_loop_config_path}}"],
        f"Write it as an async function, and name its file in {ROLLOUT}.agent.path.",
    ),
]


def why_it_cannot_matter(key: str) -> str | None:
    """Return why a key cannot affect the run, or None. A missing feature's key must also pass `refusals`."""
    for reason, patterns in CANNOT_MATTER.items():
        if matches(key, patterns):
            return reason
    for feature in MISSING_FEATURES:
        if matches(key, [*feature.switches, *feature.options]):
            return f"the overrides do not ask for {feature.name}"
    return None


def refusals(key: str, spelling: str, value: Any) -> Iterator[str]:
    """Yield a problem if this value of the key turns on a feature that Tandem lacks."""
    for feature in MISSING_FEATURES:
        if matches(key, feature.switches) and feature.is_on(value):
            yield f"{spelling}={value} asks for {feature.name}, which Tandem does not offer. {feature.fix}"


def listed_keys() -> Iterator[str]:
    """Return the keys above that have no wildcard, as candidates for the correction of a typo."""
    groups = [*CANNOT_MATTER.values(), *([*feature.switches, *feature.options] for feature in MISSING_FEATURES)]
    return (key for patterns in groups for pattern in patterns for key in expand(pattern) if "*" not in key)
