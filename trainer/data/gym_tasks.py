"""Build rows from the generators of the library reasoning-gym."""

import json
import os
import random
from collections.abc import Iterator
from typing import Any

import yaml

from config.errors import UserError, first_line, suggestion
from config.schema.library_tasks import GYM
from reward.scorers.gym_tasks import SOURCE_PREFIX, compute_score
from tandem_internal.channel import Channel
from tandem_internal.child import Child
from tandem_internal.json_values import to_json_value
from trainer.data.examples import verl_row
from trainer.data.rows import Row

INSTRUCTION = "Give your final answer between <answer> and </answer>."
TEST_FRACTION, MOST_TEST_ROWS = 0.1, 200


def gym_rows(tasks: list[str], size: int, label: str = "--task ") -> dict[str, list[Row]]:
    """Return up to `size` distinct questions of each task, by split.

    A task is `name` or `name:{option: value}`. Errors write it after the `label`.
    """
    if not tasks or size < 2:
        raise UserError(
            "reasoning-gym needs a --task, such as `--task leg_counting`, and a --size of 2 or "
            "more."
        )
    splits: dict[str, list[Row]] = {"train": [], "test": []}
    # A repeated question could end up in both splits. Two seeds of one task share nearly all.
    questions: set[str] = set()
    for task in tasks:
        rows = list(_rows_of(task, size, questions, label))
        held_out = held_out_count(len(rows))
        splits["test"] += rows[:held_out]
        splits["train"] += rows[held_out:]
    random.Random(0).shuffle(splits["train"])
    return splits


def repeatable_gym_rows(task: str, size: int, timeout_s: float) -> dict[str, list[Row]]:
    """Return one task's `gym_rows`, the same at every launch.

    Some generators depend on the order of a set, which only a new process can fix.
    """
    variables = {**os.environ, "PYTHONHASHSEED": "0"}
    child = Child(__name__, variables, is_trusted=True, timeout_s=timeout_s)
    try:
        child.channel.send((task, size))
        answer = child.channel.receive()
    except TimeoutError:
        answer = (
            f"{GYM}:{task}: {size:,} questions take over {timeout_s:g} s. Lower "
            "data.generated_rows, raise reward.startup_timeout_s, or use `tandem prepare`."
        )
    except ConnectionError:
        answer = (
            f"{GYM}:{task}: its generator ended with {child.kill(wait_s=1)}. Check its options."
        )
    finally:
        child.kill()
    if isinstance(answer, str):
        raise UserError(answer)
    return answer


def serve(channel: Channel) -> None:
    """Answer `repeatable_gym_rows` with the rows, or with why there are none."""
    task, size = channel.receive()
    random.seed(0)  # Some generators draw without their own seed.
    try:
        channel.send(gym_rows([task], size, label=f"{GYM}:"))
    except UserError as error:
        channel.send(str(error))


def held_out_count(tasks: int) -> int:
    return min(MOST_TEST_ROWS, max(1, int(TEST_FRACTION * tasks)))


def _rows_of(task: str, size: int, questions: set[str], label: str) -> Iterator[Row]:
    """Yield the rows whose question is not among `questions`, and add it there."""
    name, _, written_options = task.partition(":")
    options, generator = _generator(name, written_options, size, label)
    source, is_scored = SOURCE_PREFIX + name, False
    for index, entry in enumerate(generator):
        if entry["question"] in questions:
            continue
        questions.add(entry["question"])
        truth = json.dumps({"task": name, "options": options, "entry": to_json_value(entry)})
        if entry["answer"] is not None and not is_scored:
            stored = compute_score(f"<answer>{entry['answer']}</answer>", truth)["score"]
            if stored != generator.score_answer(entry["answer"], entry):
                raise UserError(
                    f"{label}{name}: its scorer does not work on a question that was stored. "
                    "Choose another."
                )
            is_scored = True
        yield verl_row(source, f"{entry['question'].rstrip()}\n\n{INSTRUCTION}", truth, index=index)


def _generator(
    name: str, written_options: str, size: int, label: str
) -> tuple[dict[str, Any], Any]:
    try:
        from reasoning_gym.factory import DATASETS, create_dataset
    except ImportError:
        raise UserError(
            "These tasks come from the library reasoning-gym. Install the extra `reasoning-gym`."
        ) from None
    if name not in DATASETS.keys() - {"composite"}:
        raise UserError(
            f"{label}{name}: there is no such task.{suggestion(name, DATASETS)} The gallery of "
            "reasoning-gym lists them."
        )
    try:
        options = {"seed": 0} | (yaml.safe_load(written_options) or {})
        return options, create_dataset(name, **options | {"size": size})
    except Exception as error:  # Each task checks its options in its own way.
        raise UserError(
            f"{label}{name}: {first_line(error)}. Give its options as in '{name}:{{seed: 1}}'."
        ) from None
