"""List verl's keys that are not settings, and say why each cannot matter or is refused."""

from collections.abc import Callable, Iterator
from itertools import chain
from typing import Any

from config.compat.missing_features import FSDP, MISSING_FEATURES, MODELS, PROFILED, ROLES
from config.key_patterns import expand, matches
from config.schema import ACTOR, MODEL, REF, REWARD_MODEL, ROLLOUT, TEACHER_LOSS, TEACHERS

# Each reason is listed with the patterns of the keys that it applies to.
CANNOT_MATTER = {
    "sequences are always packed without padding, and a shared prompt is computed once": [
        f"{{{MODELS},{ACTOR}}}.use_remove_padding",
        f"{ACTOR}.use_prefix_grouper",
        "data.pad_mode",
        f"{{{ACTOR},{REF},{FSDP}}}.{{pad_to_length,pad_to_length_bucket}}",
    ],
    "log-probs and entropy are always computed from the logits in chunks": [
        f"{MODELS}.{{use_fused_kernels,fused_kernel_options.impl_backend,use_liger}}",
        f"{{{ROLES},{FSDP}}}.{{entropy_from_logits_with_chunking,entropy_from_logits_chunk_size,entropy_checkpointing}}",
        f"{ACTOR}.{{use_fused_kernels,calculate_entropy}}",
        f"{TEACHER_LOSS}.{{use_chunked_topk,chunked_topk_chunk_size}}",
    ],
    "the load is always balanced across ranks, which does not change the gradient": [
        "trainer.balance_batch"
    ],
    "gradients are always reduced in fp32, and buffers keep their type": [
        f"{FSDP}.mixed_precision.{{reduce_dtype,buffer_dtype}}"
    ],
    "gradients are freed after each update": [f"{FSDP}.grad_offload"],
    "gradients are reduced once per mini-batch whenever memory allows": [
        f"{FSDP}.use_no_sync_for_gradient_accumulation"
    ],
    "the algorithm decides which models train": [
        f"{FSDP}.forward_only",
        f"{REF}.fsdp_config.optimizer_offload",
    ],
    "trainer.seed seeds every part of the run": [
        f"{{{FSDP},{ROLLOUT}}}.seed",
        f"{{{ACTOR},critic}}.data_loader_seed",
    ],
    f"{ROLLOUT}.n is the only group size": [f"{{{ACTOR},{REF},critic}}.rollout_n"],
    "checkpoints are always written in the background, and are loaded only if complete": [
        f"{{{ACTOR},critic}}.checkpoint.{{async_save,strict}}"
    ],
    "a run saves on SIGTERM and SIGUSR1, and old checkpoints go by "
    "trainer.max_actor_ckpt_to_keep": ["trainer.{esi_redundant_time,del_local_ckpt_after_load}"],
    "only the dro loss reads it, which Tandem does not offer": [f"{ACTOR}.policy_loss.dro_beta"],
    "validation always runs on the devices that generate": [
        "async_training.use_trainer_do_validate"
    ],
    f"{ROLLOUT}.max_num_seqs bounds what a replica runs at a time": [
        "async_training.concurrent_samples_per_replica"
    ],
    "algorithm.rollout_correction.bypass_mode decides where the old log-probs come from": [
        f"{ACTOR}.use_rollout_log_probs"
    ],
    f"{ACTOR}.router_replay.mode alone decides whether the engine returns its choices of experts": [
        f"{ROLLOUT}.enable_rollout_routing_replay"
    ],
    "only the actor replays choices of experts": [
        f"{{{REF},critic}}{{,.megatron,.veomni}}.router_replay.*"
    ],
    "the experts' load is logged in every step": [f"{ROLLOUT}.moe_load_balance_metrics_interval"],
    "only verl's FSDP-Turbo backend reads it": [f"{FSDP}.turbo_config.*"],
    "batches go straight from the driver to the workers": ["transfer_queue.*", "trainer.use_v1"],
    "the tools are read from multi_turn.tool_config_path and .function_tool_path": [
        "data.{tool_config_path,function_tool_path}"
    ],
    "FSDP2 always wraps each transformer block and prefetches automatically": [
        f"{FSDP}.{{use_orig_params,forward_prefetch,wrap_policy.*,min_num_params}}",
    ],
    "trainer.precision decides the precision": [
        f"{MODEL}.torch_dtype",
        f"{{{REF},{REWARD_MODEL}}}.fsdp_config.model_dtype",
    ],
    "each rank memory-maps the model's files and loads only its own shards": [
        f"{{{MODELS},data}}.use_shm"
    ],
    "each turn is tokenized in the context in which the model would generate it": [
        "data.ignore_input_ids_mismatch"
    ],
    "the LoRA adapter is always merged into the weights that the engine gets": [
        f"{MODELS}.lora.merge"
    ],
    "the reward model is an FSDP classifier that reads the decoded response, so it needs no "
    "engine": [f"{REWARD_MODEL}.{{rollout.*,profiler.*,model.input_tokenizer}}"],
    "a teacher is sharded over the actor's devices, unless its url names a server that you run": [
        "distillation.{n_gpus_per_node,nnodes}",
        f"{TEACHERS}.*.{{num_replicas,inference.*}}",
    ],
    "the patch size comes from the model's image processor": ["data.image_patch_size"],
    "earlier turns are never retokenized": [
        f"{ROLLOUT}.multi_turn.{{tokenization_sanity_check_mode,use_inference_chat_template}}"
    ],
    "it is only a variable for interpolations": ["vars.*"],
    "the critic uses the actor's token ids": ["critic.model.{tokenizer_path,custom_chat_template}"],
    "weights always go block by block, within a process or by NCCL between devices": [
        f"{ROLLOUT}.{{load_format,layered_summon,multi_stage_wake_up,checkpoint_engine.backend}}",
    ],
    "the engine always runs inside the worker and schedules requests individually": [
        f"{ROLLOUT}.{{mode,async_engine,disable_log_stats,agent.num_workers,skip_tokenizer_init}}",
        "trainer.use_legacy_worker_impl",
    ],
    "the rollout log-probs are always kept": [f"{ROLLOUT}.{{calculate_log_probs,enable_log_prob}}"],
    "the temperature alone decides whether sampling is greedy, as in verl": [
        f"{ROLLOUT}{{,.val_kwargs}}.do_sample"
    ],
    "vLLM no longer has this argument": [
        f"{ROLLOUT}.engine_kwargs.vllm.{{disable_mm_preprocessor_cache,swap_space}}"
    ],
    "reward functions always run in a process pool": [
        f"{ROLLOUT}.compute_reward",
        "reward.reward_model.launch_reward_fn_async",
    ],
    "the full validation set is always scored, and the engine does its own batching": [
        "data.{val_batch_size,validation_shuffle}"
    ],
    "there is no DataLoader: rows are read once, and prompts are tokenized on all cores": [
        "data.{return_raw_chat,return_raw_input_ids,return_full_prompt,dataloader_num_workers,num_workers}",
        "data.{filter_overlong_prompts_workers,return_multi_modal_inputs}",
    ],
    "dynamic sampling continues until the batch is full": [
        "trainer.rejection_sample_multiplier",
        "algorithm.filter_groups.max_inflight_gen_batches",
    ],
    "the learning rate schedule always spans all steps of the run": [
        f"{{{ACTOR},critic}}.optim.total_training_steps"
    ],
    "each rank writes one trace per profiled step, which covers all its roles and devices": [
        "global_profiler.{profile_continuous_steps,relocate_results,global_tool_config.*}",
        f"{PROFILED}.{{enable,tool,save_path,relocate_results,tool_config.*}}",
        f"{{{REF},{ROLLOUT},critic}}.profiler.{{all_ranks,ranks}}",
    ],
    "it names one of verl's own classes": ["*._target_"],
    "Hydra writes no output folder or log; see trainer.default_local_dir": ["hydra.*", "hydra/*"],
}


def why_it_cannot_matter(key: str) -> str | None:
    """Return why a key cannot affect the run, or None.

    A missing feature's key must also pass `refusals`.
    """
    for reason, patterns in CANNOT_MATTER.items():
        if matches(key, patterns):
            return reason
    for feature in MISSING_FEATURES:
        if matches(key, [*feature.switches, *feature.options]):
            return f"the overrides do not ask for {feature.name}"
    return None


def refusals(key: str, spelling: str, value_of: Callable[[str], Any]) -> Iterator[str]:
    """Yield a problem if the key turns on a feature that Tandem lacks.

    Only a switch's value is asked for, since others may refer to keys that only verl has.
    """
    for feature in MISSING_FEATURES:
        if matches(key, feature.switches) and feature.is_on(value := value_of(key)):
            yield (
                f"{spelling}={value} asks for {feature.name}, which Tandem does not offer. "
                f"{feature.fix}"
            )


def listed_keys() -> list[str]:
    """Return the keys above that have no wildcard, as candidates for the correction of a typo."""
    of_features = ([*feature.switches, *feature.options] for feature in MISSING_FEATURES)
    patterns = chain(*CANNOT_MATTER.values(), *of_features)
    return [key for pattern in patterns for key in expand(pattern) if "*" not in key]
