"""What a forked agent process runs: the user's command, or the episodes of a function or an
environment."""

import functools
import inspect
import os
import shlex
import shutil
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from config.errors import UserError
from config.schema.keys import ROLLOUT
from config.user_code import callable_in, import_file, user_imports_first
from rollout.environments.adapters.classes import environment_agent
from rollout.environments.adapters.openenv_agent import openenv_agent
from rollout.environments.remote import Agent, serve_episodes
from tandem_internal.paths import TANDEM_ROOT

KEY = f"{ROLLOUT}.agent"
Program = Callable[[str], None]
"""It takes an API key, and finds its input and its outputs on the standard descriptors."""


@dataclass(frozen=True)
class ProgramSettings:
    """The keys of the `agent` section that name the agent, and the endpoint's address."""

    command: str | None
    path: str | None
    name: str
    openenv_url: str | None
    url: str
    openenv_headers: dict[str, str] = field(default_factory=dict)


def load_program(settings: ProgramSettings) -> Program:
    """Check and import the agent."""
    bypassed = os.environ.get("no_proxy") or os.environ.get("NO_PROXY")
    # A cluster's proxy could not reach the endpoint, and would see the key.
    hosts = dict.fromkeys([bypassed, urlsplit(settings.url).hostname, "127.0.0.1", "localhost"])
    os.environ["no_proxy"] = os.environ["NO_PROXY"] = (
        "*" if bypassed == "*" else ",".join(filter(None, hosts))
    )
    # That SDK would upload each episode to OpenAI.
    os.environ.setdefault("OPENAI_AGENTS_DISABLE_TRACING", "1")
    if settings.command:
        os.environ["PATH"] = os.pathsep.join(
            [str(Path(sys.executable).parent), os.environ.get("PATH", os.defpath)]
        )
        _check_command(settings.command)
        return functools.partial(_exec, settings.command, settings.url)
    if settings.openenv_url:
        agent = openenv_agent(settings.openenv_url, settings.openenv_headers)
    else:
        agent = _imported_agent(settings)
    return lambda _: serve_episodes(agent, f"{settings.url}/v1")


def _imported_agent(settings: ProgramSettings) -> Agent:
    file, name = Path(settings.path or "").expanduser(), settings.name
    sys.path.append(str(TANDEM_ROOT))  # The file may import `trainer.plugins`.
    with user_imports_first(file):
        module = import_file(file, f"{KEY}.path")
    own_classes = [
        own
        for own in vars(module).values()
        if inspect.isclass(own) and own.__module__ == module.__name__
    ]
    environments = [own for own in own_classes if hasattr(own, "reset")]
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
    if (
        program.startswith("python")
        and arguments
        and arguments[0].endswith(".py")
        and not Path(arguments[0]).is_file()
    ):
        raise UserError(
            f"{KEY}.command: there is no file {Path(arguments[0]).absolute()}. Check the path."
        )


def _exec(command: str, url: str, key: str) -> None:
    environment = os.environ | dict.fromkeys(("OPENAI_API_KEY", "ANTHROPIC_API_KEY"), key)
    environment |= {
        "OPENAI_BASE_URL": f"{url}/v1",
        "OPENAI_API_BASE": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
    }
    environment.pop("ANTHROPIC_AUTH_TOKEN", None)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    os.execve("/bin/sh", ["sh", "-c", command], environment)
