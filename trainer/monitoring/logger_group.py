"""Send metrics to the loggers in such a way that no logger can stop or block training."""

import functools
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import methodcaller
from pathlib import Path
from typing import Any, Self

from config.compat.older_names import with_older_metrics
from config.errors import first_line
from config.log import log
from config.schema import Config
from config.show import without_secrets
from trainer.monitoring.loggers import LOGGERS, Logger, append_line
from trainer.monitoring.meter import Meter
from trainer.storage.run_folder import RunFolder

Message = Callable[[Logger], None]
RUN_NAMES = ("project_name", "experiment_name", "group_name")


class _FailureGuard:
    """A context that suppresses a logger's errors and reports the first. Calls go on, as a server may come back."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_failed = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._has_failed:
                cause = f"{type(error).__name__}: {first_line(error)}"
                log.warning("Logging to %s failed, and training goes on: %s", self._name, cause)
            self._has_failed = True


class _LoggerThread(threading.Thread):
    """A thread that builds one logger, makes the queued calls on it, and closes it when it receives None."""

    def __init__(self, name: str, settings: dict[str, Any], folder: Path) -> None:
        super().__init__(name=name, daemon=True)
        self._messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._build = functools.partial(LOGGERS[name], settings, folder)
        self.start()

    def run(self) -> None:
        guard = _FailureGuard(self.name)
        with guard():
            logger = self._build()
            for message in iter(self._messages.get, None):
                with guard():
                    message(logger)
            logger.close()

    def send(self, message: Message | None) -> None:
        """Queue a call, unless the logger could not be built."""
        if self.is_alive():
            self._messages.put(message)


class LoggerGroup:
    """All loggers of a run, each on its own thread. Leaving the context waits for them, up to a deadline."""

    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        self.restarts = 0
        self._folder = folder
        self._file, self._file_guard = folder.metrics, _FailureGuard(str(folder.metrics))
        self._timeout_s = config.trainer.logger_timeout_s
        self._threads = [
            _LoggerThread(name, _settings(config, run_id), folder.path)
            for name in dict.fromkeys(config.trainer.logger)
            if name in LOGGERS
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, _: object, error: BaseException | None, __: object) -> None:
        for thread in self._threads:
            if error:
                thread.send(methodcaller("mark_failed"))
            thread.send(None)
        deadline = time.monotonic() + self._timeout_s
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))
            if thread.is_alive():
                log.warning(
                    "%s did not finish within trainer.logger_timeout_s. All metrics are in %s", thread.name, self._file
                )

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        """Append a step's metrics to metrics.jsonl, and queue them for every logger."""
        plain = Meter(metrics).plain() | {"training/restarts": self.restarts}
        self._folder.logged_step = step
        with self._file_guard():
            append_line(self._file, step, plain)
        for thread in self._threads:
            logged = plain if thread.name == "console" else with_older_metrics(plain)
            thread.send(methodcaller("log", step, logged))

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        """Queue validation samples for every logger."""
        for thread in self._threads:
            thread.send(methodcaller("log_samples", step, samples))


def _settings(config: Config, run_id: str) -> dict[str, Any]:
    """Return what a logger is told. It needs the run's real names, also if they came from the environment."""
    settings = without_secrets(config)
    settings["trainer"] |= {name: config.value(f"trainer.{name}") for name in RUN_NAMES}
    return settings | {"run_id": run_id}
