"""Write the records of episodes to JSON Lines files."""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from config.errors import TemporaryError, first_line
from config.log import warn_once
from trainer.monitoring.episodes.fields import Record
from trainer.storage.atomic import replacing


def dump(rows: Iterable[Record], folder: str, step: int) -> None:
    """Write records to `<folder>/<step>.jsonl`, whole or not at all.

    A failure only logs a warning.
    """
    file = Path(folder).expanduser() / f"{step}.jsonl"
    with writing(str(file)), replacing(file) as partial:
        write_lines(rows, partial, "w")


@contextmanager
def writing(what: str) -> Iterator[None]:
    """Turn a failure to make or write a record into a warning, given once for each `what`."""
    try:
        yield
    except TemporaryError:  # A stop signal raises this wherever the run is.
        raise
    except Exception as error:  # No record is worth a run, whatever has failed in making it.
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {first_line(error)}"
        warn_once(what, "warning: %s cannot be written (%s). Training goes on.", what, cause)


def write_lines(rows: Iterable[Record], file: Path, mode: str) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    with file.open(mode, encoding="utf-8", errors="backslashreplace") as lines:
        lines.writelines(json.dumps(finite(row), ensure_ascii=False) + "\n" for row in rows)


def finite(record: Record) -> Record:
    """Return a record with None for each NaN or infinity, which JSON lacks."""
    # The segments are most of a record, and have no such value.
    others = json.dumps({name: record[name] for name in record if name != "segments"})
    return record | json.loads(others, parse_constant=lambda _: None)
