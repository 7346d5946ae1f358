"""What a forked agent process runs: a command, or the episodes of a function or a class."""

import functools
import inspect
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from config.errors import UserError
from config.schema import ROLLOUT, AgentConfig
from config.user_code import callable_in, import_file, user_imports_first
from rollout.environments.adapters.classes import environment_agent
from rollout.environments.adapters.openenv_agent import openenv_agent
from rollout.environments.agents.steps import run_step
from rollout.environments.proxies import bypassing_proxy
from rollout.environments.remote import Agent, serve_episodes
from tandem_internal.paths import TANDEM_ROOT

KEY = f"{ROLLOUT}.agent"
Program = Callable[[str], None]
"""It takes an API key, and finds its input and its outputs on the standard descriptors."""


def load_program(config: AgentConfig, url: str) -> Program:
    """Check and import the agent, whose endpoint is at `url`."""
    os.environ.update(bypassing_proxy(url))
    # That SDK would upload each episode to OpenAI.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    if config.workspace.enable:
        return run_step
    if config.command:
        os.environ["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
        )
        _check_command(config.command)
        return functools.partial(_exec, config.command, url)
    if config.openenv_url:
        agent = openenv_agent(config.openenv_url, config.openenv_headers)
    else:
        agent = _imported_agent(config.path or "", config.name)
    return lambda _: serve_episodes(agent, f"{url}/v1")


def _imported_agent(path: str, name: str) -> Agent:
    sys.path.append(str(TANDEM_ROOT))  # The file may import `trainer.plugins`.
    with user_imports_first(path) as file:
        module = import_file(file, f"{KEY}.path")
    environments = [
        own
        for own in vars(module).values()
        if inspect.isclass(own) and own.__module__ == module.__name__ and hasattr(own, "reset")
    ]
    is_default = name == "run" and not hasattr(module, name) and len(environments) == 1
    agent = environments[0] if is_default else callable_in(module, name, f"{KEY}.name")
    if inspect.isclass(agent):
        return environment_agent(agent, f"{KEY}.path: {file}")
    with suppress(TypeError):
        inspect.signature(agent).bind(None, None)
        return agent
    raise UserError(
        f"{KEY}.path: {file} must have the form `def {name}(row, conversation)`, with or without "
        "`async`."
    )


def _check_command(command: str) -> None:
    """Raise if a command's program or script is missing.

    One that uses the shell's syntax is left to the shell.
    """
    try:
        program, *arguments = shlex.split(command)
    except ValueError as error:
        raise UserError(f"{KEY}.command cannot be read: {error}. Check its quotes.") from None
    if set(command) & set("$;&|<>()`*~\n") or "=" in program or program == "exec":
        return
    if not shutil.which(program):
        raise UserError(
            f"{KEY}.command: there is no program {program} that can be run. Install it, or give "
            "its path."
        )
    script = Path(*arguments[:1]).absolute()
    if program.startswith("python") and script.suffix == ".py" and not script.exists():
        raise UserError(f"{KEY}.command: there is no file {script}. Check the path.")


def endpoint_variables(url: str, key: str) -> dict[str, str]:
    """Return the variables that point the usual clients at an episode."""
    return {
        "OPENAI_API_KEY": key,
        "ANTHROPIC_API_KEY": key,
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
    }


def _exec(command: str, url: str, key: str) -> None:
    variables = os.environ | endpoint_variables(url, key)
    variables.pop("ANTHROPIC_AUTH_TOKEN", None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve("/bin/sh", ["sh", "-c", command], variables)
