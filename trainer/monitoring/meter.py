"""Collect the metrics and timings of one step."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Meter(dict[str, float]):
    """A dict of one step's metrics that can also time phases and accumulate values."""

    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        """Add the duration of the `with` block to `timing_s/<phase>`."""
        start = time.perf_counter()
        yield
        self.add(f"timing_s/{phase}", time.perf_counter() - start)

    def add(self, name: str, amount: float) -> None:
        self[name] = self.get(name, 0) + amount

    def plain(self) -> dict[str, float]:
        """Return the metrics as Python numbers, since JSON cannot hold NumPy's types."""
        return {
            name: value.item() if hasattr(value, "item") else value for name, value in self.items()
        }
