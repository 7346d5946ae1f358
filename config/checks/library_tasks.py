"""Find what cannot work together with tasks that another library gives by name."""

from collections.abc import Iterator

from config.schema import ROLLOUT, Config
from config.schema.library_tasks import LibraryTasks, verifiers_name


def conflicts(config: Config) -> Iterator[str]:
    data, settings = config.data, config.rollout.agent.verifiers
    entries = [*data.train_files, *data.val_files]
    named = {entry: tasks for entry in entries if (tasks := LibraryTasks.of(entry))}
    for entry, tasks in named.items():
        if not tasks.name:
            yield f"{entry} names no tasks. Write their name after the colon."
        elif config.supervised:
            yield f"{entry} has prompts and a scorer, but no responses to learn. Use it in RL."
        elif data.custom_cls.path:
            yield f"data.custom_cls reads files, and {entry} is none. Remove one of them."
    if not settings.name:
        return
    if others := [entry for entry in entries if verifiers_name(entry) != settings.name]:
        yield (
            f"verifiers:{settings.name} plays only its own tasks, and not those of {others[0]}. "
            "Give each an entry of its own under `environments`."
        )
    yield from _other_agents(config)
    if "task" in settings.val_taskset:
        key = f"{ROLLOUT}.agent.verifiers"
        yield (
            f"{key}.val_taskset only chooses tasks, and validation plays them as training does. "
            f"Move its task to {key}.env.taskset."
        )


def _other_agents(config: Config) -> Iterator[str]:
    agent = config.rollout.agent
    entry = f"verifiers:{agent.verifiers.name}"
    for name in ("command", "path", "openenv_url"):
        if getattr(agent, name):
            yield f"{entry} plays its own episodes. Remove {ROLLOUT}.agent.{name}."
    if config.rollout.has_tools:
        yield f"{entry} brings its own tools. Remove those of {ROLLOUT}.multi_turn."
