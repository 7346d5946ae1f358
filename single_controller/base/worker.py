"""The base class of workers, and the place at which they meet."""

import os
import socket
import sys
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any


@dataclass(frozen=True)
class Rendezvous:
    """Where `size` processes meet to form a process group: a file on one node, or else a port."""

    size: int
    address: str
    port: int
    file: str | None

    @staticmethod
    def here(size: int, is_on_one_node: bool) -> "Rendezvous":
        """Return a new rendezvous for this process to serve.

        It must be the first rank of its group.
        """
        address = os.environ["MASTER_ADDR"]
        file = f"{os.environ['TANDEM_STORE_FILE']}_{uuid.uuid4().hex}" if is_on_one_node else None
        with _listener(address, 0) as probe:
            return Rendezvous(size, address, probe.getsockname()[1], file)

    def open_store(self, serves: bool, timeout: timedelta) -> Any:
        """Return torch's store at this place. Exactly one of the processes `serves` it."""
        import torch.distributed as dist

        # A TCP store asks the name server about every client, even on loopback.
        if self.file:
            store = dist.FileStore(self.file, self.size)
            store.set_timeout(timeout)
            return store
        # Left to itself the store would listen on every interface.
        listener = _listener(self.address, self.port).detach() if serves else None
        return dist.TCPStore(
            self.address, self.port, self.size, serves, timeout, master_listen_fd=listener
        )


def _listener(address: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, port), family=family, backlog=4096)


class Worker:
    """The base class of an object on one device, whose `@register` methods a group calls.

    The group sets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT in
    its environment.
    """

    progress = 0
    """A count that rises for as long as the worker is not hung."""
    units_done = 0
    """The units of work that the current call has done, for the driver's progress bar."""
    on_progress: Callable[[int], None] | None = None
    """In the driver's own process, it is told of `units_done`. On Ray, heartbeats carry that."""

    def note_progress(self, units: int = 0) -> None:
        """Report progress. A long call must do so now and then, or it is taken for a hang."""
        self.progress += 1
        self.units_done += units
        if self.on_progress:
            self.on_progress(self.units_done)

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"])

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def init_process_group(self, device: str, timeout_s: float = 1800) -> None:
        """Join torch's default group: over NCCL if `device` is "cuda", and else over gloo."""
        import torch
        import torch.distributed as dist

        timeout = timedelta(seconds=timeout_s)
        is_on_one_node = int(os.environ["LOCAL_WORLD_SIZE"]) == self.world_size
        file = os.environ["TANDEM_STORE_FILE"] if is_on_one_node else None
        rendezvous = Rendezvous(
            self.world_size, os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]), file
        )
        self.store = rendezvous.open_store(serves=self.rank == 0, timeout=timeout)
        backend, gpu = "gloo", None
        if device == "cuda":
            backend, gpu = "cpu:gloo,cuda:nccl", torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(gpu)
        dist.init_process_group(
            backend,
            store=self.store,
            rank=self.rank,
            world_size=self.world_size,
            timeout=timeout,
            device_id=gpu,
        )

    def close(self) -> None:
        """Release what the worker holds.

        This is called only where the process outlives the worker.
        """
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        # Something may still refer to the worker, and must not keep its models alive.
        vars(self).clear()
