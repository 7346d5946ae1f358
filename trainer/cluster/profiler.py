"""Trace chosen steps on the workers with torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from config.log import log
from config.schema import Config
from single_controller.base.group import WorkerGroup


class Profiler:
    """A switch for the workers' profiler, which is on in the steps of `global_profiler.steps`."""

    def __init__(self, config: Config, group: WorkerGroup, folder: Path) -> None:
        self._group = group
        self._steps = config.global_profiler.steps
        self._ranks = [] if config.actor.profiler.all_ranks else config.actor.profiler.ranks
        self._folder = folder

    @contextmanager
    def tracing(self, step: int) -> Iterator[None]:
        if step in self._steps:
            self._group.start_trace(self._ranks)
        yield
        if step in self._steps:
            self._group.save_trace(self._folder, step)
            log.info("The traces of step %d are in %s", step, self._folder)
