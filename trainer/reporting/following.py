"""Keep a report's contents up to date while its runs go on, resume or go back."""

import os
import time
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from config.errors import UserError
from trainer.monitoring.comparison.compare import Comparison
from trainer.monitoring.history import History, Series
from trainer.monitoring.metrics_file import parse_steps
from trainer.reporting.contents import Contents


class MetricsTail:
    """The metrics of a file that grows, of which each call reads only the new lines."""

    _metrics: dict[str, Series]
    _end: int
    _last_line: bytes

    def __init__(self) -> None:
        self._forget()

    def read(self, file: Path) -> dict[str, Series]:
        if not file.is_file():
            self._forget()
            return {}
        with file.open("rb") as lines:
            # A run that has gone back may already have written past its old end. Its lines differ
            # from the old ones, at least in their timings.
            lines.seek(self._end - len(self._last_line))
            if lines.read(len(self._last_line)) != self._last_line:
                self._forget()
                lines.seek(0)
            whole_lines = [line for line in lines if line.endswith(b"\n")]
        for step, values in parse_steps(whole_lines):
            for name, value in values.items():
                self._metrics[name][step] = value
        if whole_lines:
            self._end += sum(map(len, whole_lines))
            self._last_line = whole_lines[-1]
        return dict(self._metrics)

    def _forget(self) -> None:
        self._metrics = defaultdict(dict)
        self._end, self._last_line = 0, b""


class Follower:
    """The contents of the report of some folders, which are read again when they change."""

    def __init__(self, folders: list[Path]) -> None:
        self._folders = folders
        self._tails: dict[Path, MetricsTail] = defaultdict(MetricsTail)
        self._seen = self._marks()
        self.contents = self._read()
        self.problem = ""
        """Why `contents` is older than the folders, if it is."""

    def latest(self) -> Contents:
        # The marks are taken first, so that a change during the read is seen next time.
        marks = self._marks()
        if marks != self._seen or self.problem:
            try:
                self.contents, self.problem = self._read(), ""
            except UserError as error:  # A run that goes back has no run.json for a moment.
                self.problem = str(error)
            self._seen = marks
        return self.contents

    def _read(self) -> Contents:
        return Contents(Comparison.of(self._folders, self._history), str(time.time_ns()))

    def _history(self, folder: Path) -> History:
        return History.of(folder, self._tails[folder].read)

    def _marks(self) -> set[tuple[str, int, int]]:
        """Return the size and time of each entry of the folders, which a new step changes."""
        marks = set()
        for folder in {*self._folders, *self._tails}:
            with suppress(OSError), os.scandir(folder) as entries:
                for entry in entries:
                    status = entry.stat(follow_symlinks=False)
                    marks.add((entry.path, status.st_size, status.st_mtime_ns))
        return marks
