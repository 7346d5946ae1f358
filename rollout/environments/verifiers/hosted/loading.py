"""Load an environment with defaults that keep it on this machine and suit training."""

import copy
import re
from typing import Any

import verifiers.v1 as vf
from pydantic import ValidationError
from verifiers.v1.configs.agent import agent_config_fields
from verifiers.v1.utils import loaders
from verifiers.v1.utils.generic import deep_merge

from rollout.environments.verifiers.hosted.guards import Guards
from rollout.environments.verifiers.hosted.refusals import NotAllowedError

# None would leave a task's own limit in force.
UNLIMITED_S = 1e9


def checked_config(name: str, options: dict[str, Any], key: str, guards: Guards) -> Any:
    """Return the library's config for the user's `options`, which the config `key` holds."""
    _require_taskset(name)
    options = deep_merge(_with_null_harness(options), {"taskset": {"id": name}})
    as_written = _resolved(options, key)
    config = _resolved(deep_merge(_defaults(as_written), options), key)
    guards.check_config(config)
    roles = agent_config_fields(config)
    for role, harness in config.agent_harnesses().items():
        guards.check_harness(loaders.load_harness(harness), roles[role].runtime, role)
    _require_one_policy(roles, key)
    return config


def _require_taskset(name: str) -> None:
    module_name = name.replace("-", "_").lower()
    try:
        module = loaders.import_taskset(name)
    except ModuleNotFoundError as error:
        # The library says the same if it is one of the environment's own imports that fails.
        missing = getattr(error.__cause__, "name", None)
        if missing == module_name:
            raise NotAllowedError(
                "There is no such environment. Install its package beside verifiers, or give the "
                "path of its file or folder."
            ) from None
        # Today's library has no module outside v1, such as verifiers.utils.
        if not re.match(r"verifiers\.(?!v1\b)", missing or ""):
            raise error.__cause__ or error from None
        module = None
    except (ImportError, AttributeError) as error:
        if "'verifiers'" not in str(error):
            raise
        module = None
    if not module or (hasattr(module, "load_environment") and not hasattr(module, "__all__")):
        raise NotAllowedError(
            "It is written for the API of verifiers 0.3 or earlier. Use a version of it that "
            "exports a Taskset of verifiers.v1."
        )


def _with_null_harness(options: dict[str, Any]) -> dict[str, Any]:
    """YAML reads the harness's name `null` as no value, for which the library takes `bash`."""
    options = copy.deepcopy(options)
    for role in options.values():
        match role:
            case {"harness": {"id": None} as harness}:
                harness["id"] = "null"
    return options


def _resolved(options: dict[str, Any], key: str) -> Any:
    try:
        return vf.resolve_env_config(copy.deepcopy(options))
    except ValidationError as error:
        problems = [
            f"{'.'.join([key, *map(str, one['loc'])])}: {one['msg']}." for one in error.errors()
        ]
        raise NotAllowedError(
            f"{' '.join(problems)} The environment's config classes list its options."
        ) from None


def _defaults(config: Any) -> dict[str, Any]:
    """Return the options that take the place of the library's defaults."""
    # A limit on the wall clock would count the waits for the engine, and for an update.
    defaults: dict[str, Any] = {"timeout": {"episode": None}}
    brings_harness = loaders.default_harness_id(config.taskset.id) != "bash"
    for role, agent in agent_config_fields(config).items():
        own = defaults.setdefault(role, {"timeout": {"rollout": UNLIMITED_S}})
        has_runtime = "runtime" in agent.model_fields_set
        if not has_runtime:
            own["runtime"] = {"type": "subprocess"}
        is_on_host = not has_runtime or agent.runtime.type == "subprocess"
        if is_on_host and not (agent.harness or brings_harness):
            own["harness"] = {"id": "null"}
        # Tandem retries outages itself. A failed attempt would otherwise be trained on.
        if agent.client is None:
            own["retries"] = {"max_retries": 0, "rules": []}
    return defaults


def _require_one_policy(roles: dict[str, Any], key: str) -> None:
    """An episode has one score, and all that the model writes in it is trained on."""
    played = [role for role, agent in roles.items() if agent.client is None]
    if len(played) != 1:
        raise NotAllowedError(
            f"The model in training must play one of the roles {', '.join(roles)}, and would play "
            f"{len(played)}. Set {key}.<role>.client.base_url and {key}.<role>.model for each of "
            "the others."
        )
    if model := roles[played[0]].model:
        raise NotAllowedError(
            f"The role {played[0]} asks for the model {model}, and not for the one in training. "
            f"Set {key}.{played[0]}.model=null."
        )
