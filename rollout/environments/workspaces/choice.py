"""Choose the runtime of a task, or say by name what none can honour."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from config.errors import UserError, raise_problems
from config.schema import ROLLOUT, AgentConfig
from rollout.environments.withheld import variables_without_secrets
from rollout.environments.workspaces import runtimes
from rollout.environments.workspaces.harbor import read_task
from rollout.environments.workspaces.runtimes import Runtime, all_runtimes, is_image_file
from rollout.environments.workspaces.task import (
    KEY,
    REWARDS,
    SOLUTION,
    TESTS,
    Task,
    is_within,
    on_node,
    plain_task,
)

TEMPLATE = re.compile(r"\$\{(?P<name>[^}:]+)(?::-(?P<default>.*))?\}")
LACKS = {
    runtimes.IMAGE: f"runs no image (to use this node's programs instead, set {KEY}.image=host)",
    runtimes.IMAGE_FILE: "runs no image of Apptainer's",
    runtimes.NO_IMAGE: f"needs an image (name one in {KEY}.image)",
    runtimes.NO_NETWORK: f"cannot take the agent's network away (set {KEY}.network=true)",
    runtimes.PATHS: f"has no {TESTS}, {REWARDS} or other folder at a fixed path",
}


class Choice(NamedTuple):
    runtime: Runtime
    task: Task
    variables: dict[str, str]
    """The job's variables that the task may refer to."""


class Chooser:
    """The runtimes of this node, each of which is tried once."""

    def __init__(self, agent: AgentConfig) -> None:
        self._config = config = agent.workspace
        self._variables = variables_without_secrets(agent.pass_env)
        self.mounts = _mounts(config.mounts)
        """The folders of the node that each step can read, each at its own path."""
        names: set[str] = {config.runtime}
        if config.runtime == "auto":
            names = {runtime.name for runtime in all_runtimes()} - {"host"}
        self._runtimes = [runtime for runtime in all_runtimes() if runtime.name in names]
        self._absences: dict[str, str | None] = {}

    def choose(self, folder: Path | None) -> Choice:
        """Return how the Harbor task in `folder` runs, or else the run's other rows."""
        config, reasons = self._config, []
        for runtime in self._runtimes:
            task = read_task(folder, config, runtime.can_build) if folder else plain_task(config)
            lack = _lack(runtime, task, has_paths=bool(folder or config.keep))
            # A daemon that could not serve the task is not asked.
            if not (reason := lack or self._absence(runtime)):
                raise_problems(self._problems(runtime, task))
                return Choice(runtime, task, self._variables)
            reasons.append(f"{runtime.name} {reason}")
        cure = ""
        if not folder and config.runtime != "host":
            cure = (
                f" Install bubblewrap, or set {KEY}.runtime=host to give the model a shell with "
                "your permissions."
            )
        subject = f"the task {folder}" if folder else "a workspace"
        raise UserError(f"Nothing here can run {subject}: {'; '.join(reasons)}.{cure}")

    def readable(self, runtime: Runtime) -> list[Path]:
        """Return the folders of the node that the agent can read."""
        is_sandbox = isinstance(runtime, runtimes.Bubblewrap)
        return [*self.mounts, *map(Path, runtimes.SYSTEM_FOLDERS if is_sandbox else ())]

    def _absence(self, runtime: Runtime) -> str | None:
        if runtime.name not in self._absences:
            self._absences[runtime.name] = runtime.absence()
        return self._absences[runtime.name]

    def _problems(self, runtime: Runtime, task: Task) -> Iterator[str]:
        subject = f"The task {task.folder}" if task.folder else "The workspace"
        readable = self.readable(runtime)
        for source in filter(None, [task.tests, *(source for source, _ in task.copies)]):
            if not source.exists():
                yield f"{KEY}: there is no folder {source}. Check the path."
        for folder in (*readable, *(source for source, _ in task.copies)):
            if task.tests and (is_within(task.tests, folder) or is_within(folder, task.tests)):
                yield (
                    f"The agent could read the tests in {task.tests}, since it gets {folder}. Move "
                    "them."
                )
        if task.workdir == "/" and not self._config.keep:
            yield (
                f"{subject} works in /, and the verifier sees only some folders of the agent's. "
                f"Name them in {KEY}.keep."
            )
        for kept in task.kept:
            if not kept.startswith("/") or ".." in Path(kept).parts:
                yield f"{subject} has the folder {kept}. Give its absolute path."
            for other in (*map(str, readable), TESTS, REWARDS, SOLUTION):
                if is_within(kept, other) or is_within(other, kept):
                    yield (
                        f"{subject} lets the agent write to {kept}, which overlaps {other}. That "
                        "must stay out of its reach, so move one of them."
                    )
        for phase in (task.agent, task.verifier):
            resolved(phase.variables, self._variables)


def _lack(runtime: Runtime, task: Task, has_paths: bool) -> str | None:
    """Return what the runtime cannot do for the task, if there is anything."""
    image = task.image or ""
    is_file = is_image_file(image) or runtimes.APPTAINER_SOURCE.match(image)
    needs = {
        runtimes.IMAGE: image,
        runtimes.IMAGE_FILE: is_file and runtimes.IMAGE in runtime.honours,
        runtimes.NO_NETWORK: not task.agent.has_network,
        runtimes.PATHS: has_paths,
    }
    if not (image or runtimes.NO_IMAGE in runtime.honours):
        return LACKS[runtimes.NO_IMAGE]
    lacks = [LACKS[name] for name, is_so in needs.items() if is_so and name not in runtime.honours]
    if names := sorted(task.needs - runtime.honours):
        lacks.append(f"cannot honour {', '.join(names)} ({KEY}.ignore lists what to go without)")
    return " and ".join(lacks) or None


def _mounts(names: list[str]) -> list[Path]:
    """Return the named folders, and the Python that each virtual environment among them needs."""
    folders = []
    for name in names:
        if not (folder := on_node(name)).exists():
            raise UserError(f"{KEY}.mounts: there is no folder {folder}. Check the path.")
        # A program's #! line may have either path, if one leads through a link.
        folders += [Path(os.path.abspath(Path(name).expanduser())), folder]  # noqa: PTH100
        if (settings := folder / "pyvenv.cfg").is_file():
            home = re.search(r"(?m)^home *= *(.*)", settings.read_text())
            pythons = [Path(home[1]).parent] if home else []
            pythons.append((folder / "bin" / "python").resolve().parents[1])
            folders += [python for python in pythons if not _is_system(python)]
    return list(dict.fromkeys(folders))


def _is_system(folder: Path) -> bool:
    return folder == Path("/") or any(is_within(folder, one) for one in runtimes.SYSTEM_FOLDERS)


def resolved(variables: Mapping[str, str], available: Mapping[str, str]) -> dict[str, str]:
    """Return a task's variables, with the job's values for those that refer to one."""
    values = dict(variables)
    for name, value in variables.items():
        if not re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name):
            raise UserError(
                f"A task sets the variable {name!r}, which no shell can have. Rename it."
            )
        if template := TEMPLATE.fullmatch(value):
            found = available.get(template["name"], template["default"])
            if found is None:
                raise UserError(
                    f"A task needs the variable {template['name']}. Export it and, if it is a "
                    f"secret, name it in {ROLLOUT}.agent.pass_env."
                )
            values[name] = found
    return values
