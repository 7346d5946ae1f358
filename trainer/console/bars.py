"""Progress bars that show the time left. Without a terminal, nothing is drawn."""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any

from rich import progress
from rich.console import Console
from rich.file_proxy import FileProxy

Bar = Callable[[float], None]
"""A function that moves a progress bar to the given fraction of its work."""
_last_duration_s: dict[str, float] = {}
_are_hidden = threading.Event()
# It keeps a logger's thread from printing while the streams are swapped.
_drawing = threading.RLock()


def is_terminal() -> bool:
    """Return whether bars can be drawn.

    Both streams must be terminals, or `| tee` would write into the bars.
    """
    can_draw = os.environ.get("TERM") not in ("dumb", "unknown") and not _are_hidden.is_set()
    return can_draw and sys.stdout.isatty() and sys.stderr.isatty()


def hide_bars() -> None:
    """Remove the bars, and draw none for the rest of the run."""
    if is_terminal():
        _display().stop()
        sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    _are_hidden.set()


def no_bar(fraction: float) -> None:
    """Ignore progress, where there is no bar to show it."""


@contextmanager
def bar(name: str, fraction: float = 0, recurs: bool = False) -> Iterator[Bar]:
    """Show a progress bar below the open ones, from `fraction`, and yield what moves it.

    Work that `recurs` is expected to take as long as it did last time, since responses finish too
    unevenly to estimate the time from their count.
    """
    if not is_terminal():
        yield no_bar
        return
    display, start = _display(), time.monotonic()
    task = display.add_task(
        name, total=1, expected_s=_last_duration_s.get(name, 0) if recurs else 0
    )
    display.advance(task, fraction)  # The speed is measured from here.
    with _drawing:
        streams = sys.stdout, sys.stderr
        sys.stdout, sys.stderr = _above_the_bars("stdout"), _above_the_bars("stderr")
        display.start()
    try:
        yield lambda done: display.update(task, completed=min(done, 1))
    finally:
        _last_duration_s[name] = time.monotonic() - start
        with _drawing:
            display.remove_task(task)
            if not display.tasks:
                display.stop()
            if not _are_hidden.is_set():
                sys.stdout, sys.stderr = streams


def print_line(line: str, to_stderr: bool = False) -> None:
    """Print a line above the bars, from any thread."""
    with _drawing:
        # With its line break it is one write, which another thread's output cannot split.
        print(f"{line}\n", end="", file=sys.stderr if to_stderr else sys.stdout, flush=True)


class _Console(Console):
    """A console for one thread at a time, since rich erases bars and writes in separate steps."""

    def print(self, *objects: Any, **options: Any) -> None:
        # This is the lock that the live display holds while it refreshes, so there is only one
        # order of locks.
        with _display().live._lock:
            super().print(*objects, **options)


class _TimeLeft(progress.ProgressColumn):
    """A column with the time left: by the last duration until that has passed, then by speed."""

    def render(self, task: progress.Task) -> str:
        expected = task.fields["expected_s"] - (task.elapsed or 0)
        seconds = expected if expected > 0 else task.time_remaining
        return "" if seconds is None else f"{timedelta(seconds=math.ceil(seconds))} left"


@cache
def _above_the_bars(stream: str) -> Any:
    """Return a proxy of stdout or stderr that prints above the bars.

    Unlike rich's own proxy it is never freed: Python crashes if a stream is freed while another
    thread prints to it.
    """
    return FileProxy(_display().console, getattr(sys, stream))


@cache
def _display() -> progress.Progress:
    return progress.Progress(
        progress.TextColumn("{task.description:18}"),
        progress.BarColumn(30),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        _TimeLeft(),
        # Everything printed while a bar is shown goes through this console, and must stay
        # unchanged.
        console=_Console(
            file=sys.stderr, markup=False, emoji=False, highlight=False, soft_wrap=True
        ),
        speed_estimate_period=math.inf,
        refresh_per_second=4,
        transient=True,
        redirect_stdout=False,
        redirect_stderr=False,
    )
