"""A worker whose engine sleeps and refuses as vLLM does on a GPU."""

import torch

from workers.colocated import ColocatedWorker

PARTS = {"weights", "kv_cache"}


class StrictEngine:
    uses_checkpoint_names, working_bytes = False, 0

    def __init__(self, inner):
        self.inner, self.awake, self.running = inner, set(PARTS), set()

    @property
    def version(self):
        return self.inner.version

    def add(self, request):
        assert self.awake == PARTS, "a request reached a sleeping engine"
        self.running.add(request.id)
        self.inner.add(request)

    def step(self):
        ended = self.inner.step()
        self.running -= {done.id for done in ended}
        return ended

    def abort(self, ids):
        self.running -= set(ids)
        return self.inner.abort(ids)

    def load(self, weights, version):
        assert "weights" in self.awake, "weights were sent to unmapped memory"
        assert not self.running, "the prefix cache cannot be reset while requests run"
        self.inner.load(weights, version)

    def sleep(self):
        assert self.awake == PARTS, "a sleeping engine was put to sleep"
        assert not self.running, "sleep would strand running requests"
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

    def build_engine(self, name):
        self.engine = StrictEngine(super().build_engine(name))
        return self.engine

    def _admit(self, role, model):
        def require_room(*_):
            assert not self.engine.awake, f"the {role} computed while the engine held the memory"

        model.module.register_forward_pre_hook(require_room)
        super()._admit(role, model)

    def _train(self, role, config, objective):
        def poisoned(*inputs, config):
            found = objective(*inputs, config)
            self.updates += 1
            return type(found)(found.loss * torch.nan) if self.updates == 2 else found

        super()._train(role, config, poisoned if role == "actor" else objective)
