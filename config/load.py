"""Turn the user's overrides and YAML files into a validated `Config`."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from config.checks.conflicts import conflicts
from config.command_line import ROOT_CONFIG, sweep, written_keys
from config.commands import COMMANDS, PREFERENCE_COLUMNS, SESSIONS, Command
from config.compat.async_names import ASYNC_KEYS, BATCH, is_fully_async, translate_async
from config.compat.easyr1 import is_easyr1
from config.compat.older_names import (
    OLDER_NAMES,
    TRANSLATED_KEYS,
    current_name,
    is_placeholder,
    translate_values,
)
from config.compat.precision import DTYPE_KEYS, translate_dtypes
from config.compat.verl_keys import listed_keys, refusals, why_it_cannot_matter
from config.environments import interpret_environments
from config.errors import UserError, first_line, raise_problems
from config.key_patterns import is_under, matches
from config.schema import ACTOR, MODE, MODEL, ROLLOUT, SETTINGS, TEACHER_LOSS, Config
from config.schema.environments import Membership
from config.show import without_secrets

VARIABLE = re.compile(r"oc\.env\s*:[\s'\"\\]*(?:(\w+)|\$\{([\w.]+)\})")
_TRANSLATED = [*TRANSLATED_KEYS, *ASYNC_KEYS, *DTYPE_KEYS]
_MAPPINGS = [key for key, declared in SETTINGS.items() if declared.is_mapping]


def load_config(
    overrides: Sequence[str], folder: Path | None = None, name: str = ROOT_CONFIG
) -> Config:
    """Return the RL config for overrides and a YAML file, or raise all its problems."""
    config, problems = interpret(written_keys(overrides, folder, name))
    raise_problems([*problems, *conflicts(config)])
    return config


def load_jobs(
    options: argparse.Namespace, check: Callable[[Config], Iterable[str]]
) -> list[Config]:
    """Return a command line's config, or one per job of a multirun.

    All problems of all jobs are raised together.
    """
    if is_easyr1(options.overrides):
        raise UserError(
            "This is an EasyR1 command. Pass it to `python -m trainer.doctor`, which translates it."
        )
    jobs, problems = [], []
    launches = sweep(options.overrides) if options.multirun else [options.overrides]
    for number, overrides in enumerate(launches):
        written = written_keys(overrides, options.config_path, options.config_name, number)
        config, job_problems = interpret(written, options.entry)
        jobs.append(config)
        problems += [*job_problems, *check(config)]
    raise_problems(problems)
    if len({job.trainer.default_local_dir for job in jobs}) == len(jobs):
        return jobs
    # Jobs that would share a run folder each get a numbered subfolder.
    key = "trainer.default_local_dir"
    return [
        job.with_values({key: str(Path(job.value(key), str(number)))})
        for number, job in enumerate(jobs)
    ]


def interpret(written: dict[str, Any], entry: str = "ppo") -> tuple[Config, list[str]]:
    """Return the config for the keys that the user wrote, and the problems with those keys.

    A setting with an invalid value keeps its default, so that the remaining problems can still be
    found.
    """
    # A key of the user's own is no mistake if any value refers to it, in whichever environment.
    interpolated_keys = re.findall(r"\$\{([\w.]+)", str(list(written.values())))
    if entry in SESSIONS:
        return _interpret_run(written, SESSIONS[entry], interpolated_keys)
    interpret_one = partial(
        _interpret_run, command=COMMANDS[entry], interpolated_keys=interpolated_keys
    )
    return interpret_environments(written, interpret_one)


def _interpret_run(
    written: dict[str, Any], command: Command, interpolated_keys: list[str]
) -> tuple[Config, list[str]]:
    supervised = command.is_supervised
    rl_names = {key: command.setting_of(key) for key in written}
    written = {
        key: value for key, value in written.items() if not is_placeholder(rl_names[key], value)
    }
    # There, other keys give the batch size.
    if is_fully_async(written) and str(written.get(BATCH)) == "0":
        del written[BATCH]
    given = {_canonical_key(rl_names[key], written, command): key for key in written}
    accepted = {
        key: reason
        for key in given
        if key not in SETTINGS and (reason := why_it_cannot_matter(key))
    }
    problems = []
    for key in [key for key in given if key in SETTINGS and not command.reads(key)]:
        problems.append(command.refusal(key, given.pop(key)))
    defaults = command.defaults_for(written) | ({} if supervised else _rl_defaults(written))
    tree = _interpolation_tree(defaults, written, given, accepted)

    def resolved(key: str) -> Any:
        try:
            value = OmegaConf.select(tree, key, throw_on_missing=True)
            return (
                OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            )
        except (OmegaConfBaseException, RecursionError) as error:
            problems.append(f"{given.get(key, key)} cannot be resolved: {first_line(error)}")
            return SETTINGS[key].default if key in SETTINGS else None

    values: dict[str, Any] = {
        "supervised": supervised,
        "has_images": True,
        "given": given,
        "accepted": {given[key]: reason for key, reason in accepted.items()},
        "variables": _variables_read(written, tree),
        "membership": Membership(),
    }
    for key, declared in SETTINGS.items():
        try:
            values[key] = declared.validate(resolved(key), given.get(key, key))
        except UserError as error:
            values[key] = declared.default
            # An invalid value that a setting only inherits is reported once, for the key that it
            # follows.
            if key in given or not declared.follows:
                problems += error.problems
    late_defaults = _mode_defaults(values, command)
    values |= {key: value for key, value in late_defaults.items() if key not in given}
    older = {key: resolved(key) for key in TRANSLATED_KEYS if key in given}
    problems += translate_values(older, values, given)
    asynchronous = {key: resolved(key) for key in ASYNC_KEYS if key in given}
    problems += translate_async(asynchronous, values, given)
    dtypes = {key: resolved(key) for key in DTYPE_KEYS if key in given}
    problems += translate_dtypes(dtypes, values, given)
    for key, spelling in given.items():
        is_interpolated = any(is_under(spelling, name) for name in interpolated_keys)
        if key in accepted:
            problems += refusals(key, spelling, resolved)
        elif not (is_interpolated or _is_setting(key)):
            problems.append(_unknown_key_problem(spelling, written[spelling], command))
    config = Config(values, base=None)
    without_secrets(config)  # From now on, messages hide the secrets that this finds.
    return config, problems


def _variables_read(written: dict[str, Any], tree: DictConfig) -> list[str]:
    """Return the variables that the user's values name, directly or through another key."""
    names = {
        name or str(OmegaConf.select(tree, key, throw_on_resolution_failure=False))
        for name, key in VARIABLE.findall(str(list(written.values())))
    }
    return sorted(names)


