"""Hydra's part: a command line and YAML files become the keys that the user wrote."""

import argparse
import itertools
import warnings
from collections.abc import Sequence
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

from config.errors import UserError, first_line, suggestion
from config.key_patterns import is_under
from config.show import flattened

OUR_FOLDER = Path(__file__).resolve().parent
ROOT_CONFIG = "ppo_trainer"


class Parser(argparse.ArgumentParser):
    """Hydra's flags and overrides. An entry point may add flags of its own."""

    def __init__(self, prog: str, description: str, entry: str | None = "ppo") -> None:
        """Without an `entry`, a flag says which trainer the line is for."""
        super().__init__(
            prog, description=description, add_help=False, formatter_class=argparse.RawDescriptionHelpFormatter
        )
        self.add_argument("overrides", nargs="*", metavar="key=value")
        self.add_argument("-h", "--help", action="store_true", help="show this; the trainers also list every setting")
        self.add_argument("-cp", "--config-path", "-cd", "--config-dir", type=Path, help="a folder of your YAML files")
        self.add_argument("-cn", "--config-name", default=ROOT_CONFIG, help="the YAML file to start from")
        self.add_argument("-m", "--multirun", action="store_true", help="run each combination of key=a,b in turn")
        if entry:
            self.set_defaults(entry=entry)
        else:
            self.add_argument("--entry", choices=["ppo", "sft"], default="ppo", help="the trainer that the line is for")

    def error(self, message: str) -> Any:
        raise UserError(f"{message}. See `{self.prog} --help`.")


def sweep(overrides: Sequence[str]) -> list[list[str]]:
    """Every combination of a multirun's choices."""
    choices = [
        [f"{one.get_key_element()}={value}" for value in one.sweep_string_iterator()]
        if one.is_discrete_sweep()
        else [line]
        for line, one in zip(overrides, _parse(overrides), strict=True)
    ]
    return [list(combination) for combination in itertools.product(*choices)]


def written_keys(overrides: Sequence[str], folder: Path | None, name: str, job: int = 0) -> dict[str, Any]:
    """Values by dotted key, unresolved. What should win comes last: YAML first, then the overrides in their order."""
    parsed = _parse(overrides)
    folder, name = _locate(folder, name)
    lines = [_for_hydra(one, folder) for one in parsed if not one.is_delete()]
    try:
        with initialize_config_dir(str(folder), version_base="1.3"), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            setup = [f"hydra.searchpath={_search_path(folder / name)}", f"hydra.job.num={job}", f"hydra.job.id={job}"]
            composed = compose(name, [*setup, *lines], return_hydra_config=True)
    except (HydraException, OmegaConfBaseException, yaml.YAMLError, ValueError, TypeError) as error:
        cause = " ".join(str(error).split("\n\n")[0].split()) or first_line(error.__cause__ or error)
        raise UserError(f"Hydra cannot compose {name} with these overrides: {cause}") from None
    HydraConfig.instance().set_config(composed)  # For ${hydra:...} in the user's values.
    tree: Any = OmegaConf.to_container(composed)
    del tree["hydra"]
    written = dict(flattened(tree))
    for one in parsed:
        for key in [key for key in written if is_under(key, one.key_or_group)]:
            value = written.pop(key)
            if not one.is_delete():
                written[key] = value
    return written | {one.key_or_group: None for one in parsed if one.is_hydra_override()}


def _parse(overrides: Sequence[str]) -> list[Override]:
    parser, parsed, problems = OverridesParser.create(), [], []
    for line in overrides:
        try:
            parsed += parser.parse_overrides([line])
        except HydraException as error:
            problems.append(
                f"Hydra cannot read {line!r}: {first_line(error)}. Write key=value, and put a value with "
                "brackets, commas or = in two pairs of quotes: key=\"'value'\"."
            )
    if problems:
        raise UserError(*problems)
    return parsed


def _for_hydra(override: Override, folder: Path) -> str:
    """Hydra minds whether a key exists already. Users of several eras cannot know, so ++ does either."""
    line = str(override.input_line)
    is_group = folder != OUR_FOLDER and (folder / override.key_or_group).is_dir()
    return line if is_group or override.is_hydra_override() else "++" + line.lstrip("+")


def _locate(folder: Path | None, name: str) -> tuple[Path, str]:
    if folder and not folder.expanduser().is_dir():
        raise UserError(f"--config-path: there is no folder {folder.absolute()}.")
    folders = [folder.expanduser().absolute(), OUR_FOLDER] if folder else [OUR_FOLDER]
    file = name if name.endswith(".yaml") else f"{name}.yaml"
    for candidate in folders:
        if (candidate / file).is_file():
            return candidate, file
    names = [path.stem for candidate in folders for path in candidate.glob("*.yaml")]
    raise UserError(f"--config-name: there is no {file}.{suggestion(name, names)} Name its folder with --config-path.")


def _search_path(primary: Path) -> list[str]:
    """The user's own entries, less those that point into verl, and then ours."""
    listed = OmegaConf.select(OmegaConf.load(primary), "hydra.searchpath", default=[])
    return [*(entry for entry in listed if "verl/trainer" not in entry.replace(".", "/")), f"file://{OUR_FOLDER}"]
