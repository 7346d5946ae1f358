"""Who holds the device's memory: the engine or the models. The order of offload, wake, load and sleep is all here."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

import torch

from rollout.engines.base import Engine, Part
from workers.optim.learner import Learner
from workers.runtime.device import GIB, Device

log = logging.getLogger("tandem")
HOST = torch.device("cpu")
# What generation allocates outside the engine's pools: activations, gathered weights, communication buffers.
HEADROOM_BYTES = 2 * GIB


class Movable(Protocol):
    def move_to(self, device: torch.device) -> None: ...


@dataclass(eq=False)
class Offloadable:
    """A model's weights or an optimizer's state."""

    content: Movable
    key: str
    """The setting that decides about it."""
    offload: bool | None
    """None is only when the engine needs the room."""
    on_device: bool = True


class OffloadManager:
    """Build it after the engine and before the models, which then load into the memory that the engine gave up."""

    def __init__(self, engine: Engine | None, device: Device, engine_sleeps: bool) -> None:
        self._engine = engine
        self._device = device
        self._engine_sleeps = engine_sleeps
        self._tenants: list[Offloadable] = []
        self._awake = True
        free_while_awake = device.free_bytes()
        self._sleep()
        freed = device.free_bytes() - free_while_awake
        self.freed_by_sleep = freed if freed > 0 else 0
        self._engine_bytes = self.freed_by_sleep + (engine.working_bytes if engine else 0)

    def admit(self, content: Movable, key: str, offload: bool | None) -> Offloadable:
        """The last to be admitted is the first to make room."""
        self._tenants.append(tenant := Offloadable(content, key, offload if self._device.is_gpu else False))
        self._release(tenant)
        return tenant

    @contextmanager
    def computing(self, *tenants: Offloadable) -> Iterator[None]:
        self._sleep()
        for tenant in tenants:
            self._move(tenant, to_device=True)
        yield
        for tenant in tenants:
            self._release(tenant)

    def ready_engine(self, actor: Learner) -> Engine:
        """The engine, awake and with the actor's weights. It stays so until a model next computes."""
        assert self._engine, "this run does not generate"
        if not self._awake:
            self._make_room()
            self._wake(self._engine, "weights")
        if self._engine.version != actor.version:
            self._engine.load(actor.model.full_weights(self._engine.uses_checkpoint_names), actor.version)
        if not self._awake:
            self._wake(self._engine, "kv_cache")
            self._awake = True
        return self._engine

    def _sleep(self) -> None:
        if self._engine and self._awake and self._engine_sleeps:
            self._engine.sleep()
            self._awake = False

    def _wake(self, engine: Engine, part: Part) -> None:
        self._device.free_bytes()  # Returns torch's cached blocks to the driver, where the engine allocates.
        engine.wake(part)

    def _make_room(self) -> None:
        for tenant in reversed(self._tenants):
            short = self._engine_bytes + HEADROOM_BYTES - self._device.free_bytes()
            if short <= 0:
                return
            if tenant.offload is False:
                log.warning(
                    "%s=false cannot be honoured: the engine lacks %.1f GiB, so that is offloaded from now on. "
                    "Lower actor_rollout_ref.rollout.gpu_memory_utilization to keep it on the device.",
                    tenant.key,
                    short / GIB,
                )
            tenant.offload = True
            self._release(tenant)

    def _release(self, tenant: Offloadable) -> None:
        if tenant.offload:
            self._move(tenant, to_device=False)

    def _move(self, tenant: Offloadable, to_device: bool) -> None:
        if tenant.on_device != to_device:
            tenant.content.move_to(self._device.torch_device if to_device else HOST)
            tenant.on_device = to_device
