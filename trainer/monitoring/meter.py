"""A step's metrics, with a stopwatch."""

import time
from collections.abc import Iterator
from contextlib import contextmanager


class Meter(dict[str, float]):
    @contextmanager
    def time(self, phase: str) -> Iterator[None]:
        start = time.perf_counter()
        yield
        self.add(f"timing_s/{phase}", time.perf_counter() - start)

    def add(self, name: str, amount: float) -> None:
        self[name] = self.get(name, 0) + amount

    def plain(self) -> dict[str, float]:
        """Without NumPy's types, which JSON cannot hold."""
        return {name: value.item() if hasattr(value, "item") else value for name, value in self.items()}
