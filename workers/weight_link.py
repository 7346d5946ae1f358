"""Send weights from a trainer's rank to the ranks of a replica on other devices.

Each link is a process group of its own, so a replica that dies breaks no other. Weights go in
buckets: many tensors in one buffer of bytes, after a header that lists them. An empty header ends a
transfer.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from config.errors import first_line
from single_controller.base.worker import Rendezvous
from tandem_internal.machine import environment_with

Weights = Iterable[tuple[str, Tensor]]
# Each tensor starts at a multiple of this many bytes, so that it can be viewed as its own type.
ALIGNMENT = 256


class WeightLink:
    """One end of a link. Rank 0 is the trainer's, and building it waits for all other ranks."""

    def __init__(
        self, rendezvous: Rendezvous, rank: int, device: torch.device, timeout_s: float
    ) -> None:
        timeout, self._device = timedelta(seconds=timeout_s), device
        # The replica's first rank serves the store, which thus ends with the replica.
        store = rendezvous.open_store(serves=rank == 1, timeout=timeout)
        self._group = _process_group(store, rank, rendezvous.size, device, timeout)

    def broadcast(self, tensor: Tensor) -> Any:
        """Start to send the trainer's tensor, or to receive it. The result has `wait`."""
        return self._group.broadcast(tensor, 0)

    def receive(self) -> tuple[int, Iterator[tuple[str, Tensor]]]:
        """Return the version that the trainer is sending, and an iterator that receives it."""
        return self._receive_header(), self._receive_buckets()

    def close(self) -> None:
        """Give the link up, without waiting for its other end."""
        self._group.abort()

    def _receive_buckets(self) -> Iterator[tuple[str, Tensor]]:
        while entries := self._receive_header():
            # vLLM keeps tensors until their layer is complete, so a buffer cannot be used again.
            buffer = self._receive(_aligned(entries[-1][-1]), torch.uint8)
            for name, dtype, shape, start, end in entries:
                yield name, buffer[start:end].view(getattr(torch, dtype)).view(shape)

    def _receive_header(self) -> Any:
        size = int(self._receive(1, torch.int64))
        return json.loads(bytes(self._receive(size, torch.uint8).tolist()))

    def _receive(self, size: int, dtype: torch.dtype) -> Tensor:
        tensor = torch.empty(size, dtype=dtype, device=self._device)
        self.broadcast(tensor).wait()
        return tensor


def send(
    links: dict[int, WeightLink],
    weights: Weights,
    version: int,
    bucket_bytes: int,
    device: torch.device,
    note_progress: Callable[[], None],
) -> dict[int, str]:
    """Send the weights over each link, and return why any have failed.

    It reads all of `weights` in any case.
    """
    failures: dict[int, str] = {}

    def send_tensor(tensor: Tensor) -> None:
        started = {}
        for key in links.keys() - failures.keys():
            try:
                started[key] = links[key].broadcast(tensor)
            except RuntimeError as error:
                failures[key] = first_line(error)
        for key, work in started.items():
            try:
                work.wait()
            except RuntimeError as error:
                failures[key] = first_line(error)
        note_progress()

    def send_header(content: Any) -> None:
        encoded = list(json.dumps(content).encode())
        send_tensor(torch.tensor([len(encoded)], device=device))
        send_tensor(torch.tensor(encoded, dtype=torch.uint8, device=device))

    send_header(version)
    for bucket in buckets(weights, bucket_bytes if links else 0):
        if links:
            entries, buffer = _packed(bucket, device)
            send_header(entries)
            send_tensor(buffer)
    send_header([])
    return failures


def buckets(weights: Weights, limit: int) -> Iterator[dict[str, Tensor]]:
    """Group the weights into at most `limit` bytes each. A larger tensor stays by itself."""
    bucket: dict[str, Tensor] = {}
    size = 0
    for name, tensor in weights:
        if bucket and size + tensor.nbytes > limit:
            yield bucket
            bucket, size = {}, 0
        bucket[name] = tensor
        size += _aligned(tensor.nbytes)
    if bucket:
        yield bucket


def _packed(bucket: dict[str, Tensor], device: torch.device) -> tuple[list[Any], Tensor]:
    """Return a bucket's header and its buffer."""
    size = sum(_aligned(tensor.nbytes) for tensor in bucket.values())
    buffer = torch.empty(size, dtype=torch.uint8, device=device)
    entries, start = [], 0
    for name, tensor in bucket.items():
        end = start + tensor.nbytes
        buffer[start:end].view(tensor.dtype).view(tensor.shape).copy_(tensor)
        entries.append((name, str(tensor.dtype).removeprefix("torch."), tensor.shape, start, end))
        start = _aligned(end)
    return entries, buffer


def _aligned(size: int) -> int:
    return math.ceil(size / ALIGNMENT) * ALIGNMENT


def _process_group(
    store: Any, rank: int, size: int, device: torch.device, timeout: timedelta
) -> Any:
    if device.type == "cpu":
        return dist.ProcessGroupGloo(store, rank, size, timeout)
    options = dist.ProcessGroupNCCL.Options()
    options._timeout = timeout
    # With a blocking wait, a lost peer raises in the caller. Otherwise NCCL's watchdog would end
    # this process.
    with environment_with({"TORCH_NCCL_BLOCKING_WAIT": "1"}):
        return dist.ProcessGroupNCCL(store, rank, size, options)
