"""The base class of what runs on one device."""

import os
import socket
import sys
from datetime import timedelta
from typing import Any


class Worker:
    """The group sets RANK, WORLD_SIZE, LOCAL_RANK, LOCAL_WORLD_SIZE, MASTER_ADDR and MASTER_PORT."""

    progress = 0
    units_done = 0
    """Of the present call's work, for the driver to show."""
    interrupted = False
    """Set from another thread, once the driver wants long calls to end early."""

    def note_progress(self, units: int = 0) -> None:
        """Call it now and then in a long call, so that it is not taken for a hang."""
        self.progress += 1
        self.units_done += units

    @property
    def rank(self) -> int:
        return int(os.environ["RANK"])

    @property
    def world_size(self) -> int:
        return int(os.environ["WORLD_SIZE"])

    def get_master_addr_port(self) -> tuple[str, str]:
        return os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"]

    def init_process_group(self, device: str, timeout_s: float = 1800) -> None:
        """Join torch's default group: over NCCL if `device` is "cuda", and over gloo if it is "cpu"."""
        import torch
        import torch.distributed as dist

        timeout = timedelta(seconds=timeout_s)
        self.store = store = self._store(timeout)
        backend, gpu = "gloo", None
        if device == "cuda":
            backend, gpu = "cpu:gloo,cuda:nccl", torch.device("cuda", int(os.environ["LOCAL_RANK"]))
            torch.cuda.set_device(gpu)
        dist.init_process_group(
            backend, store=store, rank=self.rank, world_size=self.world_size, timeout=timeout, device_id=gpu
        )

    def close(self) -> None:
        """Give back what the worker holds. It is called where the process outlives the worker."""
        if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
            dist.destroy_process_group()
        vars(self).clear()

    def _store(self, timeout: timedelta) -> Any:
        import torch.distributed as dist

        # A TCP store asks the name server about every client, even on loopback.
        if int(os.environ["LOCAL_WORLD_SIZE"]) == self.world_size:
            store = dist.FileStore(os.environ["TANDEM_STORE_FILE"], self.world_size)
            store.set_timeout(timeout)
            return store
        address, port = self.get_master_addr_port()
        listener = None
        if self.rank == 0:
            # Left to itself the store would listen on every interface.
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listener = socket.create_server((address, int(port)), family=family, backlog=4096).detach()
        return dist.TCPStore(address, int(port), self.world_size, self.rank == 0, timeout, master_listen_fd=listener)
