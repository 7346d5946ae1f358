"""Check the config alone. No file but the plugins is read, and torch is not imported."""

import importlib.util
from collections import defaultdict
from collections.abc import Iterator

from config.checks.conflicts import conflicts
from config.checks.environments import in_each_environment, unused_key_notes
from config.checks.no_effect import Rule, Unused, without_effect
from config.compat.older_names import changed_defaults
from config.errors import UserError, suggestion
from config.schema import ACTOR, REF, ROLLOUT, Config
from rollout.chat.tool_formats import tool_parsers
from trainer.algorithms.advantages import ESTIMATORS
from trainer.algorithms.columns import needs_reference
from trainer.algorithms.registry import ALGORITHMS
from trainer.monitoring.callbacks import CALLBACKS
from trainer.monitoring.loggers import LOGGERS, VERL_ONLY_LOGGERS
from trainer.monitoring.optional_loggers import OPTIONAL_LOGGERS
from trainer.plugins import load_plugins
from workers.losses.policy import POLICY_LOSSES, chosen_loss


def setting_problems(config: Config) -> Iterator[str]:
    """Yield each reason why the config cannot run."""
    yield from conflicts(config)
    yield from config.trainer.name_problems()
    try:
        load_plugins(config.trainer.plugins, config.plugins)
    except UserError as error:
        yield from error.problems
        return
    yield from in_each_environment(config, _name_problems)
    if config.algorithm.adv_estimator in ESTIMATORS:
        yield from _lone_response_problems(config)


def _lone_response_problems(config: Config) -> Iterator[str]:
    """Beside larger groups, a lone response counts as one whose siblings have all failed."""
    trained = [own for own in config.by_environment.values() if own.trains]
    estimator = config.algorithm.adv_estimator
    compares = config.reads_advantages and ESTIMATORS[estimator].compares_responses
    if compares and config.widest.rollout.n > 1:
        for own in (own for own in trained if own.rollout.n == 1):
            yield own.membership.about(
                f"{estimator} compares a prompt's responses. Set {ROLLOUT}.n to 2 or more."
            )


def _name_problems(config: Config) -> Iterator[str]:
    named = [
        ("algorithm.adv_estimator", config.algorithm.adv_estimator, list(ESTIMATORS)),
        (f"{ACTOR}.policy_loss.loss_mode", config.actor.policy_loss.loss_mode, list(POLICY_LOSSES)),
        *(
            ("trainer.logger", name, list(LOGGERS))
            for name in config.trainer.logger
            if name not in VERL_ONLY_LOGGERS
        ),
        *(("trainer.callbacks", name, list(CALLBACKS)) for name in config.trainer.callbacks),
    ]
    if config.rollout.has_agents and config.rollout.multi_turn.format:
        named.append(
            (f"{ROLLOUT}.multi_turn.format", config.rollout.multi_turn.format, list(tool_parsers()))
        )
    if config.algorithm.name and not config.supervised:  # A built-in one is chosen otherwise.
        own = [
            name for name, one in ALGORITHMS.items() if not one.__module__.startswith("trainer.")
        ]
        named.append(("algorithm.name", config.algorithm.name, own))
    for key, name, known in named:
        if name not in known:
            yield (
                f"{key}: Tandem does not offer {name}.{suggestion(name, known)} It has "
                f"{', '.join(known) or 'none'}, and trainer.plugins adds your own."
            )
    if config.algorithm.adv_estimator in ESTIMATORS and not config.supervised:
        yield from _estimator_problems(config)


def _estimator_problems(config: Config) -> Iterator[str]:
    estimator = config.algorithm.adv_estimator
    traits = ESTIMATORS[estimator]
    if traits.needs_critic and config.critic.enable is False and not config.algorithm.name:
        yield (
            f"critic.enable=false, but algorithm.adv_estimator={estimator} needs one. Use another, "
            "such as grpo."
        )
    if (traits.needs_critic or traits.needs_greedy_baseline) and not config.reads_advantages:
        choice = "loss_mode=sdpo" if config.sdpo else "Distillation without task rewards"
        yield (
            f"{choice} reads no advantages, so the work of algorithm.adv_estimator={estimator} is "
            "wasted. Use grpo."
        )
    if estimator == "grpo_passk" and config.rollout.n < 2 and config.membership.share.fraction:
        yield f"grpo_passk compares a prompt's responses. Set {ROLLOUT}.n to 2 or more sequences."
    if estimator == "gdpo":
        yield from _gdpo_problems(config)


