"""Turn the keys that the user wrote into a checked `Config`."""

import argparse
import difflib
import re
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException

from config.checks.conflicts import conflicts
from config.command_line import ROOT_CONFIG, sweep, written_keys
from config.compat.easyr1 import is_easyr1
from config.compat.older_names import OLDER_NAMES, TRANSLATED_KEYS, current_name, translate_values
from config.compat.sft_names import RL_ONLY, from_sft_name, sft_defaults, sft_name
from config.compat.verl_keys import listed_keys, refusal, why_it_cannot_matter
from config.errors import UserError, first_line, raise_problems
from config.key_patterns import is_under, matches
from config.schema import ACTOR, ROLLOUT, SETTINGS, Config
from config.schema.fields import build

Check = Callable[[Config], Iterable[str]]
DATASET_OPTIONS = "data.custom_cls.options"
_MAPPINGS = [key for key, declared in SETTINGS.items() if declared.is_mapping]


def load_config(overrides: Sequence[str], folder: Path | None = None, name: str = ROOT_CONFIG) -> Config:
    config, problems = interpret(written_keys(overrides, folder, name))
    raise_problems([*problems, *conflicts(config)])
    return config


def load_jobs(options: argparse.Namespace, check: Check) -> list[Config]:
    """The one config of a command line, or all of a multirun. Every problem of every job is raised at once."""
    if is_easyr1(options.overrides):
        raise UserError("This is a line of EasyR1's. Give it to `python -m trainer.doctor`, which prints Tandem's.")
    jobs, problems = [], []
    for number, overrides in enumerate(sweep(options.overrides) if options.multirun else [options.overrides]):
        written = written_keys(overrides, options.config_path, options.config_name, number)
        config, found = interpret(written, supervised=options.entry == "sft")
        jobs.append(config)
        problems += [*found, *check(config)]
    raise_problems(problems)
    if len({job.trainer.default_local_dir for job in jobs}) == len(jobs):
        return jobs
    key = "trainer.default_local_dir"
    return [job.with_values({key: str(Path(job.value(key), str(number)))}) for number, job in enumerate(jobs)]


def interpret(written: dict[str, Any], supervised: bool = False) -> tuple[Config, list[str]]:
    """A setting that has a problem keeps its default, so that the other problems can still be found."""
    given = {_name_here(from_sft_name(key) if supervised else key, written): key for key in written}
    accepted = {key: reason for key in given if key not in SETTINGS and (reason := why_it_cannot_matter(key))}
    problems = []
    for key in [key for key in given if supervised and key in SETTINGS and matches(key, RL_ONLY)]:
        problems.append(f"{given.pop(key)} is a setting of RL, which SFT does not read. Remove it.")
    tree = _tree(sft_defaults(written) if supervised else _rl_defaults(written), written, given, accepted)

    def resolved(key: str) -> Any:
        try:
            value = OmegaConf.select(tree, key, throw_on_missing=True)
            return OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
        except (OmegaConfBaseException, RecursionError) as error:
            problems.append(f"{given.get(key, key)} cannot be resolved: {first_line(error)}")
            return SETTINGS[key].default if key in SETTINGS else None

    values: dict[str, Any] = {"given": given, "accepted": {given[key]: reason for key, reason in accepted.items()}}
    values["supervised"] = supervised
    for key, declared in SETTINGS.items():
        try:
            values[key] = declared.convert(value := resolved(key))
        except ValueError as expected:
            values[key] = declared.default
            if key in given or not declared.follows:
                problems.append(f"{given.get(key, key)} must be {expected}, not {value!r}. ({declared.meaning}.)")
    problems += translate_values({key: resolved(key) for key in TRANSLATED_KEYS if key in given}, values, given)
    mentioned = re.findall(r"\$\{([\w.]+)", str(list(written.values())))
    for key, spelt in given.items():
        if key in accepted:
            problems += filter(None, [refusal(key, spelt, resolved(key))])
        elif not _is_setting(key) and not any(is_under(spelt, name) for name in mentioned):
            problems.append(_unknown(spelt, written[spelt], supervised))
    return build(Config, values), problems


