"""Join the user's Ray cluster, or start a private one that stays on loopback."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any
from unittest import mock

import psutil
import ray
from ray._private import ray_constants
from ray._private.node import Node

from config.errors import UserError, first_line

log = logging.getLogger("tandem")
NODE_SIZES = ("num_cpus", "num_gpus", "object_store_memory", "resources")
# A Unix socket's path holds 107 bytes, and Ray adds about 70 to its temporary folder.
LONGEST_TEMP_FOLDER = 20
PRIVATE_ENVIRONMENT = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # On every system, this keeps a node on 127.0.0.1.
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
}


@contextmanager
def connect(**ray_init: Any) -> Iterator[None]:
    """Be connected to Ray meanwhile. `ray_init` holds further arguments for `ray.init`."""
    if ray.is_initialized():
        yield
        return
    options = {"logging_level": logging.ERROR, **_without_nulls(ray_init)}
    # `ray job submit` sets RAY_ADDRESS too.
    address = options.pop("address", None) or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as cleanup:
        if address == "local":
            _start_private(options, cleanup)
        else:
            cleanup.callback(ray.shutdown)
            _join(address, options)
        yield


def _without_nulls(options: dict[str, Any]) -> dict[str, Any]:
    """Launch lines write null for "not set", which Ray refuses inside a runtime_env."""
    return {k: _without_nulls(v) if isinstance(v, dict) else v for k, v in options.items() if v is not None}


def _join(address: str, options: dict[str, Any]) -> None:
    if sizes := [name for name in NODE_SIZES if name in options]:
        log.warning("ray_kwargs.ray_init: %s cannot change a cluster that is already running.", ", ".join(sizes))
    try:
        ray.init(address=address, **{name: value for name, value in options.items() if name not in sizes})
    except (ConnectionError, ValueError, ray.exceptions.RayError) as error:
        raise UserError(
            f"Cannot join the Ray cluster at {address}: {first_line(error)} "
            "Check the address and token, or unset RAY_ADDRESS to run on this machine alone."
        ) from None


def _start_private(options: dict[str, Any], cleanup: ExitStack) -> None:
    parent = os.environ.get("RAY_TMPDIR") or tempfile.gettempdir()
    folder = tempfile.mkdtemp(prefix="ray-", dir=parent if len(parent) <= LONGEST_TEMP_FOLDER else "/tmp")
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    cleanup.callback(_stop_private, set(psutil.Process().children()), folder)
    cleanup.enter_context(mock.patch.dict(os.environ, PRIVATE_ENVIRONMENT))
    cleanup.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    # Even without a dashboard, the API server asks cloud metadata addresses where it runs. Ray has no
    # switch for that, and a private cluster has no use for the server.
    with mock.patch.object(Node, "start_api_server"):
        try:
            ray.init(address="local", **{"include_dashboard": False, "_temp_dir": folder, **options})
        except (TypeError, ValueError, RuntimeError) as error:
            raise UserError(f"Ray cannot start: {first_line(error)} Check ray_kwargs.ray_init.") from None


def _stop_private(earlier: set[psutil.Process], folder: str) -> None:
    """Ray's agents and workers outlive `ray.shutdown` by some seconds, so end them too."""
    started = []
    for child in set(psutil.Process().children()) - earlier:
        with suppress(psutil.Error):
            if any(folder in argument for argument in child.cmdline()):
                started += [child, *child.children(recursive=True)]
    ray.shutdown()
    for process in started:
        with suppress(psutil.Error):
            process.kill()
