"""The workspaces of one process, and the steps of each."""

import asyncio
import itertools
import json
import shutil
from collections import defaultdict
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from pathlib import Path, PurePosixPath
from shlex import quote
from typing import Any

from config.schema import AgentConfig
from rollout.chat.interface import AgentFailedError
from rollout.chat.request import text_of
from rollout.environments.agents.episodes import ROW_FIELDS
from rollout.environments.agents.handles import Launcher
from rollout.environments.agents.programs import endpoint_variables
from rollout.environments.agents.steps import OFFLINE_ADDRESS
from rollout.environments.outages import AgentOutageError
from rollout.environments.workspaces.choice import TEMPLATE, Choice, Chooser, resolved
from rollout.environments.workspaces.cleaner import Cleaner, remove_folder
from rollout.environments.workspaces.harbor import task_folder
from rollout.environments.workspaces.processes import Access, Ending, Program, run_program
from rollout.environments.workspaces.reward_file import PRINT_REWARD, read_reward
from rollout.environments.workspaces.runtimes import PATHS, Mount, Step
from rollout.environments.workspaces.task import (
    KEY,
    REWARDS,
    SOLUTION,
    TESTS,
    Phase,
    Task,
    is_within,
)
from tandem_internal.json_values import to_json_value

Row = Mapping[str, Any]
STARTED = "started\n"
"""What a step prints before it runs anything that the model may have touched."""
REMOVAL_TIMEOUT_S = 60.0
MAX_TASK_BYTES = 2**17 - 2**10
"""Linux passes no variable or argument of 128 KiB to a program."""


class Workspaces:
    """What the workspaces of one process share: the runtimes, the images and the cleaner."""

    def __init__(self, config: AgentConfig, launcher: Launcher) -> None:
        self.config, self.launcher, self.chooser = config, launcher, Chooser(config)
        self._cleaner = Cleaner()
        self._numbers = itertools.count()
        self._images: set[str] = set()
        self._image_locks: dict[str, asyncio.Lock] = defaultdict(asyncio.Lock)

    @asynccontextmanager
    async def opened(self, row: Row) -> AsyncIterator["Workspace"]:
        """Give an empty workspace for the row, and remove it afterwards."""
        choice = await asyncio.to_thread(self.chooser.choose, task_folder(row["extra_info"]))
        self._cleaner.expect_containers(choice.runtime.program)
        folder = self._cleaner.folder / str(next(self._numbers))
        folder.mkdir()
        workspace = Workspace(self, choice, folder, row)
        try:
            yield workspace
        finally:
            await workspace.remove()

    async def image(self, choice: Choice) -> str:
        """Return a task's image. The first episode that needs it makes it."""
        image, command = choice.runtime.image_for(choice.task, self._cleaner.folder)
        async with self._image_locks[image]:
            if command and image not in self._images:
                program = Program(command, timeout_s=choice.task.setup.timeout_s)
                ending = await run_program(self.launcher, program)
                if ending.failure:
                    raise AgentOutageError(ending.described(f"The image's build {ending.failure}."))
                self._images.add(image)
        return image

    def close(self) -> None:
        self._cleaner.close()


