"""The Ray actor that holds one worker.

It imports the worker's class only once the environment variables are set.
"""

import faulthandler
import math
import os
import signal
import socket
import sys
import threading
import time
import traceback
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import psutil
import ray

from config.errors import UserError
from config.output_filter import STDERR, STDOUT, filter_into
from config.secrets import remember
from single_controller.base.errors import is_out_of_memory
from single_controller.base.group import Location
from single_controller.ray.heartbeat import send_heartbeats
from tandem_internal.machine import STOP_SIGNALS, collect_garbage_less_often, usable_cores


@dataclass(frozen=True)
class RemoteException:
    """A worker's exception as plain text, since the driver may be unable to unpickle it."""

    cause: str
    trace: str
    time: float
    user_error: UserError | None
    is_out_of_memory: bool = False


class WorkerActor:
    """A Ray actor that builds one worker and forwards calls to it.

    Exceptions are returned as `RemoteException`.
    """

    _worker: Any = None

    def locate(self) -> Location:
        """Return the node, GPU and process that Ray gave this actor."""
        context = ray.get_runtime_context()
        node = next(node for node in ray.nodes() if node["NodeID"] == context.get_node_id())
        gpu = next(
            (int(gpu) for gpu in context.get_accelerator_ids().get("GPU", []) if gpu.isdigit()), 0
        )
        return Location(
            socket.gethostname(),
            node["NodeManagerAddress"],
            node["NodeID"],
            gpu,
            os.getpid(),
            cores=int(min(usable_cores(), node["Resources"].get("CPU", math.inf))),
        )

    def rendezvous(self) -> dict[str, str]:
        """Return the variables with which all ranks can meet at this one, which is rank 0."""
        session = Path(ray._private.worker.global_worker.node.get_session_dir_path())
        with socket.socket() as probe:
            probe.bind(("", 0))
            return {
                "MASTER_ADDR": ray.util.get_node_ip_address(),
                "MASTER_PORT": str(probe.getsockname()[1]),
                "TANDEM_STORE_FILE": str(
                    session / f"store_{ray.get_runtime_context().get_actor_id()}"
                ),
            }

    def set_up(
        self,
        variables: dict[str, str],
        folder: Path,
        log_file: Path | None,
        channel: str,
        secrets: list[str],
    ) -> None:
        """Set the process's variables, log file and signal handlers, and start its heartbeat.

        `folder` is the driver's working directory, so that relative paths mean the same here.
        `secrets` are those of the run's config, which are hidden in the log.
        """
        # Network devices have different names from node to node, so a node's own choice takes
        # precedence.
        node_interfaces = {
            name: value for name, value in os.environ.items() if name.endswith(("_IFNAME", "_HCA"))
        }
        os.environ.update(variables | node_interfaces | {"LOCAL_RANK": str(_local_gpu_index())})
        # RAY_DEBUG asks for Ray's own debugger.
        if variables.get("PYTHONBREAKPOINT") != "0" and "RAY_DEBUG" not in os.environ:
            sys.breakpointhook = _refuse_breakpoint
        collect_garbage_less_often()
        with suppress(OSError):
            os.chdir(folder)
        _use_interface_of(ray.util.get_node_ip_address())
        # The log's filter must know them before it starts.
        for secret in secrets:
            remember(secret)
        log = _open_log(log_file)
        filter_into(log, [STDOUT, STDERR]).close()
        # A stack holds no values, and must be in the log by the time that the driver learns of the
        # crash.
        faulthandler.enable(log)
        # A scheduler signals every process of a job, and the driver needs its workers to save the
        # run.
        for number in STOP_SIGNALS:
            signal.signal(number, signal.SIG_IGN)
        arguments = channel, int(variables["RANK"]), lambda: self._worker
        # A call occupies the main thread for as long as it takes, so another one reports.
        threading.Thread(target=send_heartbeats, args=arguments, daemon=True).start()

    def run(self, pickled_function: bytes, is_factory: bool) -> Any:
        """Run a pickled function and return its result.

        With `is_factory`, the result becomes the worker instead.
        """
        try:
            result = ray.cloudpickle.loads(pickled_function)()
        except Exception as error:
            return _report(error)
        if is_factory:
            self._worker, result = result, None
        return result

    def call(self, method: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            self._worker.units_done = 0
            return getattr(self._worker, method)(*args, **kwargs)
        except Exception as error:
            return _report(error)


def _report(error: Exception) -> RemoteException:
    trace = "".join(traceback.format_exception(error))
    print(trace, file=sys.stderr, flush=True)
    user_error = error if isinstance(error, UserError) else None
    return RemoteException(
        f"{type(error).__name__}: {error}", trace, time.time(), user_error, is_out_of_memory(error)
    )


def _local_gpu_index() -> int:
    """Return this actor's index among the visible GPUs.

    Ray shows it only its own, unless told to show all.
    """
    if not (granted := ray.get_runtime_context().get_accelerator_ids().get("GPU")):
        return 0
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return (
        [name.strip() for name in visible.split(",")].index(granted[0])
        if visible
        else int(granted[0])
    )


def _refuse_breakpoint(*_: Any, **__: Any) -> None:
    caller = sys._getframe(1)
    raise UserError(
        f"breakpoint() in {caller.f_code.co_filename}, line {caller.f_lineno}, ran in a Ray "
        "worker, which has no terminal. To stop there, run on one device with "
        "trainer.launcher=local. PYTHONBREAKPOINT=0 skips it."
    )


def _use_interface_of(address: str) -> None:
    """Make gloo and vLLM use this address's interface, unless the user's choice exists here.

    gloo would advertise whatever the host name resolves to, which other nodes may be unable to
    reach.
    """
    interfaces = psutil.net_if_addrs()
    if any(name not in interfaces for name in os.environ.get("GLOO_SOCKET_IFNAME", "").split(",")):
        os.environ.pop("GLOO_SOCKET_IFNAME", None)
    for interface, entries in interfaces.items():
        if any(entry.address == address for entry in entries):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
    os.environ.setdefault("VLLM_HOST_IP", address)


def _open_log(log_file: Path | None) -> int:
    """Return a descriptor of the rank's log, or of Ray's own if that cannot be written."""
    if log_file:
        with suppress(OSError):
            log_file.parent.mkdir(parents=True, exist_ok=True)
            with log_file.open("a") as log:
                print(log_start_marker(os.getpid()), file=log, flush=True)
                return os.dup(log.fileno())
    return os.dup(STDERR)


def log_start_marker(pid: int) -> str:
    """Return the line that marks where a process's part of a rank's log begins."""
    return f"Worker process {pid} started."
