"""Progress bars with the time left. Without a terminal, nothing is drawn."""

import math
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

Bar = Callable[[float], None]
"""Takes the share of the work that is done."""


def is_terminal() -> bool:
    """Both streams must be, or a pipe such as `| tee` would write into the bars."""
    return sys.stdout.isatty() and sys.stderr.isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def no_bar(share: float) -> None:
    pass


@contextmanager
def bar(name: str, share: float = 0) -> Iterator[Bar]:
    """It stands below those that are open already, and goes when its work is over."""
    if not is_terminal():
        yield no_bar
        return
    display = _display()
    task = display.add_task(name, total=1, completed=share)
    display.advance(task, 0)  # The pace counts from now.
    display.start()
    try:
        yield lambda done: display.update(task, completed=min(done, 1))
    finally:
        display.remove_task(task)
        if not display.tasks:
            display.stop()


@cache
def _display() -> Any:
    from rich import progress
    from rich.console import Console
    from rich.table import Column

    return progress.Progress(
        progress.TextColumn("{task.description}", table_column=Column(min_width=18)),
        progress.BarColumn(30),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("left"),
        # All that is printed meanwhile passes this console, and must stay as it is.
        console=Console(stderr=True, markup=False, emoji=False, highlight=False, soft_wrap=True),
        speed_estimate_period=math.inf,
        refresh_per_second=4,
        transient=True,
    )
