"""A worker whose engine sleeps and refuses as vLLM does on a GPU."""

from dataclasses import replace
from unittest import mock

import torch

from single_controller.base import Dispatch, register
from workers import generation
from workers.colocated import ColocatedWorker
from workers.generation import build_engine

PARTS = {"weights", "kv_cache"}


class StrictEngine:
    uses_checkpoint_names, working_bytes = False, 0

    def __init__(self, inner):
        self.inner, self.awake, self.added = inner, set(PARTS), set()

    @property
    def version(self):
        return self.inner.version

    def add(self, request):
        assert self.awake == PARTS, "a request reached a sleeping engine"
        self.added.add(request.id)
        self.inner.add(request)

    def step(self):
        ended = self.inner.step()
        self.added -= {done.id for done in ended}
        return ended

    def running(self, ids):
        return self.inner.running(ids)

    def abort(self, ids):
        self.added -= set(ids)
        self.inner.abort(ids)

    def load(self, weights, version):
        assert "weights" in self.awake, "weights were sent to unmapped memory"
        self.inner.load(weights, version)

    def clear_prefix_cache(self):
        self.inner.clear_prefix_cache()

    def sleep(self):
        assert self.awake == PARTS, "a sleeping engine was put to sleep"
        assert not self.added, "sleep would strand running requests"
        self.awake.clear()
        self.inner.sleep()

    def wake(self, part):
        assert part not in self.awake, "waking a part that is awake wakes nothing"
        self.awake.add(part)
        self.inner.wake(part)
        if part == "weights":
            for parameter in self.inner._model.parameters():
                parameter.fill_(torch.nan)


class StrictWorker(ColocatedWorker):
    """The actor's gradient is made non-finite in its second update."""

    updates = 0

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, settings):
        with mock.patch.object(
            generation, "build_engine", lambda *arguments: StrictEngine(build_engine(*arguments))
        ):
            super().start_engine(settings)

    @register(Dispatch.ONE_TO_ALL)
    def load_models(self, roles):
        def require_room(*_):
            assert not self.generation.engine.awake, (
                "a model computed while the engine held the memory"
            )

        require_room()
        models = super().load_models(roles)
        for model in self.training.models.values():
            model.module.register_forward_pre_hook(require_room)
        return models

    @register(Dispatch.DP_COMPUTE)
    def forward_backward(self, micro_batches, name, order):
        def poisoned(*inputs):
            result = order.loss(*inputs)
            self.updates += name == "actor"
            is_chosen = name == "actor" and self.updates == 2
            return type(result)(result.value * torch.nan) if is_chosen else result

        return super().forward_backward(micro_batches, name, replace(order, loss=poisoned))