def _rl_defaults(written: dict[str, Any]) -> dict[str, Any]:
    defaults = {}
    if written.get(f"{ACTOR}.policy_loss.loss_mode") == "sdpo":  # It reads no advantages, and so wants no critic.
        defaults["algorithm.adv_estimator"] = "grpo"
    if str(written.get(f"{ROLLOUT}.partial.enable")).lower() in ("true", "1"):  # Some tokens come from older weights.
        defaults["algorithm.rollout_correction.rollout_is"] = "token"
    return defaults


def _is_setting(key: str) -> bool:
    return key in SETTINGS or key in TRANSLATED_KEYS or any(is_under(key, mapping) for mapping in _MAPPINGS)


def _name_here(spelt: str, written: dict[str, Any]) -> str:
    key = current_name(spelt)
    # A user's data set class reads keys of its own from the data section.
    is_free = key.startswith("data.") and not _is_setting(key) and not why_it_cannot_matter(key)
    if is_free and written.get("data.custom_cls.path") and not _nearest(key, cutoff=0.9):
        return DATASET_OPTIONS + key.removeprefix("data")
    return key


def _tree(
    defaults: dict[str, Any], written: dict[str, Any], given: dict[str, str], accepted: dict[str, str]
) -> DictConfig:
    """All that an interpolation may refer to: the defaults, and the user's keys under both their names."""
    flat = {
        key: f"${{{declared.follows}}}" if declared.follows else declared.default for key, declared in SETTINGS.items()
    }
    flat |= defaults | {spelt: value for spelt, value in written.items() if not _is_setting(spelt)}
    flat |= {key: written[spelt] for key, spelt in given.items()}
    tree: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        node: Any = tree
        for section in sections:
            node = node.setdefault(section, {}) if isinstance(node, dict) else None
        # An accepted key inside a mapping must not reach the mapping's reader.
        hidden = key in accepted and _is_setting(key)
        if isinstance(node, dict) and not hidden and (key in SETTINGS or not isinstance(node.get(name), dict)):
            node[name] = dict(value) if isinstance(value, dict) else value
    try:
        return OmegaConf.create(tree)
    except OmegaConfBaseException as error:
        raise UserError(f"{error.full_key} cannot be read: {first_line(error)}") from None


def _unknown(key: str, value: Any, supervised: bool) -> str:
    if inside := next((name for name in SETTINGS if name.startswith(f"{current_name(key)}.")), None):
        return f"{key} is a section, and cannot be {value!r}. Set a key inside it, such as {inside}."
    nearest = _nearest(key, cutoff=0.6, supervised=supervised)
    return f"Unknown key {key}. " + (f"Did you mean {nearest}?" if nearest else "--help lists the keys.")


def _nearest(key: str, cutoff: float, supervised: bool = False) -> str | None:
    known = [*SETTINGS, *TRANSLATED_KEYS, *listed_keys()]
    known += [
        older + name.removeprefix(new) for older, new in OLDER_NAMES.items() for name in known if is_under(name, new)
    ]
    if supervised:
        known = [sft_name(name) for name in known if not matches(name, RL_ONLY)]
    leaf = key.rpartition(".")[2]
    # The right name in the wrong section is nearer than its spelling suggests.
    candidates = {*difflib.get_close_matches(key, known, 5, cutoff)}
    if cutoff < 0.9:
        candidates |= {name for name in known if name.rpartition(".")[2] == leaf}

    def likeness(name: str) -> tuple[float, str]:
        whole, last = (
            difflib.SequenceMatcher(None, *pair).ratio() for pair in ((key, name), (leaf, name.rpartition(".")[2]))
        )
        return 2 * whole + last, name

    return max(candidates, key=likeness, default=None)
