"""Check that every task can run in a workspace, and try some of them without a model."""

import asyncio
import glob
import re
import shlex
from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from config.errors import UserError, raise_problems
from config.findings import Finding
from config.schema import Config
from rollout.chat.interface import AgentFailedError
from rollout.environments.agents.handles import Launcher
from rollout.environments.workspaces.choice import Choice, Chooser
from rollout.environments.workspaces.harbor import SOURCE, task_folder
from rollout.environments.workspaces.task import KEY
from rollout.environments.workspaces.workspace import (
    Workspace,
    Workspaces,
    task_text,
    verifier_secrets,
)
from trainer.data.examples import Example
from trainer.data.prompts import PromptSet

CHECK = "workspace"
PROBLEMS_SHOWN = 5
FIRST_PROGRAM = re.compile(r"\s*(?:(?!PATH=)\w+=[^\s\"'$]*\s+)*([\w./+-]+)(?:\s|$)")


def workspace_findings(config: Config, *splits: PromptSet) -> Iterator[Finding]:
    agent = config.rollout.agent
    with (
        closing(Launcher(agent, "", config.reward.startup_timeout_s)) as launcher,
        closing(Workspaces(agent, launcher)) as workspaces,
    ):
        examples = _distinct_tasks(splits)
        choices = _choices(workspaces.chooser, examples)
        raise_problems(_row_problems(config, workspaces.chooser, examples, choices))
        yield from _runtime_findings(choices)
        count = agent.workspace.checked_tasks
        count = len(examples) if count < 0 else min(count, len(examples))
        tried = [examples[number * len(examples) // count] for number in range(count)]
        yield from asyncio.run(_trial_findings(workspaces, tried, len(examples)))


def _distinct_tasks(splits: tuple[PromptSet, ...]) -> list[Example]:
    """Return a row of each Harbor task, and the first of each split's other rows."""
    examples: dict[object, Example] = {}
    for split, rows in enumerate(splits):
        for row in range(len(rows) if SOURCE in rows.store.sources else min(1, len(rows))):
            example = rows[row]
            examples.setdefault(task_folder(example.extra_info) or split, example)
    return list(examples.values())


def _choices(chooser: Chooser, examples: list[Example]) -> list[Choice]:
    choices, problems = [], []
    for example in examples:
        try:
            task_text(example.messages)
            choices.append(chooser.choose(task_folder(example.extra_info)))
        except AgentFailedError as error:
            problems.append(f"{example.location}: {error}")
        except UserError as error:
            problems += error.problems
    problems = list(dict.fromkeys(problems))
    if (rest := len(problems) - PROBLEMS_SHOWN) > 0:
        problems[PROBLEMS_SHOWN:] = [f"The tasks have {rest:,} more problem(s)."]
    raise_problems(problems)
    return choices


def _row_problems(
    config: Config, chooser: Chooser, examples: list[Example], choices: list[Choice]
) -> Iterator[str]:
    workspace = config.rollout.agent.workspace
    has_teacher = config.distillation.replaces_rewards
    if all(choice.task.folder for choice in choices):
        for name in ("files", "tests", "verifier"):
            if getattr(workspace, name):
                yield f"Harbor's tasks bring their own files and verifier. Remove {KEY}.{name}."
    asked = [verifier_secrets(choice.task) for choice in choices]
    for name in config.rollout.agent.pass_env:
        if len({name in own for own in asked}) > 1:
            yield (
                f"Only some tasks' verifiers ask for {name}, so the agent would get it in the "
                "others. Give those that ask for it an environment of their own, with its pass_env."
            )
    readable = {
        folder
        for runtime, task, _ in choices
        for folder in (*chooser.readable(runtime), *(source for source, _ in task.copies))
    }
    for file in _data_paths(config):
        for folder in readable.intersection([file, *file.parents]):
            yield f"The agent could read the data in {file}, since it gets {folder}. Move it."
    for example, (_, task, _) in zip(examples, choices, strict=True):
        has_reward = config.reward.is_custom or config.reward.judge.is_on
        has_score = example.style != "none" or has_reward or has_teacher
        if not (task.verifier.command or has_score):
            yield f"Nothing scores {example.location}. Set {KEY}.verifier."


def _data_paths(config: Config) -> list[Path]:
    """Return the local data of all the run's environments."""
    patterns = {*config.data.train_files, *config.data.val_files}
    patterns.update(pattern for _, listed in config.membership.files for pattern in listed)
    found = (glob.glob(str(Path(one).expanduser()), recursive=True) for one in patterns)  # noqa: PTH207
    return sorted(Path(name).resolve() for names in found for name in names)


def _runtime_findings(choices: list[Choice]) -> Iterator[Finding]:
    names = Counter(choice.runtime.name for choice in choices)
    if "host" in names:
        yield Finding(
            CHECK,
            "warn",
            "On the bare host, the model has a shell with your permissions. It can read the tests "
            "and the data, and change its reward. Install bubblewrap to prevent that.",
        )
        return
    yield Finding(CHECK, "pass", f"Workspaces run in {' and '.join(names)}.")
    if any(choice.task.agent.has_network for choice in choices):
        yield Finding(
            CHECK,
            "warn",
            "The agent shares this node's network, so the model can reach the node's own ports, "
            f"which include Ray's. Unless the tasks need that, set {KEY}.network=false.",
        )


async def _trial_findings(
    workspaces: Workspaces, examples: list[Example], total: int
) -> list[Finding]:
    """Try the tasks in turn, up to the first that fails."""
    solved = 0
    for example in examples:
        try:
            async with workspaces.opened(example._asdict()) as workspace:
                await _try(workspace, workspaces.config.command or "")
                solved += bool(workspace.task.solution)
        except (AgentFailedError, OSError) as error:
            cause = str(error).rpartition("\n")[2]
            return [Finding(CHECK, "fail", f"{example.location}: {cause:.1000}")]
    text = f"{len(examples):,} task(s) were tried, and {solved:,} of them with their own solution."
    if len(examples) < total:
        text += f" To try all {total:,}, set {KEY}.checked_tasks=-1."
    return [Finding(CHECK, "pass", text)]


async def _try(workspace: Workspace, command: str) -> None:
    """Raise unless the agent's program is there, and the verifier pays for any solution."""
    await workspace.set_up()
    program = match[1] if (match := FIRST_PROGRAM.match(command)) else "true"
    ending = await workspace.run_agent(f"command -v {shlex.quote(program)}")
    if not ending.printed:
        raise AgentFailedError(ending.described("The agent's step could not be started."))
    if ending.failure:
        raise AgentFailedError(
            f"The workspace has no program {program}. Add it to the image, or name its folder or "
            f"virtual environment in {KEY}.mounts."
        )
    if not workspace.task.verifier.command:
        return
    solution = await workspace.run_solution() if workspace.task.solution else None
    reward = await workspace.verify()
    score = reward["score"] if isinstance(reward, dict) else reward
    if solution and score <= 0:
        raise AgentFailedError(
            solution.described(
                f"The task's own solution scores {score:g}. The verifier sees the agent's changes "
                f"only in {', '.join(workspace.task.kept)}, and none of its processes. Name "
                f"further folders in {KEY}.keep, or remove the task."
            )
        )
