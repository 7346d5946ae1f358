"""Parse a command line, and compose it with YAML files into the keys that the user wrote."""

import argparse
import itertools
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import yaml
from hydra import compose, initialize_config_dir
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from config.commands import COMMANDS
from config.errors import UserError, first_line, raise_problems, suggestion
from config.key_patterns import is_under
from config.secrets import HIDDEN, is_secret_name, without_assigned_secrets
from config.show import flattened

PRESETS_FOLDER = Path(__file__).resolve().parent
ROOT_CONFIG = "ppo_trainer"


class Parser(argparse.ArgumentParser):
    """An argument parser for Hydra's flags and overrides, to which a command may add flags."""

    def __init__(
        self,
        prog: str,
        description: str,
        entry: str | None = "ppo",
        list_settings: Callable[[], str] = lambda: "",
    ) -> None:
        """`entry` is the training command. If it is None, the user chooses with --entry."""
        super().__init__(
            prog, description=description, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self._list_settings = list_settings
        self.add_argument("overrides", nargs="*", metavar="key=value")
        self.add_argument(
            "-cp",
            "--config-path",
            "-cd",
            "--config-dir",
            type=Path,
            help="a folder of your YAML files",
        )
        self.add_argument(
            "-cn", "--config-name", default=ROOT_CONFIG, help="the YAML file to start from"
        )
        self.add_argument(
            "-m", "--multirun", action="store_true", help="run each combination of key=a,b in turn"
        )
        if entry:
            self.set_defaults(entry=entry)
        else:
            self.add_argument(
                "--entry", choices=list(COMMANDS), default="ppo", help="the trainer to configure"
            )

    def format_help(self) -> str:
        return f"{super().format_help()}\n{self._list_settings()}".rstrip() + "\n"

    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Return the overrides of each job of a multirun, one for each combination of values."""
    choices = (
        [f"{override.get_key_element()}={value}" for value in override.sweep_string_iterator()]
        if override.is_discrete_sweep()
        else [str(override.input_line)]
        for override in _parse(overrides)
    )
    return list(map(list, itertools.product(*choices)))


def written_keys(
    overrides: Sequence[str], folder: Path | None, name: str, job: int = 0
) -> dict[str, Any]:
    """Return the user's values by dotted key, with interpolations unresolved.

    The keys are in order of rising precedence: those of the YAML files, then the overrides in their
    order.
    """
    parsed = _parse(overrides)
    folder, name = _locate(folder, name)
    hydra_overrides = [
        _for_hydra(override, folder) for override in parsed if not override.is_delete()
    ]
    try:
        with initialize_config_dir(str(folder), version_base="1.3"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            setup = [
                f"hydra.searchpath={_search_path(folder / name)}",
                f"hydra.job.num={job}",
                f"hydra.job.id={job}",
            ]
            composed = compose(name, [*setup, *hydra_overrides], return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError) as error:
        first_paragraph = " ".join(str(error).split("\n\n")[0].split())
        cause = first_paragraph or first_line(error.__cause__ or error)
        raise UserError(f"Hydra cannot compose {name} with these overrides: {cause}") from None
    # This lets the user's values refer to ${hydra:...}.
    HydraConfig.instance().set_config(composed)
    tree: Any = OmegaConf.to_container(composed)
    del tree["hydra"]
    written = dict(flattened(tree))
    for override in parsed:
        # A key that is put in again moves to the end, and so gains precedence.
        for key in [key for key in written if is_under(key, override.key_or_group)]:
            value = written.pop(key)
            if not override.is_delete():
                written[key] = value
    return written | {
        override.key_or_group: None for override in parsed if override.is_hydra_override()
    }


def _parse(overrides: Sequence[str]) -> list[Override]:
    parser, parsed, problems = OverridesParser.create(), [], []
    for text in overrides:
        try:
            parsed += parser.parse_overrides([text])
        except HydraException as error:
            key, _, value = text.partition("=")
            is_secret = value and (is_secret_name(key) or without_assigned_secrets(value) != value)
            text, cause = (f"{key}={HIDDEN}", "") if is_secret else (text, f": {first_line(error)}")
            problems.append(
                f"Hydra cannot read {text!r}{cause}. Write key=value, and put a value with "
                "brackets, commas or = in two pairs of quotes: key=\"'value'\"."
            )
    raise_problems(problems)
    return parsed


def _for_hydra(override: Override, folder: Path) -> str:
    """Prefix an override with ++, which works whether or not the key exists.

    Users of older verl cannot know.
    """
    text = str(override.input_line)
    is_group = folder != PRESETS_FOLDER and (folder / override.key_or_group).is_dir()
    return text if is_group or override.is_hydra_override() else "++" + text.lstrip("+")


def _locate(folder: Path | None, name: str) -> tuple[Path, str]:
    if folder and not folder.expanduser().is_dir():
        raise UserError(f"--config-path: there is no folder {folder.absolute()}.")
    folders = [folder.expanduser().absolute(), PRESETS_FOLDER] if folder else [PRESETS_FOLDER]
    file = name if name.endswith(".yaml") else f"{name}.yaml"
    yml = f"{name.removesuffix('.yml')}.yml"
    for candidate in folders:
        if (candidate / file).is_file():
            return candidate, file
        if name == yml or (candidate / yml).is_file():
            raise UserError(
                f"--config-name: Hydra reads only files that end in .yaml. Rename {yml}."
            )
    names = [path.stem for candidate in folders for path in candidate.glob("*.yaml")]
    raise UserError(
        f"--config-name: there is no {file}.{suggestion(name, names)} Name its folder with "
        "--config-path."
    )


def _search_path(primary: Path) -> list[str]:
    """Return the user's search path without its entries into verl, followed by the presets."""
    listed = OmegaConf.select(OmegaConf.load(primary), "hydra.searchpath", default=[])
    return [
        *(entry for entry in listed if "verl/trainer" not in entry.replace(".", "/")),
        f"file://{PRESETS_FOLDER}",
    ]
