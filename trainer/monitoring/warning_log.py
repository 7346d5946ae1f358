"""Keep a run's warnings, and the error that ends it, in warnings.json for the report."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

from config.errors import RunError, UserError
from config.log import log
from config.secrets import redacted
from trainer.storage.atomic import write_atomically
from trainer.storage.run_folder import WARNINGS, RunFolder
from trainer.storage.upgrade import read_record, record_text

FIRST_KEPT, LAST_KEPT = 100, 100
LONGEST_TEXT = 5000


def read_warnings(run_folder: Path) -> list[dict[str, Any]]:
    """Return a run's stored warnings, or none if the file is missing or damaged."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return read_record("warnings", run_folder / WARNINGS)["warnings"]
    return []


class WarningLog(logging.Handler):
    """A logging handler that records warnings while its context is open.

    Many warnings come before the run has a folder, so they are held in memory until `write_to`
    names one.
    """

    def __init__(self, notes: Iterable[str]) -> None:
        super().__init__(logging.WARNING)
        self._folder: RunFolder | None = None
        self._entries: list[dict[str, Any]] = []
        for note in notes:
            self._add(f"note: {note}")

    def __enter__(self) -> Self:
        log.addHandler(self)
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        log.removeHandler(self)
        if isinstance(error, Exception):
            self._add(f"error: {error if isinstance(error, RunError | UserError) else repr(error)}")
        self._write()  # The disk may have been full at the last warning.

    def write_to(self, folder: RunFolder, is_continued: bool) -> None:
        """Start writing to the run folder.

        A resumed run keeps the warnings that are there already.
        """
        pending = self._entries
        self._entries = read_warnings(folder.path) if is_continued else []
        self._folder = folder
        for entry in pending:
            self._add(entry["text"])
        self._write()

    def emit(self, record: logging.LogRecord) -> None:
        self._add(record.getMessage())

    def _add(self, text: str) -> None:
        text = redacted(text)[:LONGEST_TEXT]
        if all(entry["text"] != text for entry in self._entries):
            self._entries.append(
                {"after_step": self._folder.logged_step if self._folder else 0, "text": text}
            )
            del self._entries[FIRST_KEPT:-LAST_KEPT]
            self._write()

    def _write(self) -> None:
        if self._folder:
            with suppress(OSError):  # The warning may be that the disk is full.
                text = record_text("warnings", {"warnings": self._entries})
                write_atomically(self._folder.path / WARNINGS, text)
