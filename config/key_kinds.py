"""Which settings name the user's code, and which cannot change what a run learns."""

from config.schema import MODEL, ROLLOUT

FOLDER_KEYS = (f"{ROLLOUT}.agent.workspace.files", f"{ROLLOUT}.agent.workspace.tests")
CODE_KEYS = (
    "reward.custom_reward_function.path",
    "reward.functions",
    "data.sampler.class_path",
    f"{ROLLOUT}.agent.path",
    f"{ROLLOUT}.multi_turn.function_tool_path",
    f"{ROLLOUT}.multi_turn.tool_config_path",
    f"{ROLLOUT}.multi_turn.mcp_config_path",
    *FOLDER_KEYS,
)
COPIED_KEYS = (*CODE_KEYS, "trainer.plugins", "data.custom_cls.path", "data.format_prompt")
"""A run keeps a copy of the files that these name."""
# These say where and how a run computes, and not what it learns.
OPERATIONAL = [
    "trainer.{resume_*,*_dir,launcher,device,nnodes,n_gpus_per_node,gpu_memory_gb,max_*,save_*,*_name,*_s,*_timeout}",
    "trainer.{logger,callbacks,log_val_generations,sampled_groups,model_check}",
    "{ray_kwargs,global_profiler,*.profiler,*.checkpoint}.*",
    "{*_per_gpu,*offload*,*.fsdp_size,*.ulysses_*,*use_dynamic_bsz,*.use_torch_compile,*_gradient_checkpointing}",
    f"{ROLLOUT}.{{gpu_memory_utilization,tensor_model_parallel_size,max_num_*,free_cache_engine,enforce_eager}}",
    f"{ROLLOUT}.{{nnodes,n_gpus_per_node,max_concurrent_episodes}}",
    f"{ROLLOUT}.{{checkpoint_engine.*,agent.max_processes,agent.host,agent.verifiers.python}}",
    "{*.expert_parallel_size,*.reshard_after_forward,*.nccl_timeout,reward.num_workers,reward.max_concurrent}",
    f"{ROLLOUT}.agent.workspace.{{runtime,mounts,checked_tasks}}",
    "{*.url,*.api_key_env,*.requests.*}",
    f"{{{MODEL},critic.model}}.path",  # Other weights are refused, by their fingerprint.
]
