"""The Ray actor that holds one worker. It imports the worker's class only once the environment is set."""

import faulthandler
import os
import socket
import sys
import time
import traceback
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from config.errors import UserError


@dataclass(frozen=True)
class Location:
    hostname: str
    address: str
    node_id: str
    gpu: int
    pid: int
    cores: int


@dataclass(frozen=True)
class Raised:
    """An exception as plain text, since the driver may be unable to unpickle the original."""

    cause: str
    trace: str
    time: float
    user_error: UserError | None


class Host:
    def locate(self) -> Location:
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        allowed = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
        gpu = next((int(gpu) for gpu in context.get_accelerator_ids().get("GPU", []) if gpu.isdigit()), 0)
        cores = min(allowed, int(node["Resources"].get("CPU", allowed)))
        return Location(socket.gethostname(), node["NodeManagerAddress"], node["NodeID"], gpu, os.getpid(), cores)

    def rendezvous(self) -> dict[str, str]:
        """Where the ranks meet, if this is the first of them."""
        session = Path(ray._private.worker.global_worker.node.get_session_dir_path())
        with socket.socket() as probe:
            probe.bind(("", 0))
            return {
                "MASTER_ADDR": ray.util.get_node_ip_address(),
                "MASTER_PORT": str(probe.getsockname()[1]),
                "TANDEM_STORE_FILE": str(session / f"store_{ray.get_runtime_context().get_actor_id()}"),
            }

    def build(self, environment: dict[str, str], log_file: Path | None, pickled_factory: bytes) -> Raised | None:
        try:
            os.environ.update(environment)
            _prefer_interface_of(ray.util.get_node_ip_address())
            if log_file:
                _redirect_output(log_file)
            faulthandler.enable(sys.__stderr__ or sys.stderr)
            self._worker = ray.cloudpickle.loads(pickled_factory)()
        except Exception as error:
            return _describe(error)
        return None

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return getattr(self._worker, method)(*args, **kwargs)
        except Exception as error:
            return _describe(error)

    def ping(self) -> None:
        pass


def _describe(error: Exception) -> Raised:
    trace = "".join(traceback.format_exception(error))
    print(trace, file=sys.stderr, flush=True)
    return Raised(
        f"{type(error).__name__}: {error}", trace, time.time(), error if isinstance(error, UserError) else None
    )


def _prefer_interface_of(address: str) -> None:
    """gloo would advertise whatever the host name resolves to, which other nodes may be unable to reach."""
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("VLLM_HOST_IP", address)


def _redirect_output(log_file: Path) -> None:
    log_file.parent.mkdir(parents=True, exist_ok=True)
    with log_file.open("a") as log:
        os.dup2(log.fileno(), 1)
        os.dup2(log.fileno(), 2)
        log.write(f"{start_line(os.getpid())}\n")


def start_line(pid: int) -> str:
    """Marks where a process's part of a rank's log begins."""
    return f"Worker process {pid} started."
