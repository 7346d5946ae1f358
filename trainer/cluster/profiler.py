"""Trace chosen steps on the workers with torch's profiler."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from config.log import log
from config.schema import Config
from single_controller.base.group import WorkerGroup


@contextmanager
def tracing(config: Config, group: WorkerGroup, folder: Path, step: int) -> Iterator[None]:
    """Run the workers' profiler within the block, if `global_profiler.steps` has this step."""
    if step in config.global_profiler.steps:
        group.start_trace([] if config.actor.profiler.all_ranks else config.actor.profiler.ranks)
    yield
    if step in config.global_profiler.steps:
        group.save_trace(folder, step)
        log.info("The traces of step %d are in %s", step, folder)
