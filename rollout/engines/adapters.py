"""Let requests name LoRA adapters, of which an engine holds only a few at a time.

A request waits here until its adapter is in the engine. So an engine never reads a file in a step,
and a folder that cannot be used fails only the requests that name it.
"""

import math
from collections import OrderedDict
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from torch import Tensor

from config.errors import UserError
from rollout.batch import Finish
from rollout.engines.base import Completion, Engine, Part, Request, require_weights
from rollout.engines.running import RunningRequest

Updates = dict[str, tuple[Tensor, Tensor]]
"""An adapter's `down` and `up` by linear layer, whose weight it changes by `up @ down`."""


class AdaptableEngine(Engine, Protocol):
    """An engine that runs a request with the adapter that it names, once that has been added."""

    def add_adapter(self, name: str, updates: Updates) -> None:
        """Put an adapter on the device, or raise a UserError and change nothing."""

    def remove_adapter(self, name: str) -> None:
        """Forget an adapter that no request names, if it is there."""


class EngineWithAdapters:
    """An `Engine` that keeps the adapters of its running requests in the slots of another.

    `read` returns the adapter in a folder, or raises a UserError. `first_error` returns the same
    one of its arguments on all ranks of a replica, which must agree on what they run.
    """

    def __init__(
        self,
        engine: AdaptableEngine,
        slots: int,
        read: Callable[[str], Updates],
        first_error: Callable[[str | None], str | None] = lambda error: error,
    ) -> None:
        self.uses_checkpoint_names = engine.uses_checkpoint_names
        self.working_bytes = engine.working_bytes
        self.version = engine.version
        self._engine, self._slots = engine, slots
        self._read, self._first_error = read, first_error
        self._waiting: dict[str, dict[int, Request]] = {}
        """The requests that are not in the engine yet, by adapter, the longest waiting first."""
        self._loaded: OrderedDict[str, set[int]] = OrderedDict()
        """The adapters in the engine with their requests, the least recently asked for first."""
        self._adapter_of: dict[int, str] = {}

    def add(self, request: Request) -> None:
        require_weights(self)
        if (adapter := request.sampling.adapter) is None:
            self._engine.add(request)
            return
        self._waiting.setdefault(adapter, {})[request.id] = request
        self._adapter_of[request.id] = adapter

    def step(self) -> list[Completion]:
        refused = self._admit()
        ended = self._engine.step()
        diverged = self._end_diverged(ended)
        ended = [one for one in ended if one.id not in diverged]
        ended += [*diverged.values(), *refused]
        self._forget(completion.id for completion in ended)
        return ended

    def running(self, ids: Collection[int]) -> list[RunningRequest]:
        return self._engine.running(ids)

    def abort(self, ids: Sequence[int]) -> None:
        self._engine.abort(ids)
        self._forget(ids)

    def load(self, weights: Iterable[tuple[str, Tensor]], version: int) -> None:
        self.version = None
        self._engine.load(weights, version)
        self.version = version

    def clear_prefix_cache(self) -> None:
        self._engine.clear_prefix_cache()

    def sleep(self) -> None:
        self.version = None
        while self._loaded:
            self._engine.remove_adapter(self._loaded.popitem()[0])
        self._engine.sleep()

    def wake(self, part: Part) -> None:
        self._engine.wake(part)

    def _admit(self) -> list[Completion]:
        """Start the requests whose adapters can have a slot, and return those that have failed."""
        refused = []
        draining = None
        for adapter, requests in list(self._waiting.items()):
            if adapter == draining:
                continue
            if adapter not in self._loaded:
                if not self._free_a_slot():
                    # One adapter gets no more requests, or busy ones could keep the slots for ever.
                    draining = draining or next(iter(self._loaded))
                    continue
                if error := self._load_adapter(adapter):
                    refused += [_failed(request_id, error) for request_id in requests]
                    continue
            self._loaded.move_to_end(adapter)
            self._loaded[adapter].update(requests)
            for request in self._waiting.pop(adapter).values():
                self._engine.add(request)
        return refused

    def _free_a_slot(self) -> bool:
        """Return whether a slot is free, after removing an idle adapter if that is needed."""
        if len(self._loaded) < self._slots:
            return True
        for adapter, requests in self._loaded.items():
            if not requests:
                del self._loaded[adapter]
                self._engine.remove_adapter(adapter)
                return True
        return False

    def _load_adapter(self, adapter: str) -> str | None:
        """Put an adapter into a free slot, or return why that is not possible."""
        own_error = None
        try:
            self._engine.add_adapter(adapter, self._read(adapter))
        except UserError as error:
            own_error = str(error)
        if cause := self._first_error(own_error):
            self._engine.remove_adapter(adapter)
            return cause
        self._loaded[adapter] = set()
        return None

    def _end_diverged(self, ended: list[Completion]) -> dict[int, Completion]:
        """Fail the requests whose adapters have made the newest log-prob NaN or infinite."""
        running = [state.tokens for state in self._engine.running(self._adapter_of)]
        failed = {
            one.id: _failed(
                one.id,
                f"The adapter {self._adapter_of[one.id]} gives log-probs that are not finite. Its "
                "training has diverged: go back to an earlier state, and lower the learning rate.",
            )
            for one in (*ended, *running)
            if one.id in self._adapter_of and not math.isfinite(sum(one.log_probs[-1:]))
        }
        if failed:
            self._engine.abort(sorted(failed))
        return failed

    def _forget(self, ids: Iterable[int]) -> None:
        for request_id in ids:
            if (adapter := self._adapter_of.pop(request_id, None)) is None:
                continue
            self._loaded.get(adapter, set()).discard(request_id)
            waiting = self._waiting.get(adapter, {})
            if waiting.pop(request_id, None) and not waiting:
                del self._waiting[adapter]


def _failed(request_id: int, cause: str) -> Completion:
    return Completion(request_id, [], [], Finish.STOP, error=cause)
