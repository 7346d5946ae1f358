"""Find the settings that the user set and that have no effect because of another setting."""

from collections.abc import Iterator
from typing import NamedTuple

from config.checks import distillation, teachers
from config.compat.older_names import GLOBAL_MICRO_BATCH_KEYS
from config.key_patterns import matches
from config.schema import (
    ACTOR,
    JUDGE,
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
from config.schema.library_tasks import LibraryTasks

AGENT = f"{ROLLOUT}.agent"
CORRECTION = "algorithm.rollout_correction"
OVERLONG = "reward.reward_kwargs.overlong_buffer_cfg"
Rule = tuple[str, bool, str] | tuple[str, str]
"""A key pattern, whether those keys have an effect, and the switch that would give them one.

The middle is left out if it is only whether that switch is on.
"""


class Unused(NamedTuple):
    """Keys that have no effect, by their current names, and the switch that would give them one."""

    keys: list[str]
    switch: str

    def note(self, config: Config) -> str:
        names = ", ".join(config.given[key] for key in self.keys)
        verb = "has" if len(self.keys) == 1 else "have"
        return f"{names} {verb} no effect without {self.switch}."


def without_effect(
    config: Config, further_rules: list[Rule], needs_reference: bool
) -> Iterator[Unused]:
    """Yield the user's keys that break a rule, for each rule that some do.

    A key is named only for the first such rule.
    """
    # A user who sets a key to false gets what they asked for, so that needs no note.
    disabled = {key for key in config.given if key in SETTINGS and config.value(key) is False}
    remaining = [
        key
        for key, spelling in config.given.items()
        if spelling not in config.accepted and key not in disabled
    ]
    rules = [
        *further_rules,
        *_preference_rules(config),
        *_mode_rules(config),
        *_model_rules(config, needs_reference),
        *distillation.effect_rules(config),
        *teachers.effect_rules(config),
        *_loss_rules(config, needs_reference),
        *_update_rules(config),
        *_data_rules(config),
        *_run_rules(config),
    ]
    for rule in rules:
        pattern, switch = rule[0], rule[-1]
        has_effect = rule[1] if len(rule) == 3 else _is_on(config, switch)
        if keys := [key for key in remaining if not has_effect and matches(key, [pattern])]:
            remaining = [key for key in remaining if key not in keys]
            yield Unused(keys, switch)


def _is_on(config: Config, switch: str) -> bool:
    """Return whether `key=value` holds, or a bare key is set."""
    key, _, wanted = switch.partition("=")
    value = config.value(key)
    return str(value).lower() == wanted if wanted else bool(value)


def _preference_rules(config: Config) -> list[Rule]:
    return [
        (
            "preference.label_smoothing",
            config.preference.loss in ("dpo", "smoothed", "robust"),
            "preference.loss=dpo, smoothed or robust",
        ),
        ("preference.simpo_gamma", "preference.loss=simpo"),
        ("{preference.*desirable_weight,data.{completion,label}_key}", "preference.loss=kto"),
    ]


def _mode_rules(config: Config) -> list[Rule]:
    return [
        (
            f"{{async_training.*,rollout.*,{ROLLOUT}.{{n_gpus_per_node,checkpoint_engine.*}}}}",
            f"{MODE}=separate_async",
        ),
        ("trainer.v1.colocate_async.*", f"{MODE}=colocate_async"),
        ("trainer.v1.separate_async.*", f"{MODE}=separate_async"),
        (
            "trainer.v1.sampler.*",
            config.value(MODE) != "sync",
            f"{MODE}=colocate_async or separate_async",
        ),
        (f"{{data.gen_batch_size,{ROLLOUT}.{{partial.*,dynamic_dispatch}}}}", f"{MODE}=sync"),
        ("data.gen_batch_size", f"{ROLLOUT}.partial.enable=false"),
        (
            f"{ROLLOUT}.free_cache_engine",
            config.trainer.v1.trainer_mode != "separate_async",
            "engines that share the trainer's devices",
        ),
    ]


def _model_rules(config: Config, needs_reference: bool) -> list[Rule]:
    rollout = config.rollout
    reads_sft_keys = config.supervised or bool(config.data.custom_cls.path)
    ref_is_actor = needs_reference and config.model.uses_lora and not _loads_teacher(config)
    return [
        *(
            (f"data.{name}", reads_sft_keys, "`python -m trainer.main_sft`")
            for name, _ in settings_of(SftDataConfig)
        ),
        *_lora_rules(config, MODEL),
        *_lora_rules(config, "critic.model"),
        (f"{REF}.fsdp_config.*", not ref_is_actor, "full fine-tuning"),
        (f"{REWARD_MODEL}.*", f"{REWARD_MODEL}.enable=true"),
        (f"{REWARD_MODEL}.requests.*", f"{REWARD_MODEL}.url"),
        (
            f"{REWARD_MODEL}.{{fsdp_config.*,forward_*,use_dynamic_bsz}}",
            not config.reward.reward_model.url,
            f"removing {REWARD_MODEL}.url",
        ),
        (f"{ROLLOUT}.multi_turn.*", rollout.has_agents, f"{ROLLOUT}.multi_turn.enable=true"),
        (f"{ROLLOUT}.partial.*", f"{ROLLOUT}.partial.enable=true"),
        (f"{AGENT}.name", f"{AGENT}.path"),
        (f"{AGENT}.verifiers.*", bool(rollout.agent.verifiers.name), "data named verifiers:NAME"),
        (
            "data.generated_rows",
            any(map(LibraryTasks.of, [*config.data.train_files, *config.data.val_files])),
            "data named verifiers:NAME or reasoning-gym:NAME",
        ),
        (f"{AGENT}.{{max_*,host}}", rollout.agent.is_custom, f"{AGENT}.command or .path"),
        (f"{AGENT}.{{images,keep_thinking}}", rollout.has_agents, "an agent or tools"),
        ("reward.agent_weight", rollout.has_agents, "an agent or tools"),
        (f"{JUDGE}.*", config.reward.judge.is_on or f"{JUDGE}.url" in config.given, f"{JUDGE}.url"),
        ("reward.code_execution.*", "reward.code_execution.enable=true"),
    ]


def _loads_teacher(config: Config) -> bool:
    """Return whether the workers hold a teacher, which takes the reference model's settings."""
    return bool(config.sdpo) or any(not one.url for one in config.distillation.teachers.values())


def _lora_rules(config: Config, section: str) -> Iterator[Rule]:
    model = config.value(section)
    rank = f"{section}.lora_rank"
    details = f"{section}.{{lora_alpha,target_modules,target_parameters,exclude_modules}}"
    yield details, model.uses_lora, f"{config.given.get(rank, rank)} above 0"
    for keys in (details, rank):
        yield (
            keys,
            not model.lora_adapter_path,
            "removing lora_adapter_path: the adapter has its own",
        )


def _loss_rules(config: Config, needs_reference: bool) -> list[Rule]:
    correction = config.correction
    both_bounds = {f"{ACTOR}.clip_ratio_low", f"{ACTOR}.clip_ratio_high"} <= config.given.keys()
    weights_apply = not correction.bypass_mode or correction.loss_type == "reinforce"
    is_threshold_unused = correction.rollout_rs_threshold and not correction.rollout_rs
    return [
        ("algorithm.{kl_ctrl.*,kl_penalty}", "algorithm.use_kl_in_reward=true"),
        ("algorithm.kl_ctrl.{target_kl,horizon}", "algorithm.kl_ctrl.type=adaptive"),
        (f"{ACTOR}.{{kl_loss_coef,kl_loss_type}}", f"{ACTOR}.use_kl_loss=true"),
        (
            f"{REF}.*",
            needs_reference or _loads_teacher(config),
            f"{ACTOR}.use_kl_loss=true or algorithm.use_kl_in_reward=true",
        ),
        (f"{ACTOR}.clip_ratio", not both_bounds, "removing clip_ratio_low or clip_ratio_high"),
        (f"{CORRECTION}.loss_type", f"{CORRECTION}.bypass_mode=true"),
        (f"{ACTOR}.policy_loss.loss_mode", f"{CORRECTION}.bypass_mode=false"),
        (
            f"{CORRECTION}.rollout_is*",
            weights_apply,
            f"{CORRECTION}.loss_type=reinforce (the ratio is the weight)",
        ),
        (f"{CORRECTION}.rollout_is_*", f"{CORRECTION}.rollout_is"),
        (f"{CORRECTION}.rollout_rs_threshold", not is_threshold_unused, f"{CORRECTION}.rollout_rs"),
    ]


def _update_rules(config: Config) -> Iterator[Rule]:
    for role in (ACTOR, "critic"):
        optim = f"{role}.optim"
        has_no_steps = config.value(optim).lr_warmup_steps < 0
        yield f"{optim}.min_lr_ratio", f"{optim}.lr_scheduler_type=cosine"
        yield f"{optim}.lr_warmup_steps_ratio", has_no_steps, f"{optim}.lr_warmup_steps=-1"
        yield f"{role}.loss_scale_factor", f"{role}.loss_agg_mode=seq-mean-token-sum-norm"
    for cap, switch in GLOBAL_MICRO_BATCH_KEYS.items():
        yield f"{cap}{{,_per_gpu}}", f"{switch}=false"
        yield cap, f"{cap}_per_gpu" not in config.given, f"removing {cap}_per_gpu"


def _data_rules(config: Config) -> list[Rule]:
    """Return the rules for prompts and their rewards."""
    data = config.data
    has_nothing_to_cut = data.truncation != "error" and data.filter_overlong_prompts
    return [
        ("algorithm.rollout_budget.*", "algorithm.rollout_budget.enable=true"),
        ("data.gen_batch_size", "algorithm.rollout_budget.enable=false"),
        (
            "{data.gen_batch_size,algorithm.filter_groups.m*}",
            bool(config.algorithm.filter_key),
            "algorithm.filter_groups.enable=true",
        ),
        ("reward.reward_kwargs.*", "reward.reward_manager.name=dapo"),
        (f"{{{OVERLONG}.{{len,penalty_factor,log}},*.max_resp_len}}", f"{OVERLONG}.enable=true"),
        (
            "reward.custom_reward_function.{name,reward_kwargs*}",
            bool(config.reward.custom_reward_function.path),
            "custom_reward_function.path",
        ),
        ("data.sampler.class_name", "data.sampler.class_path"),
        ("data.custom_cls.{name,options*}", "data.custom_cls.path"),
        ("data.truncation", not has_nothing_to_cut, "data.filter_overlong_prompts=false"),
        (
            "data.apply_chat_template_kwargs*",
            data.apply_chat_template is not False,
            "data.apply_chat_template",
        ),
    ]


def _run_rules(config: Config) -> list[Rule]:
    trainer = config.trainer
    # A replay reuses its run's overrides.
    saves = trainer.keeps_checkpoints or bool(trainer.replay_episodes)
    is_path_ignored = trainer.resume_from_path and trainer.resume_mode == "disable"
    return [
        (
            f"{{{ROLLOUT}.val_kwargs.*,data.val_max_samples,"
            "trainer.{test_freq,log_val_generations,validation_data_dir}}",
            bool(config.data.val_files or config.data.val_fraction),
            "data.val_files or data.val_fraction",
        ),
        (
            f"{ROLLOUT}.val_kwargs.{{top_p,top_k}}",
            config.rollout.val_kwargs.temperature > 0,
            f"{ROLLOUT}.val_kwargs.temperature above 0",
        ),
        (
            f"{{global_profiler,{ACTOR}.profiler}}.*",
            bool(config.global_profiler.steps),
            "trainer.profile_steps",
        ),
        (
            "{trainer.max_*_ckpt_to_keep,*.save_contents}",
            saves,
            "trainer.save_freq above 0 or null",
        ),
        ("trainer.save_interval_s", trainer.save_freq is None, "trainer.save_freq=null"),
        ("trainer.best_metric_mode", "trainer.best_metric"),
        ("trainer.resume_from_path", not is_path_ignored, "trainer.resume_mode=resume_path"),
        (
            "{ray_kwargs.*,trainer.{ray_wait_register_center_timeout,load_timeout_s,"
            "stall_timeout_s}}",
            "trainer.launcher=ray",
        ),
        (
            f"{ROLLOUT}.{{enforce_eager,enable_chunked_prefill,engine_kwargs.*}}",
            config.rollout.name != "hf",
            f"{ROLLOUT}.name=vllm",
        ),
        (
            f"{{{ROLLOUT}.{{gpu_memory_utilization,enforce_eager,enable_chunked_prefill}},"
            "*_offload}",
            "trainer.device=cuda",
        ),
    ]
