"""Turn overrides and YAML into a checked `Config`."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from hydra import compose, initialize_config_dir
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from config.checks import conflicts
from config.errors import UserError, first_line, refuse, suggestion
from config.older_names import current_name
from config.schema import SETTINGS, Config
from config.setting import build


def load_config(overrides: Sequence[str]) -> Config:
    written = _compose(overrides)
    given = {current_name(key): key for key in written}
    problems = [f"Unknown key {given[key]}.{suggestion(key, SETTINGS)}" for key in given if not _owner(key)]
    tree = OmegaConf.create()
    for key, declared in SETTINGS.items():
        OmegaConf.update(tree, key, f"${{{declared.follows}}}" if declared.follows else declared.default)
    for key, spelt in given.items():
        if _owner(key):
            OmegaConf.update(tree, key, written[spelt])
    values: dict[str, Any] = {"given": given}
    for key, declared in SETTINGS.items():
        values[key] = declared.default
        try:
            value = OmegaConf.select(tree, key, throw_on_missing=True)
            value = OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value
            values[key] = declared.convert(value)
        except OmegaConfBaseException as error:
            problems.append(f"{given.get(key, key)} cannot be resolved: {first_line(error)}")
        except ValueError as expected:
            if key in given:
                problems.append(f"{given[key]} must be {expected}, not {value!r}.")
    config = build(Config, values)
    refuse([*problems, *conflicts(config)])
    return config


def _owner(key: str) -> str | None:
    """The setting that `key` is, or is an entry of."""
    if key in SETTINGS:
        return key
    return next(
        (name for name, declared in SETTINGS.items() if declared.is_mapping and key.startswith(f"{name}.")), None
    )


def _compose(overrides: Sequence[str]) -> dict[str, Any]:
    try:
        OverridesParser.create().parse_overrides(list(overrides))
        with initialize_config_dir(str(Path(__file__).parent), version_base="1.3"):
            layer = compose("ppo_trainer", ["++" + override.lstrip("+") for override in overrides])
    except HydraException as error:
        raise UserError(f"Hydra cannot read the launch line: {first_line(error)}") from None
    return dict(_flatten(OmegaConf.to_container(layer)))


def _flatten(tree: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield f"{prefix}{name}", value
