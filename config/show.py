"""Convert settings to plain values and text, for --help, --cfg, the run folder and the loggers."""

import dataclasses
import json
import re
from collections.abc import Iterator
from typing import Any

from config.schema import SETTINGS, Config
from config.schema.fields import Setting

SECRET = re.compile(r"(^|[_-])((api_?)?keys?|token|secret|password|credentials?|authorization)$", re.IGNORECASE)
LOGIN_IN_URL = re.compile(r"(?<=://)[^/@\s]+(?=@)")


def without_secrets(config: Config) -> dict[str, Any]:
    """Return the settings as nested dicts, with anything that looks like a credential hidden."""

    def clean(tree: Any, key: str) -> Any:
        if isinstance(tree, dict):
            return {name: clean(value, f"{key}.{name}") for name, value in tree.items()}
        if key not in SETTINGS and SECRET.search(key.rpartition(".")[2]):
            return "<hidden>"
        if isinstance(tree, list):
            return [clean(item, key) for item in tree]
        return LOGIN_IN_URL.sub("<hidden>", tree) if isinstance(tree, str) else tree

    sections = dataclasses.asdict(config)
    return {name: clean(tree, name) for name, tree in sections.items() if tree and name not in ("given", "accepted")}


def flattened(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield each leaf of nested dicts with its dotted key."""
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from flattened(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value


def stored_settings(tree: dict[str, Any]) -> dict[str, Any]:
    """Return a stored result of `without_secrets` by dotted key. Settings added since then get their defaults."""
    stored = dict(flattened(tree))
    return default_settings(stored) | stored


def default_settings(others: dict[str, Any]) -> dict[str, Any]:
    """Return the defaults by dotted key. A setting that follows another takes that one's value from `others`."""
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
    lines = [f"  {key}={default_of(declared)}\n      {declared.description}" for key, declared in settings.items()]
    return "\n".join(["settings:", *lines])
