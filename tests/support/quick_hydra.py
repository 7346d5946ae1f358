"""Spare tests the tenth of a second in which Hydra composes its own defaults for each config.

The root config is empty, so all that differs between two launches on it is their overrides, which
Hydra's own code still applies. The tests of `config` do without this.
"""

import copy
import functools

from hydra import compose
from hydra._internal.config_loader_impl import ConfigLoaderImpl
from hydra.core.global_hydra import GlobalHydra
from hydra.core.override_parser.overrides_parser import OverridesParser

from config.command_line import PRESETS_FOLDER, ROOT_CONFIG

ROOT_FILE = f"{ROOT_CONFIG}.yaml"


@functools.cache
def _composed_root(*setup):
    return compose(ROOT_FILE, list(setup), return_hydra_config=True)


def _reads_presets():
    places = GlobalHydra.instance().config_loader().get_search_path().get_path()
    return any(place.path == str(PRESETS_FOLDER) for place in places)


def quick_compose(name, overrides, return_hydra_config):
    if name != ROOT_FILE or not _reads_presets():
        return compose(name, overrides, return_hydra_config)
    own = [override for override in overrides if override.startswith("++")]
    config = copy.deepcopy(_composed_root(*(one for one in overrides if one not in own)))
    parsed = OverridesParser.create().parse_overrides(own)
    ConfigLoaderImpl._apply_overrides_to_config(parsed, config)
    return config
