"""Collect the metrics and timings of one step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Meter(dict[str, float]):
    """A dict of one step's metrics that can also time phases."""

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        """Add the duration of the `with` block to `timing_s/<phase>`."""
        start = time.perf_counter()
        yield
        name = f"timing_s/{phase}"
        self[name] = self.get(name, 0) + (time.perf_counter() - start)

    def plain(self) -> dict[str, float]:
        """Return the metrics as Python numbers, since JSON cannot hold NumPy's types."""
        return {
            name: value.item() if hasattr(value, "item") else value for name, value in self.items()
        }
