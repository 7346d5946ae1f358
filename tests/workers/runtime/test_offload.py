"""Offload on a simulated GPU that runs out of memory as a real one would."""

from types import SimpleNamespace

import pytest
import torch

from workers.runtime.device import GIB
from workers.runtime.offload import OffloadManager
from workers.weight_sync import ActorWeightSync


class Gpu:
    torch_device = torch.device("cuda")
    is_gpu = True

    def __init__(self, gib):
        self.gib, self.held, self.moves = gib, {}, []

    def hold(self, name, gib):
        self.held[name] = gib
        assert self.free_bytes() >= 0, f"out of memory: {self.held}"

    def free_bytes(self):
        return (self.gib - sum(self.held.values())) * GIB


class Engine:
    uses_checkpoint_names, version, loads, working_bytes = False, None, 0, 0

    def __init__(self, gpu):
        self.gpu = gpu
        gpu.held |= {"weights": 10, "kv_cache": 30}

    def sleep(self):
        self.version = None
        del self.gpu.held["weights"], self.gpu.held["kv_cache"]

    def wake(self, part):
        self.gpu.hold(part, {"weights": 10, "kv_cache": 30}[part])

    def load(self, weights, version):
        self.version, self.loads = version, self.loads + 1


def set_up(gib, offload):
    gpu = Gpu(gib)
    engine, manager = Engine(gpu), OffloadManager(gpu)
    manager.add_engine(engine, sleeps=True)

    def add(name, size):
        def move_to(device):
            gpu.moves.append((name, device.type))
            gpu.hold(name, size * (device.type == "cuda"))

        gpu.hold(name, size)
        return manager.add(SimpleNamespace(move_to=move_to), name, offload)

    actor = SimpleNamespace(version=0, model=SimpleNamespace(full_weights=lambda _: []))

    def sync():
        with manager.waking_engine():
            if not ActorWeightSync(actor).is_current(engine):
                ActorWeightSync(actor).update_weights(engine)
        return engine

    return gpu, manager, actor, sync, [add("param_offload", 15), add("optimizer_offload", 30)]


@pytest.mark.parametrize(
    ("gib", "offload", "moved", "warnings"),
    [
        (100, False, set(), 0),
        (100, None, set(), 0),
        (100, True, {"param_offload", "optimizer_offload"}, 0),
        (60, None, {"optimizer_offload"}, 0),
        (60, False, {"optimizer_offload"}, 1),
        (50, False, {"param_offload", "optimizer_offload"}, 2),
    ],
)
def test_only_what_must_leave_the_device_does(messages, gib, offload, moved, warnings):
    gpu, manager, _, sync, state = set_up(gib, offload)
    for _ in range(3):
        sync()
        with manager.computing(*state):
            assert gpu.held == {"param_offload": 15, "optimizer_offload": 30}
    assert {name for name, _ in gpu.moves} == moved
    assert (
        sum("_offload=false cannot be honoured" in line for line in messages.messages) == warnings
    )


def test_weights_are_loaded_after_each_sleep_and_each_update_and_not_otherwise():
    _, manager, actor, sync, state = set_up(100, None)
    assert [sync().loads for _ in range(2)] == [1, 1]
    with manager.computing(*state):
        pass
    assert sync().loads == 2
    actor.version += 1
    assert sync().loads == 3
