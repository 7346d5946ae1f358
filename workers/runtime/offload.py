"""Decide who holds the device's memory, the engine or the models.

The order of offload, wake and sleep is all here.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from config.log import log
from rollout.engines.base import Engine, Part
from workers.runtime.device import GIB, Device

HOST = torch.device("cpu")
# Generation allocates this much outside the engine's pools: activations, gathered weights,
# communication buffers.
HEADROOM_BYTES = 2 * GIB


class Movable(Protocol):
    """Tensors that can move between the device and host memory."""

    def move_to(self, device: torch.device) -> None: ...


@dataclass(eq=False)
class Offloadable:
    """A model's weights or an optimizer's state, with where it is and may go when idle."""

    content: Movable
    key: str
    """The config key that decides whether it is offloaded."""
    offload: bool | None
    """With None, it is offloaded only if the engine needs the memory."""
    on_device: bool = True
    users: int = 0
    """The number of open `computing` blocks that need it. While there is one, it stays."""


class OffloadManager:
    """It moves models off the device for the engine, and puts the engine to sleep for them."""

    def __init__(self, device: Device) -> None:
        self.freed_by_sleep = 0.0
        self.before_wake: Callable[[], None] = lambda: None
        """It can let go of what is kept on the device between calls, for the engine's sake."""
        self._device = device
        self._offloadables: list[Offloadable] = []
        self._engine: Engine | None = None
        self._engine_is_asleep = False

    def add_engine(
        self, engine: Engine, sleeps: bool, before_sleep: Callable[[], None] = lambda: None
    ) -> None:
        """Add the engine before the models, which then load into the memory that it gives up."""
        self._before_sleep = before_sleep
        if sleeps:
            self._engine, free_while_awake = engine, self._device.free_bytes()
            self._sleep()
            if self._device.is_gpu:
                self.freed_by_sleep = max(0, self._device.free_bytes() - free_while_awake)

    def add(self, content: Movable, key: str, offload: bool | None) -> Offloadable:
        """Add weights or optimizer state.

        The last to be added is the first to be offloaded for the engine.
        """
        offloadable = Offloadable(content, key, offload if self._device.is_gpu else False)
        self._offloadables.append(offloadable)
        self._release(offloadable)
        return offloadable

    @contextmanager
    def computing(self, *needed: Offloadable) -> Iterator[None]:
        """Keep the engine asleep, and what is needed on the device."""
        self._sleep()
        for offloadable in needed:
            offloadable.users += 1
            self._move(offloadable, to_device=True)
        yield
        for offloadable in needed:
            offloadable.users -= 1
            self._release(offloadable)

    @contextmanager
    def waking_engine(self) -> Iterator[None]:
        """Wake the engine's weights for the caller to fill, and only then its cache.

        That leaves memory for the sync.
        """
        if not (self._engine and self._engine_is_asleep):
            yield
            return
        self.before_wake()
        self._offload_until_free(self.freed_by_sleep + self._engine.working_bytes + HEADROOM_BYTES)
        self._wake(self._engine, "weights")
        yield
        self._wake(self._engine, "kv_cache")
        self._engine_is_asleep = False

    def _sleep(self) -> None:
        if self._engine and not self._engine_is_asleep:
            self._before_sleep()
            self._engine.sleep()
            self._engine_is_asleep = True

    def _wake(self, engine: Engine, part: Part) -> None:
        # This returns torch's cached blocks to the CUDA driver, where the engine allocates.
        self._device.free_bytes()
        engine.wake(part)

    def _offload_until_free(self, needed_bytes: float) -> None:
        for offloadable in reversed(self._offloadables):
            missing = needed_bytes - self._device.free_bytes()
            if missing <= 0:
                return
            if offloadable.offload is False:
                log.warning(
                    "%s=false cannot be honoured: the engine lacks %.1f GiB, so that is offloaded "
                    "from now on. Lower actor_rollout_ref.rollout.gpu_memory_utilization to keep "
                    "it on the device.",
                    offloadable.key,
                    missing / GIB,
                )
            offloadable.offload = True
            self._release(offloadable)

    def _release(self, offloadable: Offloadable) -> None:
        if offloadable.offload and not offloadable.users:
            self._move(offloadable, to_device=False)

    def _move(self, offloadable: Offloadable, to_device: bool) -> None:
        if offloadable.on_device != to_device:
            offloadable.content.move_to(self._device.torch_device if to_device else HOST)
            offloadable.on_device = to_device
