"""Find the settings that the user set and that have no effect because of another setting."""

from collections.abc import Iterator

from config.checks import distillation
from config.compat.older_names import GLOBAL_MICRO_BATCH_KEYS
from config.key_patterns import matches
from config.schema import (
    ACTOR,
    MODE,
    MODEL,
    REF,
    REWARD_MODEL,
    ROLLOUT,
    SETTINGS,
    Config,
    SftDataConfig,
)
from config.schema.fields import settings_of

CORRECTION = "algorithm.rollout_correction"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
Rule = tuple[str, bool, str]
"""A rule holds a key pattern, whether those keys have an effect, and the change that would give
them one."""


def without_effect(
    config: Config, further_rules: list[Rule], needs_reference: bool
) -> Iterator[str]:
    """Yield a note for each rule that some of the user's keys break.

    A key is named only for the first such rule.
    """
    # A user who sets a key to false gets what they asked for, so that needs no note.
    disabled = {key for key in config.given if key in SETTINGS and config.value(key) is False}
    remaining = {
        key: spelling
        for key, spelling in config.given.items()
        if spelling not in config.accepted and key not in disabled
    }
    rules = [
        *further_rules,
        *_mode_rules(config),
        *_model_rules(config, needs_reference),
        *distillation.effect_rules(config),
        *_rules(config, needs_reference),
    ]
    for pattern, has_effect, switch in rules:
        if has_effect:
            continue
        keys = [remaining.pop(key) for key in list(remaining) if matches(key, [pattern])]
        if keys:
            yield (
                f"{', '.join(keys)} {'has' if len(keys) == 1 else 'have'} no effect without "
                f"{switch}."
            )


def _mode_rules(config: Config) -> Iterator[Rule]:
    mode = config.trainer.v1.trainer_mode
    separate = f"{{async_training.*,rollout.*,{ROLLOUT}.{{n_gpus_per_node,checkpoint_engine.*}}}}"
    yield separate, mode == "separate_async", f"{MODE}=separate_async"
    for name in ("colocate_async", "separate_async"):
        yield f"trainer.v1.{name}.*", mode == name, f"{MODE}={name}"
    yield "trainer.v1.sampler.*", config.is_async, f"{MODE}=colocate_async or separate_async"
    yield (
        f"{{data.gen_batch_size,{ROLLOUT}.{{partial.*,dynamic_dispatch}}}}",
        not config.is_async,
        f"{MODE}=sync",
    )
    yield (
        "data.gen_batch_size",
        not config.rollout.partial.enable,
        f"{ROLLOUT}.partial.enable=false",
    )
    yield (
        f"{ROLLOUT}.free_cache_engine",
        mode != "separate_async",
        "engines that share the trainer's devices",
    )


def _model_rules(config: Config, needs_reference: bool) -> Iterator[Rule]:
    for name, _ in settings_of(SftDataConfig):
        yield (
            f"data.{name}",
            config.supervised or bool(config.data.custom_cls.path),
            "`python -m trainer.main_sft`",
        )
    for section, model in ((MODEL, config.model), ("critic.model", config.critic.model)):
        lora_keys = f"{section}.{{lora_alpha,target_modules,target_parameters,exclude_modules}}"
        yield (
            lora_keys,
            model.uses_lora,
            f"{config.given.get(f'{section}.lora_rank', f'{section}.lora_rank')} above 0",
        )
        for keys in (lora_keys, f"{section}.lora_rank"):
            yield (
                keys,
                not model.lora_adapter_path,
                "removing lora_adapter_path: the adapter has its own",
            )
    yield (
        f"{REF}.fsdp_config.*",
        not (needs_reference and config.model.uses_lora),
        "full fine-tuning",
    )
    yield f"{REWARD_MODEL}.*", config.reward.reward_model.enable, f"{REWARD_MODEL}.enable=true"
    yield f"{ROLLOUT}.multi_turn.*", config.rollout.has_agents, f"{ROLLOUT}.multi_turn.enable=true"
    yield f"{ROLLOUT}.partial.*", config.rollout.partial.enable, f"{ROLLOUT}.partial.enable=true"
    yield f"{ROLLOUT}.agent.name", bool(config.rollout.agent.path), f"{ROLLOUT}.agent.path"
    yield (
        f"{ROLLOUT}.agent.{{max_*,host}}",
        config.rollout.agent.is_custom,
        f"{ROLLOUT}.agent.command or .path",
    )
    yield (
        f"{ROLLOUT}.agent.{{images,keep_thinking}}",
        config.rollout.has_agents,
        "an agent or tools",
    )
    yield (
        "reward.code_execution.*",
        config.reward.code_execution.enable,
        "reward.code_execution.enable=true",
    )


