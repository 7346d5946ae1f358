"""Read a task folder in Harbor's format.

Harbor's own reader needs Python 3.12, so a slow test compares this one with it.
"""

import itertools
import re
import tomllib
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from pydantic import BaseModel, Field, ValidationError

from config.errors import UserError, first_line
from config.schema import WorkspaceConfig
from rollout.environments.workspaces.dockerfile import Dockerfile, read_dockerfile
from rollout.environments.workspaces.task import (
    KEY,
    OWN_PROGRAMS,
    SOLUTION,
    TESTS,
    Phase,
    Task,
    is_within,
    on_node,
    outermost,
)

TASK_FILE = "task.toml"
SOURCE, FOLDER_FIELD = "harbor", "harbor_task"
"""A task's row has this data source, and its folder in this field of `extra_info`."""
SHARED_LOGS = ["/logs/agent", "/logs/artifacts"]
CANARY = re.compile(r"<!--.*canary.*-->|#.*canary.*", re.IGNORECASE)
MEGABYTES = {"G": 1024, "M": 1, "K": 1 / 1024}
NetworkMode = Literal["public", "no-network", "allowlist"]


class _Role(BaseModel):
    timeout_sec: float | None = None
    network_mode: NetworkMode | None = None
    user: str | int | None = None


class _Verifier(_Role):
    timeout_sec: float = 600.0
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: Any = None
    collect: Any = None


class _Environment(BaseModel):
    build_timeout_sec: float = 600.0
    docker_image: str | None = None
    workdir: str | None = None
    env: dict[str, str] = {}
    network_mode: NetworkMode | None = None
    allow_internet: bool | None = None
    os: str = "linux"
    cpus: float | None = None
    memory_mb: int | None = None
    memory: str | None = Field(default=None, pattern=r"(?i)^\s*\d+(\.\d+)?[GMK]\s*$")
    gpus: int | None = None
    tpu: Any = None
    mcp_servers: Any = None
    skills_dir: Any = None
    healthcheck: Any = None


class _Solution(BaseModel):
    env: dict[str, str] = {}


class _Settings(BaseModel):
    """The entries of task.toml that change what an episode does."""

    agent: _Role = _Role()
    verifier: _Verifier = _Verifier()
    environment: _Environment = _Environment()
    solution: _Solution = _Solution()
    steps: Any = None


def task_folder(extra_info: dict[str, Any]) -> Path | None:
    """Return the folder of a row's task, if the row is one of Harbor's."""
    folder = extra_info.get(FOLDER_FIELD)
    return on_node(folder) if folder and isinstance(folder, str) else None


def read_instruction(folder: Path) -> str:
    """Return a task's text, without the opening lines that mark it as a benchmark's."""
    if not (folder / "instruction.md").is_file():
        raise UserError(
            f"{folder} has no instruction.md. Add it, or remove the task. Tasks with [[steps]] "
            "are not supported."
        )
    lines = (folder / "instruction.md").read_text().split("\n")
    rest = itertools.dropwhile(lambda line: CANARY.fullmatch(line.strip()), lines)
    return "\n".join(itertools.dropwhile(lambda line: not line.strip(), rest))


def read_task(folder: Path, config: WorkspaceConfig, can_build: bool) -> Task:
    """Return the task as a runtime would run it that can build an image, or that cannot."""
    try:
        settings = _Settings.model_validate(tomllib.loads((folder / TASK_FILE).read_text()))
        task = _with_image(_task(folder, settings, config), settings, config, can_build)
    except ValidationError as error:
        first = error.errors()[0]
        cause = f"{'.'.join(map(str, first['loc']))} in {TASK_FILE}: {first['msg']}"
    except (OSError, ValueError) as error:
        cause = first_line(error)
    else:
        return replace(task, needs=task.needs - set(config.ignore))
    raise UserError(f"The task {folder} cannot be read: {cause}. Fix it, or remove it.")