class Workspace:
    """One episode's folders. Call `set_up`, then `run_agent` or `run_solution`, then `verify`."""

    def __init__(self, shared: Workspaces, choice: Choice, folder: Path, row: Row) -> None:
        self._shared, self._folder, self._row = shared, folder, row
        self._choice, self._runtime, self.task = choice, choice.runtime, choice.task
        self._image = ""
        self._steps = itertools.count()
        self._kept = [
            Mount(self._runtime.storage(folder, f"kept{number}"), target, is_writable=True)
            for number, target in enumerate(self.task.kept)
        ]

    async def set_up(self) -> None:
        """Fill the kept folders from the image, the task's files and the set-up command."""
        self._image = await self._shared.image(self._choice)
        # Without an image, nothing lies beneath the files, so they go straight to their place.
        layer = self._folder / "files" if self._image else self._folder
        await asyncio.to_thread(self._copy_files, layer)
        if self._image:
            await self._copy_from_image(layer)
        if self.task.setup.command:
            script = self._script(self.task.setup, self._fields(ROW_FIELDS))
            # What it installed outside the kept folders would be lost, so that must fail.
            ending = await self._run(self.task.setup, script, self._kept, has_writable_image=False)
            if ending.failure:
                raise AgentOutageError(ending.described(f"The set-up {ending.failure}."))

    async def run_agent(self, command: str, access: Access | None = None) -> Ending:
        """Run a command as the agent. It gets the row's messages, but none of its other fields."""
        phase = replace(self.task.agent, command=command)
        variables = {"TASK": task_text(self._row["messages"])}
        if access:
            url = access.url if phase.has_network else "http://{}:{}".format(*OFFLINE_ADDRESS)
            bypassed = f"{url.removeprefix('http://').rpartition(':')[0]},127.0.0.1,localhost"
            variables |= endpoint_variables(url, access.key)
            variables |= {"no_proxy": bypassed, "NO_PROXY": bypassed}
        script = self._script(phase, self._fields(("messages",)), variables)
        return await self._run(phase, script, self._kept, access)

    async def run_solution(self) -> Ending:
        """Run a Harbor task's own solution in the agent's place."""
        assert self.task.folder and self.task.solution
        solution = await self._copied(self.task.folder / "solution", SOLUTION)
        script = self._script(self.task.solution, "")
        return await self._run(self.task.solution, script, [*self._kept, solution])

    async def verify(self) -> float | dict[str, float]:
        """Return the verifier's reward.

        Once it has started, any failure is a loss. The model's files may have caused it, and an
        outage would let the policy try again.
        """
        phase, mounts, variables = self.task.verifier, list(self._kept), {}
        if self.task.tests:
            mounts.append(await self._copied(self.task.tests, TESTS))
            variables["TESTS_DIR"] = self._path_of(mounts[-1])
        script = self._script(phase, self._fields(ROW_FIELDS), variables)
        ending = await self._run(phase, f"{script}\n{PRINT_REWARD}true", mounts)
        if not ending.printed:
            raise AgentOutageError(ending.described("The verifier could not be started."))
        if ending.failure:
            raise AgentFailedError(ending.described(f"The verifier {ending.failure}."))
        try:
            score_key = self._shared.config.workspace.score_key
            return read_reward(ending.printed.removeprefix(STARTED), score_key)
        except AgentFailedError as error:
            raise AgentFailedError(ending.described(str(error))) from None

    async def remove(self) -> None:
        await self._run_on_node(self._runtime.discard_command([one.source for one in self._kept]))
        await asyncio.to_thread(remove_folder, self._folder)

    def _copy_files(self, layer: Path) -> None:
        for number in range(len(self._kept)):
            (layer / f"kept{number}").mkdir(parents=True, exist_ok=True)
        for source, target in [(None, self.task.workdir), *self.task.copies]:
            for number, kept in enumerate(self.task.kept):
                if is_within(target, kept):
                    _copy(source, layer / f"kept{number}" / PurePosixPath(target).relative_to(kept))

    async def _copy_from_image(self, layer: Path) -> None:
        """Give each kept folder what the image has at its path, and then the task's files."""
        mounts, lines = [Mount(str(layer), "/.tandem/files")], ["set -e"]
        for number, kept in enumerate(self._kept):
            new, old = f"/.tandem/kept{number}", quote(kept.target)
            mounts.append(kept._replace(target=new))
            lines.append(f"if [ -d {old} ]; then cp -a {old}/. {new}; else chmod 777 {new}; fi")
            lines.append(f"cp -RP /.tandem/files/kept{number}/. {new}")
        # The first step also waits for Docker to pull the image.
        phase = replace(self.task.setup, has_network=self.task.agent.has_network)
        ending = await self._run(phase, "\n".join(lines), mounts, has_writable_image=False)
        if ending.failure:
            sentence = (
                f"{self._runtime.name} cannot run {self._image}: it {ending.failure}. Check the "
                f"image, or name another runtime in {KEY}.runtime."
            )
            raise AgentOutageError(ending.described(sentence))

    async def _copied(self, source: Path, target: str) -> Mount:
        """Return the mount of a copy of this folder, whose scripts can be run."""
        copy = self._folder / Path(target).name
        await asyncio.to_thread(_copy, source, copy)
        for script in copy.glob("*.sh"):
            if not script.is_symlink():
                script.chmod(0o755)
        return Mount(str(copy), target)

    def _fields(self, names: tuple[str, ...]) -> str:
        return json.dumps({name: to_json_value(self._row[name]) for name in names})

    def _path_of(self, mount: Mount) -> str:
        return mount.target if PATHS in self._runtime.honours else mount.source

    def _script(self, phase: Phase, stdin: str, own: Mapping[str, str] | None = None) -> str:
        """Return the lines that run a phase's command. Every value in them is quoted."""
        available = self._choice.variables
        passed = {name: available[name] for name in self._passed_names(phase)}
        variables = passed | resolved(phase.variables, available) | dict(own or {})
        lines = [f"export {assignments}" for assignments in self.task.exports]
        lines += [f"export {name}={quote(value)}" for name, value in variables.items()]
        for folder in self._shared.chooser.mounts:
            # They come last, so that `python` stays the task's own.
            if (programs := folder / "bin").is_dir():
                lines.append(f'PATH="$PATH":{quote(str(programs))}')
        if phase is self.task.verifier and "PATH" not in self._shared.config.workspace.ignore:
            lines += [_refusing_path_in(kept) for kept in map(self._path_of, self._kept)]
        workdir = self.task.workdir if PATHS in self._runtime.honours else self._kept[0].source
        command = f"printf '%s\\n' {quote(stdin)} | /bin/sh -c {quote(phase.command)} >&2"
        return "\n".join([*lines, f"cd {quote(workdir)} && {command}"])

    def _passed_names(self, phase: Phase) -> set[str]:
        """Return the names in pass_env, but keep those that the verifier asks for to it alone."""
        passed = set(filter(str.isidentifier, self._shared.config.pass_env))
        return passed if phase is self.task.verifier else passed - verifier_secrets(self.task)

    async def _run(
        self,
        phase: Phase,
        script: str,
        mounts: list[Mount],
        access: Access | None = None,
        has_writable_image: bool = True,
    ) -> Ending:
        runtime, scratch = self._runtime, self._folder / f"step{next(self._steps)}"
        for name in ("tmp", "home", "rewards"):
            (scratch / name).mkdir(parents=True)
        mounts = [*mounts, *(Mount(str(one), str(one)) for one in self._shared.chooser.mounts)]
        name = "-".join(scratch.parts[-3:])
        step = Step(name, self.task, phase, self._image, mounts, scratch, has_writable_image)
        rewards = self._path_of(Mount(str(scratch / "rewards"), REWARDS))
        opening = f"printf {quote(STARTED)}\nexport REWARD_DIR={quote(rewards)}"
        program = Program(
            runtime.command(step),
            runtime.variables(step),
            # The braces make the shell read all of it before any command could.
            f"{{\n{opening}\n{script}\n}}\n",
            is_offline=not (phase.has_network or runtime.has_own_network),
            timeout_s=phase.timeout_s,
        )
        try:
            ending = await run_program(self._shared.launcher, program, access)
        finally:
            stop = await self._run_on_node(runtime.stop_command(step))
        if ending.printed and stop and stop.failure:  # It could change what the verifier reads.
            raise AgentFailedError(stop.described(f"The container {name} could not be stopped."))
        return ending

    async def _run_on_node(self, command: list[str]) -> Ending | None:
        program = Program(command, timeout_s=REMOVAL_TIMEOUT_S)
        return await run_program(self._shared.launcher, program) if command else None


