"""A log of the calls to the worker of rank 0 during a rehearsal.

It is a file, so it survives a crash.
"""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from config.schema import ACTOR_ROLE
from workers.colocated import ColocatedWorker

JOURNAL_FILE = "journal.jsonl"
STAGES = {
    "connect": "devices",
    "start_engine": "engine start",
    "load_models": "models",
    "sync_weights": "weight sync",
    "generate": "generation",
    "forward_backward": "update",
    "finish_checkpoint": "save",
    "load_checkpoint": "resume",
}
"""The worker methods that are recorded, each with the name of its stage in the outcome table."""


class Entry(NamedTuple):
    """One line of the journal.

    A call writes one without `seconds` when it starts, and a full one when it returns.
    """

    method: str
    seconds: float | None = None
    details: dict[str, Any] = {}  # noqa: RUF012
    """What the outcome table reports about the call, such as the precision or the attention
    kernel."""


def with_journal(worker_class: type[ColocatedWorker], folder: Path) -> type[ColocatedWorker]:
    """Return a subclass of the worker class that records its main calls in `folder`."""

    def write(worker: ColocatedWorker, entry: Entry) -> None:
        if worker.rank == 0:
            with (folder / JOURNAL_FILE).open("a") as journal:
                print(json.dumps(entry), file=journal)

    def recorded(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(worker_class, name))
        def call(worker: ColocatedWorker, *arguments: Any) -> Any:
            write(worker, Entry(name))
            start = time.monotonic()
            result = getattr(worker_class, name)(worker, *arguments)
            seconds = time.monotonic() - start
            write(worker, Entry(name, seconds, _details(worker, name, arguments, result)))
            return result

        return call

    return type(worker_class.__name__, (worker_class,), {name: recorded(name) for name in STAGES})


def read_journal(folder: Path) -> list[Entry]:
    """Return the entries of the journal in `folder`.

    There are none if no worker was ever called.
    """
    file = folder / JOURNAL_FILE
    lines = file.read_text().splitlines() if file.exists() else []
    return [Entry(*json.loads(line)) for line in lines]


def _details(
    worker: ColocatedWorker, method: str, arguments: tuple[Any, ...], result: Any
) -> dict[str, Any]:
    if method == "connect":
        return {"precision": result, "device": worker.device.name}
    if method == "start_engine":
        return {"engine": arguments[0].name, "freed": worker.offload.freed_by_sleep}
    if method == "load_models":
        return {"kernel": result[ACTOR_ROLE].kernel}
    if method == "forward_backward":
        return {"compiled": worker.device.compiler.variants > 0}
    return {"is_complete": result} if method == "finish_checkpoint" else {}