def _rules(config: Config, needs_reference: bool) -> Iterator[Rule]:
    actor = config.actor
    algorithm = config.algorithm
    correction = config.correction
    reward = config.reward
    yield (
        "algorithm.{kl_ctrl.*,kl_penalty}",
        algorithm.use_kl_in_reward,
        "algorithm.use_kl_in_reward=true",
    )
    is_adaptive = algorithm.kl_ctrl.type == "adaptive"
    yield "algorithm.kl_ctrl.{target_kl,horizon}", is_adaptive, "algorithm.kl_ctrl.type=adaptive"
    yield f"{ACTOR}.{{kl_loss_coef,kl_loss_type}}", actor.use_kl_loss, f"{ACTOR}.use_kl_loss=true"
    uses_ref_section = needs_reference or bool(config.distillation)
    yield (
        f"{REF}.*",
        uses_ref_section,
        f"{ACTOR}.use_kl_loss=true or algorithm.use_kl_in_reward=true",
    )
    both_bounds = {f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high"} <= config.given.keys()
    yield f"{ACTOR}.clip_ratio", not both_bounds, "removing clip_ratio_low or clip_ratio_high"
    for role, update in ((ACTOR, actor), ("critic", config.critic)):
        optim, normed = f"{role}.optim", update.loss_agg_mode == "seq-mean-token-sum-norm"
        yield (
            f"{optim}.min_lr_ratio",
            update.optim.lr_scheduler_type == "cosine",
            f"{optim}.lr_scheduler_type=cosine",
        )
        yield (
            f"{optim}.lr_warmup_steps_ratio",
            update.optim.lr_warmup_steps < 0,
            f"{optim}.lr_warmup_steps=-1",
        )
        yield f"{role}.loss_scale_factor", normed, f"{role}.loss_agg_mode=seq-mean-token-sum-norm"
    for cap, switch in GLOBAL_MICRO_BATCH_KEYS.items():
        yield f"{cap}{{,_per_gpu}}", not config.value(switch), f"{switch}=false"
        yield cap, f"{cap}_per_gpu" not in config.given, f"removing {cap}_per_gpu"
    filtered, has_budget = bool(algorithm.filter_key), algorithm.rollout_budget.enable
    yield "algorithm.rollout_budget.*", has_budget, "algorithm.rollout_budget.enable=true"
    yield "data.gen_batch_size", not has_budget, "algorithm.rollout_budget.enable=false"
    yield (
        "{data.gen_batch_size,algorithm.filter_groups.m*}",
        filtered,
        "algorithm.filter_groups.enable=true",
    )
    yield f"{CORRECTION}.loss_type", correction.bypass_mode, f"{CORRECTION}.bypass_mode=true"
    yield (
        f"{ACTOR}.policy_loss.loss_mode",
        not correction.bypass_mode,
        f"{CORRECTION}.bypass_mode=false",
    )
    weights_apply = not correction.bypass_mode or correction.loss_type == "reinforce"
    yield (
        f"{CORRECTION}.rollout_is*",
        weights_apply,
        f"{CORRECTION}.loss_type=reinforce (the ratio is the weight)",
    )
    yield f"{CORRECTION}.rollout_is_*", bool(correction.rollout_is), f"{CORRECTION}.rollout_is"
    if correction.rollout_rs_threshold:
        yield (
            f"{CORRECTION}.rollout_rs_threshold",
            bool(correction.rollout_rs),
            f"{CORRECTION}.rollout_rs",
        )
    yield (
        "reward.reward_kwargs.*",
        reward.reward_manager.name == "dapo",
        "reward.reward_manager.name=dapo",
    )
    penalised = reward.reward_kwargs.overlong_buffer_cfg.enable
    yield (
        f"{{{OVERLONG}.{{len,penalty_factor,log}},*.max_resp_len}}",
        penalised,
        f"{OVERLONG}.enable=true",
    )
    custom = bool(reward.custom_reward_function.path)
    yield (
        "reward.custom_reward_function.{name,reward_kwargs*}",
        custom,
        "custom_reward_function.path",
    )
    yield "data.sampler.class_name", bool(config.data.sampler.class_path), "data.sampler.class_path"
    yield (
        "data.custom_cls.{name,options*}",
        bool(config.data.custom_cls.path),
        "data.custom_cls.path",
    )
    if config.data.truncation != "error":
        yield (
            "data.truncation",
            not config.data.filter_overlong_prompts,
            "data.filter_overlong_prompts=false",
        )
    yield (
        "data.apply_chat_template_kwargs*",
        config.data.apply_chat_template is not False,
        "data.apply_chat_template",
    )
    validation = f"{{{ROLLOUT}.val_kwargs.*,trainer.{{test_freq,log_val_generations,validation_data_dir}},data.val_max_samples}}"  # noqa: E501
    yield (
        validation,
        bool(config.data.val_files or config.data.val_fraction),
        "data.val_files or data.val_fraction",
    )
    sampled = config.rollout.val_kwargs.temperature > 0
    yield (
        f"{ROLLOUT}.val_kwargs.{{top_p,top_k}}",
        sampled,
        f"{ROLLOUT}.val_kwargs.temperature above 0",
    )
    yield (
        f"{{global_profiler,{ACTOR}.profiler}}.*",
        bool(config.global_profiler.steps),
        "trainer.profile_steps",
    )
    trainer = config.trainer
    # A replay reuses its run's overrides.
    saves = trainer.keeps_checkpoints or bool(trainer.replay_episodes)
    yield "{trainer.max_*_ckpt_to_keep,*.save_contents}", saves, "trainer.save_freq above 0 or null"
    yield "trainer.save_interval_s", trainer.save_freq is None, "trainer.save_freq=null"
    yield "trainer.best_metric_mode", bool(trainer.best_metric), "trainer.best_metric"
    if trainer.resume_from_path:
        yield (
            "trainer.resume_from_path",
            trainer.resume_mode != "disable",
            "trainer.resume_mode=resume_path",
        )
    only_ray = (
        "{ray_kwargs.*,trainer.{ray_wait_register_center_timeout,load_timeout_s,stall_timeout_s}}"
    )
    yield only_ray, trainer.launcher == "ray", "trainer.launcher=ray"
    only_vllm = "enforce_eager,enable_chunked_prefill,engine_kwargs.*"
    yield f"{ROLLOUT}.{{{only_vllm}}}", config.rollout.name != "hf", f"{ROLLOUT}.name=vllm"
    only_gpu = (
        f"{{{ROLLOUT}.{{gpu_memory_utilization,enforce_eager,enable_chunked_prefill}},*_offload}}"
    )
    yield only_gpu, config.trainer.device == "cuda", "trainer.device=cuda"
