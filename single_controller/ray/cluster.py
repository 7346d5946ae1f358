"""Join the user's Ray cluster, or start a private one that stays on loopback."""

import logging
import os
import re
import shutil
import signal
import subprocess
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from config.errors import RunError, TemporaryError, UserError, first_line
from config.log import log
from single_controller.ray.private_variables import withheld, withhold_secrets
from tandem_internal.machine import (
    STOP_SIGNALS,
    environment_with,
    stop_signals_blocked,
    usable_cores,
    usable_memory,
)
from tandem_internal.paths import short_temp_folder

NODE_SIZES = ("num_cpus", "num_gpus", "object_store_memory", "resources")
STARTUP_TIMEOUT = re.compile(r"timed out|failed to (start|connect)", re.IGNORECASE)
NODE_ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    # Otherwise an idle Python process would start for each core.
    "RAY_prestart_worker_first_driver": "0",
    "RAY_enable_worker_prestart": "0",
}
# On every system, this variable keeps a node on 127.0.0.1.
PRIVATE_ENVIRONMENT = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", **NODE_ENVIRONMENT}
# The object store holds only a step's tokens.
MAX_OBJECT_STORE_BYTES = 2**35
MIN_OBJECT_STORE_BYTES = 2**27
GCS = "gcs_server"


@contextmanager
def connect(**ray_init: Any) -> Iterator[None]:
    """Stay connected to Ray within the context. `ray_init` holds further arguments for `ray.init`.

    Without an address, there or in RAY_ADDRESS, it starts a private Ray and stops it afterwards.
    """
    if ray.is_initialized():
        yield
        return
    options = {"logging_level": logging.ERROR, **_without_nulls(ray_init)}
    # `ray job submit` sets RAY_ADDRESS too.
    address = options.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as cleanup:
        cleanup.callback(withheld.clear)
        options = withhold_secrets(options)
        # Ray would replace the handler of SIGTERM with one that exits at once.
        with patch.object(ray._private.utils, "set_sigterm_handler", lambda handler: None):
            if address == "local":
                with _deferring_stop_signals():
                    _start_private(options, cleanup)
            else:
                cleanup.callback(ray.shutdown)
                _join(address, options)
                # Ray's core has put its crash handler before Python's, and a second SIGTERM in it
                # can be fatal.
                for number in _own_signals():
                    signal.signal(number, signal.getsignal(number))
        yield


@contextmanager
def _deferring_stop_signals() -> Iterator[None]:
    """Deliver a stop signal after the block, since a half-started Ray cannot be stopped cleanly."""
    received: list[Any] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in _own_signals()
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number in received:
            signal.raise_signal(number)


def _own_signals() -> tuple[signal.Signals, ...]:
    """Return the stop signals whose handlers this thread may set."""
    return STOP_SIGNALS if threading.current_thread() is threading.main_thread() else ()


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    """Drop the values that are None.

    Overrides write null for "not set", which Ray refuses in a runtime_env.
    """
    return {
        k: _without_nulls(v) if isinstance(v, dict) else v
        for k, v in options.items()
        if v is not None
    }


def _join(address: str, options: dict[str, Any]) -> None:
    if sizes := [name for name in NODE_SIZES if name in options]:
        log.warning(
            "ray_kwargs.ray_init: %s cannot change a cluster that is already running.",
            ", ".join(sizes),
        )
    try:
        ray.init(
            address=address, **{name: value for name, value in options.items() if name not in sizes}
        )
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)} "
            "Check the address and token, or unset RAY_ADDRESS to run on this machine alone."
        ) from None


def has_lost_own_gcs() -> bool:
    """Return whether the GCS of a private Ray has died.

    Ray's calls would then block, until Ray ends the process.
    """
    node = ray._private.worker._global_node
    return bool(
        node and any(info.process.poll() is not None for info in node.all_processes.get(GCS, ()))
    )


def require_own_gcs() -> None:
    """Raise if the GCS of a private Ray has died.

    A process cannot connect to another Ray after that.
    """
    if has_lost_own_gcs():
        raise TemporaryError(
            f"The {GCS} process of Tandem's own Ray has died, as after `kill -9`, `ray stop` or "
            "the kernel's out-of-memory killer. Start again to go on from the last checkpoint."
        )


def node_sizes() -> dict[str, int]:
    """Return the CPUs and object store size for this node.

    Ray's own guesses miss a scheduler's limits.
    """
    shared = shutil.disk_usage("/dev/shm").free if Path("/dev/shm").is_dir() else 2**31
    store = min(usable_memory() // 5, shared // 2, MAX_OBJECT_STORE_BYTES)
    return {"num_cpus": usable_cores(), "object_store_memory": max(store, MIN_OBJECT_STORE_BYTES)}


def without_api_server() -> AbstractContextManager[Any]:
    """Keep a head node that starts within the context from starting its API server.

    Even without a dashboard, that server queries cloud metadata addresses, and Ray has no switch
    for that.
    """
    return patch.object(Node, "start_api_server", lambda *args, **kwargs: None)


def _start_private(options: dict[str, Any], cleanup: ExitStack) -> None:
    folder = short_temp_folder()
    # These run in reverse, so Ray has stopped before its folder goes.
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(_stop_private, set(psutil.Process().children()), folder)
    cleanup.enter_context(environment_with(PRIVATE_ENVIRONMENT))
    # Ray read RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER into this constant when it was imported.
    cleanup.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    with without_api_server(), stop_signals_blocked():
        try:
            ray.init(
                address="local",
                **{"include_dashboard": False, "_temp_dir": folder, **node_sizes(), **options},
            )
        except Exception as error:  # Ray raises a bare Exception when its own processes are late.
            is_late = STARTUP_TIMEOUT.search(str(error))
            if isinstance(error, TypeError | ValueError | RuntimeError) and not is_late:
                raise UserError(
                    f"Ray cannot start: {first_line(error)} Check ray_kwargs.ray_init."
                ) from None
            raise RunError(
                f"Ray did not come up: {first_line(error).rstrip('.')}. The machine may be "
                f"overloaded (its load is {os.getloadavg()[0]:.0f} on {usable_cores()} cores). "
                "Start again, or run one device without Ray: trainer.launcher=local."
            ) from None


def _stop_private(earlier_children: set[psutil.Process], folder: str) -> None:
    """Shut Ray down, and kill its agents and workers, which would outlive that by some seconds."""
    # They are found first, since they are no longer this process's descendants once their parent
    # has ended.
    started = []
    for child in set(psutil.Process().children()) - earlier_children:
        with suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    # They are shielded from the SIGTERM with which Ray would ask them to end.
    with patch.object(subprocess.Popen, "terminate", subprocess.Popen.kill):
        ray.shutdown()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