def _rl_defaults(written: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults that change with distillation, or with verl's older trainers."""
    defaults = {}
    # Distillation alone uses no advantages, so it needs no critic.
    switches = "distillation.enabled", f"{TEACHER_LOSS}.use_task_rewards"
    has_only_teachers = [str(written.get(key)).lower() for key in switches] == ["true", "false"]
    if has_only_teachers or written.get(f"{ACTOR}.policy_loss.loss_mode") == "sdpo":
        defaults["algorithm.adv_estimator"] = "grpo"
    if is_fully_async(written) or "rollout.nnodes" in written:
        defaults[MODE] = "separate_async"
    return defaults


def _mode_defaults(values: dict[str, Any], command: Command) -> dict[str, Any]:
    """Return the defaults that depend on the mode or on LoRA, once those are resolved."""
    defaults: dict[str, Any] = {}
    uses_lora = values[f"{MODEL}.lora_rank"] or values[f"{MODEL}.lora_adapter_path"]
    if uses_lora:
        defaults |= command.lora_defaults()
    if values[MODE] == "separate_async":
        defaults[f"{ROLLOUT}.nnodes"] = 1
    has_older_weights = values[MODE] != "sync" or values[f"{ROLLOUT}.partial.enable"]
    has_own_weights = values[f"{ACTOR}.policy_loss.loss_mode"] == "score_centering"
    if (has_older_weights or values[f"{ROLLOUT}.quantization"]) and not has_own_weights:
        defaults["algorithm.rollout_correction.rollout_is"] = "token"
    return defaults


def _is_setting(key: str) -> bool:
    return (
        key in SETTINGS
        or key in _TRANSLATED
        or any(is_under(key, mapping) for mapping in _MAPPINGS)
    )


def _canonical_key(spelling: str, written: dict[str, Any], command: Command) -> str:
    """Return the key under which the user's spelling of it is stored."""
    key = current_name(spelling)
    # A custom dataset class may read its own keys from the data section, unless they look like
    # typos of ours.
    is_ours = _is_setting(key) and (command.reads(key) or not matches(key, [PREFERENCE_COLUMNS]))
    is_unknown_data_key = key.startswith("data.") and not (is_ours or why_it_cannot_matter(key))
    has_own_class = written.get("data.custom_cls.path")
    if is_unknown_data_key and has_own_class and not _nearest_key(key, cutoff=0.9, command=command):
        return "data.custom_cls.options" + key.removeprefix("data")
    return key


def _interpolation_tree(
    defaults: dict[str, Any],
    written: dict[str, Any],
    given: dict[str, str],
    accepted: dict[str, str],
) -> DictConfig:
    """Return what an interpolation may refer to: defaults, and the user's keys by both names."""
    flat = {
        key: f"${{{declared.follows}}}" if declared.follows else declared.default
        for key, declared in SETTINGS.items()
    }
    flat |= defaults | {
        spelling: value for spelling, value in written.items() if not _is_setting(spelling)
    }
    flat |= {key: written[spelling] for key, spelling in given.items()}
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        # An accepted key inside a mapping, such as an argument that vLLM has dropped, must not be
        # passed on.
        if key in accepted and _is_setting(key):
            continue
        *sections, name = key.split(".")
        node: Any = tree
        for section in sections:
            node = node.setdefault(section, {}) if isinstance(node, dict) else None
        if not isinstance(node, dict):
            continue
        if key in SETTINGS or not isinstance(node.get(name), dict):
            node[name] = dict(value) if isinstance(value, dict) else value
    try:
        return OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} cannot be read: {first_line(error)}") from None


