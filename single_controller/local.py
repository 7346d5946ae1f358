"""A group of one worker that runs in the driver's own process, without Ray."""

import functools
import gc
import os
import random
import socket
import tempfile
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from single_controller.base.decorator import (
    Execute,
    Registration,
    arguments_by_rank,
    registered_methods,
)
from single_controller.base.errors import Fault, WorkerError, is_out_of_memory
from single_controller.base.group import Call, Location, Timeout, WorkerGroup
from single_controller.base.worker import Worker
from tandem_internal.machine import environment_with, usable_cores

LOOPBACK = "127.0.0.1"


class LocalWorkerGroup(WorkerGroup):
    """A `WorkerGroup` of plain function calls, so tracebacks stay whole and a debugger works.

    Only a failed allocation becomes a `WorkerError`, since the driver can recover from that.
    """

    world_size = 1

    def __init__(
        self,
        build_worker: Callable[[], Worker],
        worker_env: Mapping[str, str] | None = None,
        prepare: Callable[[], Any] = dict,
    ) -> None:
        self.locations = [
            Location(socket.gethostname(), LOOPBACK, "local", 0, os.getpid(), usable_cores())
        ]
        with ExitStack() as cleanup:
            folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="tandem-"))
            cleanup.enter_context(
                environment_with({**(worker_env or {}), **_single_rank_variables(folder)})
            )
            self.prepared = [prepare()]
            self.worker: Worker | None = build_worker()
            # Only a start that fails cleans up here. Otherwise `shutdown` does.
            self._cleanup = cleanup.pop_all()
        for name, method in registered_methods(type(self.worker)):
            setattr(self, name, functools.partial(self._call, name, method.registration))

    def set_timeout(self, timeout: Timeout) -> None:
        """Do nothing: no peer can hold this worker up, and it may be waiting in a debugger."""

    def start_call(self, method: str, arguments: Mapping[int, tuple[Any, ...]]) -> Call:
        """Run the method at once.

        The random state is not restored, or agent loops would repeat their numbers.
        """
        return _FinishedCall([self._run(method, arguments[0], {})])

    def wait_for_any(self, calls: Sequence[Call], timeout_s: float) -> list[Call]:
        return list(calls)

    def check_alive(self, phase: str) -> None:
        """Do nothing: the worker lives as long as the driver does."""

    def shutdown(self) -> None:
        worker, self.worker = self.worker, None
        if worker is None:
            return
        with self._cleanup:
            self.before_shutdown()
            worker.close()
        # After a failed allocation, the next worker needs this one's memory at once.
        gc.collect()

    def _call(self, method: str, registration: Registration, /, *args: Any, **kwargs: Any) -> Any:
        [(args, kwargs)] = arguments_by_rank(registration, 1, args, kwargs)
        with _keeping_random_state():
            result = self._run(method, args, kwargs)
        return result if registration.execute is Execute.RANK_ZERO else [result]

    def _run(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if self.worker is None:
            raise RuntimeError(f"Cannot call {method}: this worker group has been stopped.")
        self.worker.units_done = 0
        self.worker.on_progress = self.on_progress
        try:
            return getattr(self.worker, method)(*args, **kwargs)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            report = (
                f"{type(error).__name__}: {error}\n"
                f"{''.join(traceback.format_exception(error)).rstrip()}"
            )
        # Only outside the handler are the traceback's frames gone, with the tensors that they hold.
        self.shutdown()
        raise WorkerError(f"The worker failed in {method}: {report}", 0, method, Fault.MEMORY)


@dataclass(frozen=True, eq=False)
class _FinishedCall:
    results: list[Any]

    def get(self) -> list[Any]:
        return self.results


def _single_rank_variables(folder: str) -> dict[str, str]:
    """Return the environment variables that a Ray worker would get as the only rank."""
    return {
        **dict.fromkeys(("RANK", "LOCAL_RANK", "MASTER_PORT"), "0"),
        **dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), "1"),
        **dict.fromkeys(("MASTER_ADDR", "VLLM_HOST_IP"), LOOPBACK),
        **dict.fromkeys(("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"), "lo"),
        "OMP_NUM_THREADS": os.environ.get("OMP_NUM_THREADS") or str(usable_cores()),
        "TANDEM_STORE_FILE": f"{folder}/store",
    }


@contextmanager
def _keeping_random_state() -> Iterator[None]:
    """Restore the driver's random state, so a user's code draws alike with either launcher."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
