"""Build the rows of tasks that another library gives by name, and keep their splits apart."""

import hashlib
import json
from collections.abc import Iterable, Iterator
from functools import cached_property
from typing import Any, NamedTuple

from config.errors import UserError
from config.schema import Config
from config.schema.library_tasks import VERIFIERS, LibraryTasks
from rollout.environments.verifiers.handle import TASK_FIELD, list_tasks
from trainer.data.gym_tasks import MOST_TEST_ROWS, held_out_count, repeatable_gym_rows
from trainer.data.rows import LocatedRow, Row

# With fewer, the prompt is an instruction that all tasks share, as the rules of a game are.
FEWEST_PROMPTS = 10


class _Task(NamedTuple):
    row: Row
    prompt: str
    content: str
    """All that tells it from another task."""


Splits = dict[str, list[_Task]]


class LibraryRows:
    """The rows of a run's entries such as `verifiers:my-tasks`. Each library is asked once."""

    def __init__(self, config: Config, others: Iterable[Config] = ()) -> None:
        """`others` are the run's other environments, whose validation tasks are held out too."""
        self._config = config
        self._others = list(map(LibraryRows, others))
        self._gym_splits: dict[str, Splits] = {}

    def rows(self, entry: str, key: str) -> Iterator[LocatedRow]:
        """Yield the rows of an entry of the config `key`."""
        if key == "data.val_files":
            tasks = self._tasks(entry, "test")
        else:
            tasks = self._without_held_out(self._tasks(entry, "train"), entry)
        for number, task in enumerate(tasks, start=1):
            yield f"{entry}, row {number}", self._with_columns(task.row)

    def _with_columns(self, row: Row) -> Row:
        """Return a row with its columns where the run reads them, which its files may decide."""
        data = self._config.data
        names = {"prompt": data.prompt_key, "data_source": data.reward_fn_key}
        row = {names.get(name, name): value for name, value in row.items()}
        if data.answer_key:
            row[data.answer_key] = row.get("reward_model", {}).get("ground_truth")
        return row

    def _tasks(self, entry: str, default_split: str) -> list[_Task]:
        named = LibraryTasks.of(entry)
        assert named
        splits = self._verifiers if named.library == VERIFIERS else self._gym(named.name)
        if named.split == "all":
            return [*splits["train"], *splits["test"]]
        return splits[named.split or default_split]

    def _without_held_out(self, tasks: list[_Task], entry: str) -> list[_Task]:
        """Drop the tasks that validation has too. Two seeds of a generator may share most."""
        library = entry.partition(":")[0]
        held_out = [
            task
            for owner in (self, *self._others)
            for other in owner._config.data.val_files
            if other.startswith(f"{library}:")
            for task in owner._tasks(other, "test")
        ]
        field = _identifying_field([*tasks, *held_out])
        taken = {getattr(task, field) for task in held_out}
        if kept := [task for task in tasks if getattr(task, field) not in taken]:
            return kept
        raise UserError(
            f"data.train_files: {entry} has no task that is not held out for validation. Give it "
            "more tasks, or validate on others."
        )

    def _gym(self, name: str) -> Splits:
        if name not in self._gym_splits:
            data, reward = self._config.data, self._config.reward
            rows = repeatable_gym_rows(name, data.generated_rows, reward.startup_timeout_s)
            self._gym_splits[name] = {split: list(map(_gym_task, rows[split])) for split in rows}
        return self._gym_splits[name]

    @property
    def _verifiers(self) -> Splits:
        if isinstance(splits := self._listed, UserError):
            raise splits
        return splits

    @cached_property
    def _listed(self) -> Splits | UserError:
        """An error is kept too, since asking again takes seconds."""
        config, agent = self._config, self._config.rollout.agent
        listings: list[tuple[dict[str, Any], int]] = [({}, config.data.generated_rows)]
        if agent.verifiers.val_taskset:
            listings.append((agent.verifiers.val_taskset, MOST_TEST_ROWS))
        try:
            records = list_tasks(agent, listings, config.reward.startup_timeout_s)
        except UserError as error:
            return error
        source = f"{VERIFIERS}/{agent.verifiers.short_name}"
        tasks, *validation = (_verifiers_tasks(source, listing) for listing in records)
        return {"train": tasks, "test": validation[0]} if validation else _divided(tasks)


def _gym_task(row: Row) -> _Task:
    question = json.dumps(row["prompt"])
    return _Task(row, question, question)


def _verifiers_tasks(source: str, records: list[dict[str, Any]]) -> list[_Task]:
    tasks = []
    for record in records:
        messages, data = record["messages"], record["data"]
        content = json.dumps(data | {"idx": None})  # Two copies of a task differ in that.
        extra_info = {"index": data["idx"], TASK_FIELD: json.dumps(data)}
        row = {"data_source": source, "prompt": messages, "extra_info": extra_info}
        tasks.append(_Task(row, json.dumps(messages), content))
    return tasks


def _identifying_field(tasks: list[_Task]) -> str:
    """Return the field that two tasks must not share if only one of them is held out."""
    return "prompt" if len({task.prompt for task in tasks}) >= FEWEST_PROMPTS else "content"


def _divided(tasks: list[_Task]) -> Splits:
    """Hold tasks out by their digests, since a taskset may be sorted by topic or difficulty."""
    field = _identifying_field(tasks)
    identities = {getattr(task, field) for task in tasks}
    order = sorted(identities, key=lambda text: hashlib.sha256(text.encode()).digest())
    held_out = set(order[: held_out_count(len(order))])
    distinct = {task.content: task for task in tasks}.values()
    return {
        "train": [task for task in tasks if getattr(task, field) not in held_out],
        "test": [task for task in distinct if getattr(task, field) in held_out],
    }