def _unknown_key_problem(key: str, value: Any, command: Command) -> str:
    if child := next((name for name in SETTINGS if name.startswith(f"{current_name(key)}.")), None):
        return f"{key} is a section, and cannot be {value!r}. Set a key inside it, such as {child}."
    nearest = _nearest_key(key, cutoff=0.6, command=command)
    hint = f"Did you mean {nearest}?" if nearest else "--help lists the keys."
    return f"Unknown key {key}. {hint}"


def _nearest_key(key: str, cutoff: float, command: Command) -> str | None:
    known = [*SETTINGS, *_TRANSLATED, *listed_keys()]
    known += [
        older + name.removeprefix(new)
        for older, new in OLDER_NAMES.items()
        for name in known
        if is_under(name, new)
    ]
    known = [command.spelling(name) for name in known if command.reads(name)]
    leaf = key.rpartition(".")[2]
    candidates = {*difflib.get_close_matches(key, known, 5, cutoff)}
    if cutoff < 0.9:  # The right name in the wrong section is closer than its spelling suggests.
        candidates |= {name for name in known if name.rpartition(".")[2] == leaf}

    def similarity(name: str) -> tuple[float, str]:
        key_ratio = difflib.SequenceMatcher(None, key, name).ratio()
        leaf_ratio = difflib.SequenceMatcher(None, leaf, name.rpartition(".")[2]).ratio()
        return 2 * key_ratio + leaf_ratio, name

    return max(candidates, key=similarity, default=None)