def verifier_secrets(task: Task) -> set[str]:
    """Return the names of the job's variables that a task's verifier asks for."""
    templates = map(TEMPLATE.fullmatch, task.verifier.variables.values())
    return {template["name"] for template in templates if template}


def _refusing_path_in(folder: str) -> str:
    """Return a line that fails if the shell would look for programs in a folder of the agent's."""
    cause = (
        f"The verifier's PATH leads into {folder}, where the agent could replace its programs. "
        f"Change it, or add PATH to {KEY}.ignore."
    )
    inside = f"*:{quote(folder)}[:/]*"
    return f'case ":$PATH:" in {inside}) echo {quote(cause)} >&2; exit 1;; esac'


def task_text(messages: list[dict[str, Any]]) -> str:
    """Return the last user message, which must fit on a command line."""
    texts = [text_of(message) for message in messages if message["role"] == "user"]
    text = texts[-1] if texts else ""
    if "\0" in text or len(text.encode(errors="replace")) > MAX_TASK_BYTES:
        raise AgentOutageError(
            f"The task has a NUL character or over {MAX_TASK_BYTES:,} bytes, which no command "
            "line can hold. Move its data into a file."
        )
    return text


def _copy(source: Path | None, target: Path) -> None:
    """Copy as Docker's COPY does. Without a source, only make the folder."""
    if source is None:
        target.mkdir(parents=True, exist_ok=True)
    elif source.is_dir():
        shutil.copytree(source, target, symlinks=True, dirs_exist_ok=True)
    else:
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy2(source, target)
