"""Start the host, in the Python that has verifiers, and ask it for an environment's tasks."""

import os
import shutil
import sys
from pathlib import Path
from typing import Any

from config.errors import UserError
from config.schema import ROLLOUT, AgentConfig
from rollout.environments.proxies import bypassing_proxy
from rollout.environments.withheld import variables_without_secrets, withheld_advice
from tandem_internal.child import Child

KEY = f"{ROLLOUT}.agent.verifiers"
TASK_FIELD = "verifiers_task"
"""The field of a row's `extra_info` that holds its task's data, as JSON."""


def start_host(agent: AgentConfig, timeout_s: float | None, **request: Any) -> Child:
    """Start a host and send it its request. It answers with ["ready", ...] or ["problem", ...]."""
    variables = variables_without_secrets(agent.pass_env) | bypassing_proxy(request.get("url", ""))
    # The order of a set must not change the tasks between a run and its resume.
    variables["PYTHONHASHSEED"] = "0"
    settings = agent.verifiers
    if local := settings.local_path:
        # A project's folder holds its package. The library finds tool servers by this path too.
        folders = [local.parent] if (local / "__init__.py").exists() else [local, local.parent]
        paths = [*map(str, folders), variables.get("PYTHONPATH")]
        variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    python = _python(settings.python)
    child = Child("rollout.environments.verifiers.start", variables, timeout_s=timeout_s)
    child.channel.send_json(python)
    request |= {"name": settings.short_name, "options": settings.env}
    child.channel.send_json(request | {"key": KEY, "timeout_s": agent.timeout_s})
    return child


def _python(named: str | None) -> str:
    if not named:
        beside = Path(sys.prefix, "verifiers", "bin", "python")
        return str(beside) if beside.exists() else sys.executable
    if not (found := shutil.which(Path(named).expanduser())):
        raise UserError(f"{KEY}.python: there is no program {named}. Check the path.")
    return str(found)


def list_tasks(
    agent: AgentConfig, listings: list[tuple[dict[str, Any], int]], timeout_s: float
) -> list[list[dict[str, Any]]]:
    """Check the environment, and return the `messages` and `data` of each listing's tasks.

    A listing is what it changes in the taskset's options, and how many it takes of endless tasks.
    """
    host = start_host(agent, timeout_s, listings=listings)
    try:
        kind, value = host.channel.receive()
    except TimeoutError:
        kind = "problem"
        value = (
            f"Listing its tasks took over {timeout_s:g} s. Raise reward.startup_timeout_s. If its "
            "tasks never end, its Taskset must set INFINITE."
        )
    except ConnectionError:
        kind, value = "problem", f"Loading it ended its process with {host.kill(wait_s=1)}."
    finally:
        host.kill()
    if kind == "problem":
        raise UserError(explained(value, agent))
    return value


def explained(problem: str, agent: AgentConfig) -> str:
    """Return a problem with the environment's name, and its cure if it lacks a secret."""
    advice = withheld_advice(problem, agent.pass_env)
    return f"verifiers:{agent.verifiers.name}: {problem} {advice}".rstrip()
