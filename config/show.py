"""Convert settings to plain values and text, for --help, --cfg, the run folder and the loggers."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from config.schema import SETTINGS, Config
from config.schema.environments import split_key
from config.schema.fields import Setting
from config.schema.root import entry_setting
from config.secrets import (
    HIDDEN,
    is_hub_name,
    is_secret_name,
    redacted,
    remember,
    resolved,
    unresolved,
    without_assigned_secrets,
)


def without_secrets(config: Config) -> dict[str, Any]:
    """Return the settings as nested dicts, without credentials and text from variables."""
    return hiding_secrets(all_settings(config), config.variables)


def all_settings(config: Config) -> dict[str, Any]:
    """Return the settings as nested dicts, for the driver's own use."""
    sections = dataclasses.asdict(config)
    del sections["actor_rollout_ref"]["rollout"]["agent"]["verifiers"]["name"]  # It is no setting.
    left_out = ("has_images", "given", "accepted", "variables", "membership")
    return {name: tree for name, tree in sections.items() if tree and name not in left_out}


def hiding_secrets(tree: Any, variables: list[str], key: str = "") -> Any:
    """Return nested settings with their secrets hidden, and these variables unresolved."""
    if isinstance(tree, dict):
        return {
            name: hiding_secrets(value, variables, f"{key}.{name}".lstrip("."))
            for name, value in tree.items()
        }
    key = split_key(key)[1]
    if isinstance(tree, list):
        return [hiding_secrets(item, variables, key) for item in tree]
    own_name = _name_within_mapping(key)
    if isinstance(tree, bool | None) or (key in SETTINGS and not isinstance(tree, str)):
        return tree
    # A number is a secret only by the last word of its name, unlike eos_token_id.
    if is_secret_name(own_name if isinstance(tree, str) else re.split(r"[._-]", own_name)[-1]):
        remember(tree)
        return HIDDEN
    shown = unresolved(resolved(tree), variables) if variables else tree
    # A passphrase looks like any text, so only the name of a data set or a model stays in what is
    # trained.
    if own_name and shown != tree and not is_hub_name(str(tree)):
        remember(tree)
    if not isinstance(shown, str):
        return shown
    return redacted(
        without_assigned_secrets(shown) if own_name or key.endswith(".command") else shown
    )


def _name_within_mapping(key: str) -> str:
    """Return the part of a key that the user chose, which is nothing for a setting."""
    owners = (
        name
        for name, declared in SETTINGS.items()
        if declared.is_mapping and key.startswith(f"{name}.")
    )
    return "" if key in SETTINGS or entry_setting(key) else key.removeprefix(next(owners, key))


def flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested dicts with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def stored_settings(tree: dict[str, Any], variables: list[str] | None = None) -> dict[str, Any]:
    """Return a stored result of `without_secrets` by dotted key.

    Settings added since then get their defaults.
    """
    stored = dict(flattened(hiding_secrets(tree, variables or [])))  # Earlier releases hid less.
    return default_settings(stored) | stored


def default_settings(others: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults by dotted key.

    A setting that follows another takes that one's value from `others`.
    """
    return {
        key: others.get(declared.follows or "", declared.default)
        for key, declared in SETTINGS.items()
        if not declared.is_mapping
    }


def default_of(declared: Setting) -> str:
    """Return a setting's default as the user would write it in an override."""
    return f"${{{declared.follows}}}" if declared.follows else json.dumps(declared.default)


def help_text(settings: dict[str, Setting]) -> str:
    """Return the list of settings that --help prints."""
    lines = [
        f"  {key}={default_of(declared)}\n      {declared.description}"
        for key, declared in settings.items()
    ]
    return "\n".join(["settings:", *lines])