def _task(folder: Path, settings: _Settings, config: WorkspaceConfig) -> Task:
    """Return the task without its image and its folders."""
    environment, agent, verifier = settings.environment, settings.agent, settings.verifier
    if not (folder / "tests" / "test.sh").is_file():
        raise ValueError("it has no tests/test.sh")
    older_mode = "no-network" if environment.allow_internet is False else "public"
    mode = environment.network_mode or older_mode

    def phase(role: _Role, command: str, variables: dict[str, str]) -> Phase:
        is_public = (role.network_mode or mode) == "public"
        has_network = is_public if config.network is None else config.network
        user = None if role.user is None or "user" in config.ignore else str(role.user)
        return Phase(command, role.timeout_sec, has_network, user, environment.env | variables)

    needs = set(_needs(folder, settings))
    network_modes = {role.network_mode or mode for role in (agent, verifier)}
    if config.network is None and "allowlist" in network_modes:
        needs.add("allowed_hosts")
    # Harbor starts both scripts from bash, which matters to one without a #! line.
    solution = phase(agent, f"bash -c {SOLUTION}/solve.sh", settings.solution.env)
    setup = _Role(timeout_sec=environment.build_timeout_sec, user=0)
    return Task(
        workdir="",
        kept=[],
        setup=phase(setup, config.setup or "", {}),
        agent=phase(agent, "", {}),
        verifier=phase(verifier, f"bash -c {TESTS}/test.sh", verifier.env),
        tests=folder / "tests",
        solution=solution if (folder / "solution" / "solve.sh").is_file() else None,
        folder=folder,
        cpus=None if "cpus" in config.ignore else environment.cpus,
        memory_mb=None if "memory_mb" in config.ignore else _memory_mb(environment),
        needs=frozenset(needs),
    )


def _memory_mb(environment: _Environment) -> int | None:
    if environment.memory_mb or not (size := (environment.memory or "").strip().upper()):
        return environment.memory_mb
    return int(float(size[:-1]) * MEGABYTES[size[-1]])


def _needs(folder: Path, settings: _Settings) -> Iterator[str]:
    environment, verifier = settings.environment, settings.verifier
    users = {str(role.user) for role in (settings.agent, verifier) if role.user is not None}
    asked = {
        "steps": settings.steps,
        "user": users - {"root", "0"},
        "memory_mb": _memory_mb(environment),
        "os": environment.os.lower() != "linux",
        "collect": verifier.collect,
        "environment_mode": verifier.environment_mode == "separate"
        or verifier.environment is not None,
        "docker-compose.yaml": (folder / "environment" / "docker-compose.yaml").exists(),
        ".harborignore": any((folder / "tests").rglob(".harborignore")),
    }
    names = ("cpus", "gpus", "tpu", "mcp_servers", "skills_dir", "healthcheck")
    asked |= {name: getattr(environment, name) for name in names}
    return (name for name, value in asked.items() if value)


def _with_image(task: Task, settings: _Settings, config: WorkspaceConfig, can_build: bool) -> Task:
    assert task.folder
    context, named = task.folder / "environment", settings.environment.docker_image
    has_dockerfile = (context / "Dockerfile").is_file()
    if not (has_dockerfile or named or config.image):
        raise ValueError("it has neither environment/Dockerfile nor a docker_image")
    file = read_dockerfile(context.resolve()) if has_dockerfile else Dockerfile()
    if not (workdir := settings.environment.workdir or file.workdir or config.workdir):
        raise UserError(
            f"The task {task.folder} names no working folder, so the verifier could not be shown "
            f"the agent's work. Set {KEY}.workdir to the one that its image has."
        )
    task = replace(task, workdir=workdir, kept=outermost([workdir, *config.keep, *SHARED_LOGS]))
    image = config.image or named or file.base
    task = replace(task, image=None if image == OWN_PROGRAMS else image)
    if not has_dockerfile:
        return replace(task, copies=[(context, workdir)] if context.is_dir() else [])
    if not config.image and (named or can_build):
        # No step starts through the entry point, which could lie in the agent's folder.
        unsupported = {"ENTRYPOINT"} if can_build else {"ENTRYPOINT", "USER"}
        needs = task.needs | (file.others & unsupported)
        return replace(task, build_context=None if named else context, needs=needs)
    copies = [copy for copy in file.copies if any(is_within(copy[1], one) for one in task.kept)]
    needs = task.needs | file.others | ({"COPY"} if copies != file.copies else set())
    return replace(task, copies=copies, exports=file.exports, needs=needs)
