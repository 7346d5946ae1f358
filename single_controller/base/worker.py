"""The base class of workers."""

import os
import socket
import sys
from datetime import timedelta
from typing import Any


class Worker:
    """The base class of an object that runs on one device, and whose `@register` methods a group calls.

    The group sets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT in its environment.
    """

    progress = 0
    """A count that rises for as long as the worker is not hung."""
    units_done = 0
    """The units of work that the current call has done, for the driver's progress bar."""
    interrupted = False
    """Another thread sets this once the driver wants long calls to end early."""

    def note_progress(self, units: int = 0) -> None:
        """Report progress. A long call must do so now and then, or it is taken for a hang."""
        self.progress += 1
        self.units_done += units

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"])

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def init_process_group(self, device: str, timeout_s: float = 1800) -> None:
        """Join torch's default group: over NCCL if `device` is "cuda", and over gloo if it is "cpu"."""
        import torch
        import torch.distributed as dist

        timeout = timedelta(seconds=timeout_s)
        self.store = self._open_store(timeout)
        backend, gpu = "gloo", None
        if device == "cuda":
            backend, gpu = "cpu:gloo,cuda:nccl", torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(gpu)
        dist.init_process_group(
            backend, store=self.store, rank=self.rank, world_size=self.world_size, timeout=timeout, device_id=gpu
        )

    def close(self) -> None:
        """Release what the worker holds. This is called only where the process outlives the worker."""
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        vars(self).clear()

    def _open_store(self, timeout: timedelta) -> Any:
        import torch.distributed as dist

        # A TCP store asks the name server about every client, even on loopback.
        if int(os.environ["LOCAL_WORLD_SIZE"]) == self.world_size:
            store = dist.FileStore(os.environ["TANDEM_STORE_FILE"], self.world_size)
            store.set_timeout(timeout)
            return store
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        listener = None
        if self.rank == 0:
            # Left to itself the store would listen on every interface.
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, port), family=family, backlog=4096).detach()
        return dist.TCPStore(address, port, self.world_size, self.rank == 0, timeout, master_listen_fd=listener)
