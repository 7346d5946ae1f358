"""Read `environments.<name>`. Each is interpreted as a launch of its own, on top of the run's."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any

from config.compat.older_names import current_name
from config.errors import UserError
from config.key_patterns import is_under, matches
from config.schema import REWARD_MODEL, ROLLOUT, SETTINGS, Config
from config.schema.environments import (
    ENVIRONMENTS,
    WEIGHT,
    EnvironmentConfig,
    is_own_key,
    key_in,
    split_key,
)
from config.schema.fields import settings_of
from config.schema.library_tasks import verifiers_name
from tandem_internal.paths import ENVIRONMENT_NAME

Written = dict[str, Any]
AGENTS = f"{ROLLOUT}.agent.{{command,path,openenv_url}}"
NOT_INHERITED_WITH = {
    "data.{train,val}_files": ["data.{train_files,train_weights,val_files}"],
    "data.val_files": ["data.val_fraction"],
    "data.val_fraction": ["data.val_files"],
    "reward.{custom_reward_function.path,functions}": [
        "reward.{custom_reward_function.*,functions,weights}"
    ],
    "reward.functions": ["reward.rule_weight"],
    "reward.judge.rubric": ["reward.judge.rubric_weights"],
    AGENTS: [AGENTS, f"{ROLLOUT}.agent.name"],
    # A key is meant for one server.
    f"{REWARD_MODEL}.url": [f"{REWARD_MODEL}.api_key_env"],
    "reward.judge.url": ["reward.judge.api_key_env"],
    f"{ROLLOUT}.agent.openenv_url": [f"{ROLLOUT}.agent.openenv_headers.*"],
}
"""An environment that sets one of these replaces the run's choice, in whichever keys that is."""
NOT_INHERITED_BY_VERIFIERS = [
    AGENTS,
    f"{ROLLOUT}.agent.{{name,default_agent_loop,workspace.*}}",
    f"{ROLLOUT}.multi_turn.{{enable,*_path}}",
]
"""Such an environment brings its own agent and tools."""
_WEIGHT = dict(settings_of(EnvironmentConfig))[WEIGHT]


def interpret_environments(
    written: Written, interpret_one: Callable[[Written], tuple[Config, list[str]]]
) -> tuple[Config, list[str]]:
    """Return the config of a run with what its environments set, and the problems of all keys."""
    of_run = {key: value for key, value in written.items() if not is_under(key, ENVIRONMENTS)}
    config, problems = interpret_one(of_run)
    by_name, misspelt = _by_name(written)
    if not by_name:
        return config, [*problems, *misspelt]
    if config.supervised:
        return config, [*problems, f"{ENVIRONMENTS} is a setting of RL. Remove it."]
    environments, given, variables = {}, dict(config.given), set(config.variables)
    all_problems = [*problems, *misspelt]
    for name, own in by_name.items():
        try:
            weight = _WEIGHT.validate(own.pop(WEIGHT, _WEIGHT.default), key_in(name, WEIGHT))
        except UserError as error:
            weight = _WEIGHT.default
            all_problems += error.problems
        member, own_problems = interpret_one(_inherited(of_run, own) | own)
        all_problems += [
            f"{ENVIRONMENTS}.{name}: {problem}"
            for problem in own_problems
            if problem not in problems
        ]
        own_given = {key: spelling for key, spelling in member.given.items() if spelling in own}
        all_problems += _misplaced(name, own_given, member)
        given |= {key_in(name, key): key_in(name, one) for key, one in own_given.items()}
        variables.update(member.variables)
        environments[name] = {WEIGHT: weight} | {
            key: member.value(key)
            for key in filter(is_own_key, SETTINGS)
            if key in own_given or member.value(key) != config.value(key)
        }
    values = {ENVIRONMENTS: environments, "given": given, "variables": sorted(variables)}
    return _with_shared_limit(config.with_values(values)), all_problems


def _with_shared_limit(config: Config) -> Config:
    """Let the run's settings that follow the response limit take the largest one that trains."""
    trained = [own for own in config.by_environment.values() if own.trains] or [config]
    limit = max(own.data.max_response_length for own in trained)
    followers = [key for key, one in SETTINGS.items() if one.follows == "data.max_response_length"]
    unset = [key for key in followers if not (is_own_key(key) or key in config.given)]
    return config.with_values(dict.fromkeys(unset, limit))


def _by_name(written: Written) -> tuple[dict[str, Written], list[str]]:
    """Return the keys of each environment without its prefix, and the problems of the others."""
    by_name: dict[str, Written] = defaultdict(dict)
    problems = []
    for key, value in written.items():
        name, own = split_key(key)
        if not is_under(key, ENVIRONMENTS) or (value is None and not (name and own)):
            continue
        if not (name and own):
            problems.append(
                f"{key} is a section, and cannot be {value!r:.60}. Set a key inside it, such as "
                f"{key_in(name or 'math', 'data.train_files')}."
            )
        elif not ENVIRONMENT_NAME.fullmatch(name):
            problems.append(
                f"{name!r:.80} cannot name an environment. Use up to 64 letters, digits, - and _."
            )
        else:
            by_name[name][own] = value
    return by_name, list(dict.fromkeys(problems))


def _inherited(of_run: Written, own: Written) -> Written:
    own_keys = list(map(current_name, own))
    replaced = [
        pattern
        for trigger, patterns in NOT_INHERITED_WITH.items()
        if any(matches(key, [trigger]) for key in own_keys)
        for pattern in patterns
    ]
    # Another command stays in the run's workspace, or it would get the bare host unasked.
    if any(own.get(f"{ROLLOUT}.agent.{name}") for name in ("path", "openenv_url")):
        replaced.append(f"{ROLLOUT}.agent.workspace.*")
    # These are the clients of an environment of verifiers.
    clients = [key.removesuffix(".base_url") for key in own_keys if key.endswith(".base_url")]
    replaced += [f"{client}.{{api_key_var,headers.*}}" for client in clients]
    files = [own[key] for key in own if matches(current_name(key), ["data.{train,val}_files"])]
    entries = [one for value in files for one in (value if isinstance(value, list) else [value])]
    if any(verifiers_name(str(entry)) for entry in entries):
        replaced += NOT_INHERITED_BY_VERIFIERS
    return {
        key: value
        for key, value in of_run.items()
        if key not in own and not matches(current_name(key), replaced)
    }


def _misplaced(name: str, own_given: dict[str, str], member: Config) -> list[str]:
    """Name the settings that hold for a whole run. An unknown key has been reported already."""
    return [
        f"{key_in(name, spelling)}: all environments share this setting. Set {spelling} itself."
        for key, spelling in own_given.items()
        if not is_own_key(key)
        and spelling not in member.accepted
        and any(is_under(key, known) for known in SETTINGS)
    ]
