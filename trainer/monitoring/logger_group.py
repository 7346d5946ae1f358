"""Send metrics to the loggers in such a way that no logger can stop or block training."""

import functools
import os
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

from config.compat.older_names import with_older_metrics
from config.errors import first_line, one_line
from config.log import log, warn_once
from config.schema import Config
from config.secrets import KnownSecrets
from config.show import without_secrets
from trainer.monitoring.loggers import LOGGERS, Logger
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics_file import MetricsFile, read_steps
from trainer.storage.run_folder import RunFolder

Message = Callable[[Logger], None]
RUN_NAMES = ("project_name", "experiment_name", "group_name")


@contextmanager
def _guarded(name: str) -> Iterator[None]:
    """Suppress a logger's errors, and report the first. Calls go on, as a server may come back."""
    try:
        yield
    except (Exception, SystemExit) as error:
        cause = f"{type(error).__name__}: {first_line(error)}"
        warn_once(name, "Logging to %s failed, and training goes on: %s", name, cause)


class _LoggerThread(threading.Thread):
    """A thread that builds one logger, makes the queued calls on it, and closes it after None."""

    def __init__(
        self, name: str, settings: dict[str, Any], folder: Path, after: threading.Thread | None
    ) -> None:
        # As a daemon, a logger that hangs cannot keep the process from ending.
        super().__init__(target=self._serve, args=(settings, folder, after), name=name, daemon=True)
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self.start()

    def _serve(
        self, settings: dict[str, Any], folder: Path, after: threading.Thread | None
    ) -> None:
        if after:  # Some libraries have one run at a time.
            after.join()
        with _guarded(self.name):
            logger = LOGGERS[self.name](settings, folder)
            for message in iter(self._messages.get, None):
                with _guarded(self.name):
                    message(logger)
            logger.close()

    def send(self, message: Message | None) -> None:
        """Queue a call, unless the logger could not be built."""
        if self.is_alive():
            self._messages.put(message)


class LoggerGroup:
    """All loggers of a run, each on its own thread.

    Leaving the context waits for them, up to a deadline.
    """

    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        self.restarts = 0
        self._config, self._folder, self._run_id = config, folder, run_id
        self._file = MetricsFile(folder.metrics)
        self._threads = [
            self._start(name) for name in dict.fromkeys(config.trainer.logger) if name in LOGGERS
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        with _guarded(str(self._file.path)):
            self._file.flush()
        for thread in self._threads:
            if error:
                thread.send(methodcaller("mark_failed"))
            thread.send(None)
        # All are closing by now, so one deadline serves them together.
        deadline = time.monotonic() + self._config.trainer.logger_timeout_s
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    "%s did not finish within trainer.logger_timeout_s. All metrics are in %s",
                    thread.name,
                    self._file.path,
                )

    def log(self, step: int, metrics: Mapping[str, Any], seconds_left: float | None = None) -> None:
        """Append a step's metrics to metrics.jsonl, and queue them for every logger."""
        plain = KnownSecrets().hide(Meter(metrics).plain()) | {"training/restarts": self.restarts}
        # This comes first, since a warning about the write is stored with that step.
        self._folder.logged_step = step
        with _guarded(str(self._file.path)):
            self._file.append(step, plain)
        for thread in self._threads_without(step):
            if thread.name == "console":
                thread.send(methodcaller("expect_end", seconds_left))
            _send_metrics(thread, step, plain)

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Queue validation samples for every logger."""
        for thread in self._threads_without(step):
            thread.send(methodcaller("log_samples", step, samples))

    def rewind(self) -> None:
        """Take the loggers back to the step to which the run folder has just been rewound."""
        with _guarded(str(self._file.path)):
            self._file.rewind(self._folder.kept_step)
        for index, thread in enumerate(self._threads):
            if self._folder.has_lost_steps and _starts_anew(thread.name):
                thread.send(methodcaller("mark_failed"))
                thread.send(None)
                self._threads[index] = self._start(thread.name, after=thread)
            else:
                self._rewind_in_place(thread)

    def _start(self, name: str, after: _LoggerThread | None = None) -> _LoggerThread:
        folder, run_id = self._folder, self._run_id
        if _starts_anew(name) and folder.course.rewinds:
            run_id += f"_{folder.course.rewinds}"
        thread = _LoggerThread(name, _settings(self._config, run_id), folder.path, after)
        if _starts_anew(name) and folder.has_lost_steps:
            log.info(
                "%s cannot take steps back, so it goes on as the run %s, with the steps so far.",
                name,
                run_id,
            )
            for step, metrics in read_steps(folder.metrics):
                _send_metrics(thread, step, metrics)
        else:
            self._rewind_in_place(thread)
        return thread

    def _rewind_in_place(self, thread: _LoggerThread) -> None:
        thread.send(methodcaller("rewind", self._folder.kept_step))
        if self._folder.has_lost_steps and _is_pinned(thread.name):
            log.warning(
                "warning: %s cannot take steps back, and %s names its run, so it keeps the earlier "
                "values up to step %d. The new ones are in %s",
                thread.name,
                LOGGERS[thread.name].run_id_variable,
                self._folder.course.furthest_step,
                self._file.path,
            )

    def _threads_without(self, step: int) -> list[_LoggerThread]:
        """Return the threads of the loggers that do not hold this step already."""
        is_new = step > self._folder.course.furthest_step
        return [thread for thread in self._threads if is_new or not _is_pinned(thread.name)]


def _is_pinned(name: str) -> bool:
    return bool(os.environ.get(LOGGERS[name].run_id_variable))


def _starts_anew(name: str) -> bool:
    return LOGGERS[name].keeps_every_step and not _is_pinned(name)


def _send_metrics(thread: _LoggerThread, step: int, metrics: dict[str, float]) -> None:
    harmless = {_harmless_name(name): value for name, value in metrics.items()}
    named = harmless if thread.name == "console" else with_older_metrics(harmless)
    thread.send(methodcaller("log", step, named))


@functools.lru_cache(maxsize=2**14)
def _harmless_name(name: str) -> str:
    """Escape the control characters that a data source or a reward field has put into a name."""
    return one_line(name).replace("\t", "\\t")


def _settings(config: Config, run_id: str) -> dict[str, Any]:
    """Return what a logger is told.

    It needs the run's real names, also if they came from the environment.
    """
    settings = without_secrets(config)
    settings["trainer"] |= {name: config.value(f"trainer.{name}") for name in RUN_NAMES}
    return settings | {"run_id": run_id}
