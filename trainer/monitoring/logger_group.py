"""Hand metrics to the loggers so that none can stop or block training."""

import functools
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from operator import methodcaller
from typing import Any, Self

from config.compat.older_names import with_older_metrics
from config.errors import first_line
from config.schema import Config
from config.show import without_secrets
from trainer.monitoring.loggers import LOGGERS, Logger, append_line
from trainer.monitoring.meter import Meter
from trainer.storage.run_folder import RunFolder

log = logging.getLogger("tandem")
Message = Callable[[Logger], None]


class _Guard:
    """Shows a logger's first failure. Later calls are still made, since a server may come back."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._has_failed = False

    @contextmanager
    def __call__(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            if not self._has_failed:
                log.warning(
                    "Logging to %s failed, and training goes on: %s: %s",
                    self._name,
                    type(error).__name__,
                    first_line(error),
                )
            self._has_failed = True


class _Channel(threading.Thread):
    """One logger, from its start to its end on a thread of its own."""

    def __init__(self, name: str, build: Callable[[], Logger]) -> None:
        super().__init__(name=name, daemon=True)
        self.messages: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._build = build
        self.start()

    def run(self) -> None:
        guard, logger = _Guard(self.name), None
        with guard():
            logger = self._build()
        for message in iter(self.messages.get, None):
            with guard():
                if logger:
                    message(logger)
        with guard():
            if logger:
                logger.close()


class LoggerGroup:
    def __init__(self, config: Config, folder: RunFolder, run_id: str) -> None:
        self.restarts = 0
        self._folder = folder
        self._file, self._file_guard = folder.metrics, _Guard(str(folder.metrics))
        self._timeout_s = config.trainer.logger_timeout_s
        self._channels = [
            _Channel(name, functools.partial(LOGGERS[name], without_secrets(config) | {"run_id": run_id}, folder.path))
            for name in dict.fromkeys(config.trainer.logger)
            if name in LOGGERS
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._send(None)
        deadline = time.monotonic() + self._timeout_s
        for channel in self._channels:
            channel.join(max(0, deadline - time.monotonic()))
            if channel.is_alive():
                log.warning(
                    "%s did not finish within trainer.logger_timeout_s. All metrics are in %s", channel.name, self._file
                )

    def log(self, step: int, metrics: Mapping[str, Any]) -> None:
        plain = Meter(metrics).plain() | {"training/restarts": self.restarts}
        self._folder.logged_step = step
        with self._file_guard():
            append_line(self._file, step, plain)
        for channel in self._channels:
            channel.messages.put(
                methodcaller("log", step, plain if channel.name == "console" else with_older_metrics(plain))
            )

    def log_samples(self, step: int, samples: list[dict[str, Any]]) -> None:
        self._send(methodcaller("log_samples", step, samples))

    def _send(self, message: Message | None) -> None:
        for channel in self._channels:
            channel.messages.put(message)
