"""Read and write a JSON Lines file with the metrics of one step on each line."""

import json
import math
import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from trainer.storage.run_folder import step_of


class MetricsFile:
    """A writer that keeps the steps which it cannot write, as on a full disk, until it can."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._unwritten: dict[int, dict[str, float]] = {}

    def append(self, step: int, metrics: dict[str, float]) -> None:
        self._unwritten[step] = metrics
        self.flush()

    def flush(self) -> None:
        for step in list(self._unwritten):
            append_line(self.path, step, self._unwritten[step])
            del self._unwritten[step]

    def rewind(self, last: int) -> None:
        """Drop the steps after `last`."""
        self._unwritten = {
            step: metrics for step, metrics in self._unwritten.items() if step <= last
        }
        if self.path.is_file():
            lines = self.path.read_bytes().splitlines(keepends=True)
            while lines and step_of(lines[-1].decode(errors="replace")) > last:
                lines.pop()
            os.truncate(self.path, sum(map(len, lines)))
        self.flush()


def append_line(file: Path, step: int, metrics: dict[str, float]) -> None:
    """Append a step's metrics, with null for values that are not finite.

    A failure leaves no part of the line.
    """
    data = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    line = json.dumps({"step": step, "data": data}).encode() + b"\n"
    # Without a buffer, closing the file cannot write what a failure has just cut off.
    with file.open("ab+", buffering=0) as lines:
        size = os.fstat(lines.fileno()).st_size
        # A crash has cut the last line short.
        if size and os.pread(lines.fileno(), 1, size - 1) != b"\n":
            line = b"\n" + line
        try:
            while line:
                line = line[lines.write(line) :]
        except OSError:
            lines.truncate(size)
            raise


def read_steps(file: Path) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield each step with those of its metrics that are numbers."""
    return parse_steps(file.read_bytes().splitlines() if file.is_file() else ())


def parse_steps(lines: Iterable[bytes]) -> Iterator[tuple[int, dict[str, float]]]:
    """Yield the step and the numbers of each line that is whole."""
    for line in lines:
        with suppress(ValueError, KeyError, TypeError, AttributeError):
            logged = json.loads(line)
            numbers = {
                name: value
                for name, value in logged["data"].items()
                if isinstance(value, int | float)
            }
            yield int(logged["step"]), numbers
