"""A record of what the first worker was asked to do, which outlasts its failure."""

import functools
import json
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from workers.colocated import ColocatedWorker

FILE = "journal.jsonl"
METHODS = (
    "connect",
    "start_engine",
    "load_models",
    "sync_weights",
    "generate",
    "update_actor",
    "finish_checkpoint",
    "load_checkpoint",
)


class Entry(NamedTuple):
    """A call. Until it has returned, it has no seconds."""

    method: str
    seconds: float | None = None
    facts: dict[str, Any] = {}  # noqa: RUF012


def with_journal(worker_class: type[ColocatedWorker], folder: Path) -> type[ColocatedWorker]:
    def write(worker: ColocatedWorker, entry: Entry) -> None:
        if worker.rank == 0:
            with (folder / FILE).open("a") as journal:
                print(json.dumps(entry), file=journal)

    def recorded(name: str) -> Callable[..., Any]:
        @functools.wraps(getattr(worker_class, name))
        def call(worker: ColocatedWorker, *arguments: Any) -> Any:
            write(worker, Entry(name))
            start, result = time.monotonic(), getattr(worker_class, name)(worker, *arguments)
            write(worker, Entry(name, time.monotonic() - start, _facts(worker, name, arguments, result)))
            return result

        return call

    return type(worker_class.__name__, (worker_class,), {name: recorded(name) for name in METHODS})


def read_journal(folder: Path) -> list[Entry]:
    file = folder / FILE
    return [Entry(*json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []


def _facts(worker: ColocatedWorker, method: str, arguments: tuple[Any, ...], result: Any) -> dict[str, Any]:
    if method == "connect":
        return {"precision": result, "device": worker.device.name}
    if method == "start_engine":
        return {"engine": arguments[0], "freed": worker.memory.freed_by_sleep}
    if method == "load_models":
        return {"kernel": result["actor"].kernel}
    if method == "update_actor":
        return {"compiled": worker.device.compiler.variants > 0}
    return {"is_whole": result} if method == "finish_checkpoint" else {}