def _gdpo_problems(config: Config) -> Iterator[str]:
    keys, weights = config.algorithm.gdpo_reward_keys, config.algorithm.gdpo_reward_weights
    if not keys:
        yield (
            "gdpo needs algorithm.gdpo_reward_keys: the keys of the reward function's result, such "
            "as [format,acc]."
        )
    elif weights and len(weights) != len(keys):
        yield (
            f"algorithm.gdpo_reward_weights has {len(weights)} weight(s) for {len(keys)} key(s). "
            "Give one for each."
        )
    if config.algorithm.use_kl_in_reward:
        yield (
            "gdpo reads only its keys, so algorithm.use_kl_in_reward would be lost. Use "
            f"{ACTOR}.use_kl_loss=true."
        )


def setting_notes(config: Config) -> Iterator[str]:
    """Yield what the user should know about a config that can run."""
    yield from unused_key_notes(config, _unused_keys)
    yield from in_each_environment(config, _notes_of_one)


def _unused_keys(config: Config) -> Iterator[Unused]:
    return without_effect(config, list(_algorithm_rules(config)), needs_reference(config))


def _notes_of_one(config: Config) -> Iterator[str]:
    yield from changed_defaults(config)
    estimator = ESTIMATORS[config.algorithm.adv_estimator]
    compares = config.reads_advantages and estimator.compares_responses
    if compares and config.rollout.n == 1 and config.membership.share.fraction:
        yield (
            f"With one response per prompt, {config.algorithm.adv_estimator} has no baseline. "
            f"Raise {ROLLOUT}.n."
        )
    if needs_reference(config) and config.model.lora_adapter_path and not config.ref.keep_adapter:
        yield (
            "The KL term's reference is the base model without the starting adapter, so KL starts "
            f"above 0. Set {REF}.keep_adapter=true to make the starting policy the reference."
        )
    trainer = config.trainer
    is_resumable = trainer.keeps_checkpoints and "model" in config.actor.checkpoint.save_contents
    if not (is_resumable or trainer.val_only or trainer.replay_episodes):
        yield (
            "This run cannot be resumed. For that, trainer.save_freq must be above 0 or null, and "
            f"{ACTOR}.checkpoint.save_contents must hold model."
        )
    for name in config.trainer.logger:
        if name not in LOGGERS:
            yield (
                f"trainer.logger: {name} has no effect without a file in trainer.plugins that "
                "registers it."
            )
        elif LOGGERS[name] in OPTIONAL_LOGGERS and not importlib.util.find_spec(name):
            yield (
                f"trainer.logger: {name} is not installed, so it logs nothing. Install the extra "
                f"`{name}`."
            )


def _algorithm_rules(config: Config) -> Iterator[Rule]:
    """Yield the settings that only some estimators and losses read, and if the chosen ones do."""
    actor = config.actor
    estimator = ESTIMATORS[config.algorithm.adv_estimator]
    loss = chosen_loss(actor, config.correction)
    yield (
        f"{ACTOR}.{{ppo_epochs,ppo_mini_batch_size,entropy_coeff,use_kl_loss,clip_ratio*}}",
        not config.algorithm.name,
        f"code in {config.algorithm.name} that reads it",
    )
    yield "critic.*", estimator.needs_critic, "algorithm.adv_estimator=gae"
    for section, switch, chosen, registry in (
        ("algorithm", "algorithm.adv_estimator", estimator, ESTIMATORS),
        (ACTOR, f"{ACTOR}.policy_loss.loss_mode", loss, POLICY_LOSSES),
    ):
        readers = defaultdict(list)
        for name, entry in registry.items():
            for setting in entry.reads or ():
                readers[setting].append(name)
        for setting, names in readers.items():
            is_read = chosen.reads is None or setting in chosen.reads
            yield f"{section}.{setting}", is_read, f"{switch}={' or '.join(names)}"
    has_other_terms = actor.use_kl_loss or bool(actor.entropy_coeff)
    yield (
        f"{ACTOR}.loss_agg_mode",
        loss.aggregation in (None, actor.loss_agg_mode) or has_other_terms,
        f"a loss that follows it: this one always takes {loss.aggregation}",
    )
