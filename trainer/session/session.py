"""`Session`: calls from any thread, which run on the main one and answer with futures.

- Calls on one policy, or on one folder, take effect in their order. Policies take turns.
- A sample comes wholly from the weights as they were at its place in that order.
- No call raises. A mistake fails its own future with a `UserError`, and harms no other policy.
"""

import itertools
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from config.errors import RunError, UserError
from rollout.batch import Prompt
from tandem_internal.session_values import Adam, NewAdapter, Output, Row, Sample, SampleSettings
from trainer.cluster.start import Workers
from trainer.session.calls import Call, CallQueues
from trainer.session.groups import RunningGroups, SampleGroup
from trainer.session.named_policies import Loss, NamedPolicies, Weights
from trainer.session.prompts import Prompts, episodes_of
from trainer.session.snapshots import Snapshots

IDLE_CHECK_S = 1.0
COMPUTATIONS_PER_SLEEP = 16
"""After this many calls, samples no longer wait for further ones before the engine wakes."""


class Session:
    """The verbs of training and sampling on started workers. `run` carries them out."""

    def __init__(self, workers: Workers, prompts: Prompts, snapshots: Path) -> None:
        assert workers.generator and workers.models
        self.config = workers.config
        self.tokenizer = prompts.tokenizer
        self.vocab_size = prompts.vocab_size
        self.context_length = prompts.context_length
        self._generator = workers.generator
        self._actor = workers.models.actor
        self._prompts = prompts
        engine = workers.generator.settings.name
        self._policies = NamedPolicies(self.config, workers.models, self.vocab_size, engine)
        self._calls = CallQueues()
        self._groups = RunningGroups(workers.generator)
        self._snapshots = Snapshots(snapshots)
        self._group_ids = itertools.count()
        self._sample_calls: Counter[str] = Counter()
        self._engine_version: int | None = None
        """The version of the whole model that the engines hold, or None while they sleep."""
        self._generates_until = 0.0
        self._computed_in_a_row = 0

    def create(self, name: str, adapter: NewAdapter) -> Future[None]:
        return self._queue(name, self._policies.create, name, adapter)

    def remove(self, name: str, after_its_calls: bool = False) -> Future[None]:
        """Free an adapter. By default, its calls that have not begun fail."""
        if not after_its_calls:
            self._calls.fail(name, UserError("The adapter was removed before this call began."))
        return self._queue(name, self._remove, name)

    def forward(
        self,
        weights: Weights,
        rows: Sequence[Row],
        loss: Loss | None = None,
        options: Mapping[str, Any] | None = None,
        top_k: int = 0,
    ) -> Future[Output]:
        arguments = weights, rows, loss, options or {}, top_k
        return self._queue(weights, self._policies.forward, *arguments, on=weights)

    def forward_backward(
        self, name: str, rows: Sequence[Row], loss: Loss, options: Mapping[str, Any] | None = None
    ) -> Future[Output]:
        return self._queue(name, self._policies.forward_backward, name, rows, loss, options or {})

    def optim_step(self, name: str, adam: Adam) -> Future[dict[str, float]]:
        """Apply the gradient. It is dropped if it is not finite, or lacks a pass that failed."""
        return self._queue(name, self._policies.optim_step, name, adam)

    def invalidate_gradient(self, name: str, why: str) -> Future[None]:
        """Make the next `optim_step` fail, after a pass that the caller has refused itself."""
        return self._queue(name, self._policies.invalidate_gradient, name, why)

    def save(self, name: str, folder: Path, with_optimizer: bool) -> Future[None]:
        return self._queue(name, self._policies.save, name, folder, with_optimizer, on=folder)

    def load(self, name: str, folder: Path, with_optimizer: bool) -> Future[None]:
        """Replace a policy's state. An adapter with a new name is created."""
        return self._queue(name, self._policies.load, name, folder, with_optimizer, on=folder)

    def sample(
        self, weights: Weights, prompt: Any, settings: SampleSettings
    ) -> Future[list[Sample]]:
        """Sample responses to token ids or messages. Cancelling the future abandons them."""
        start = partial(self._start_group, weights, prompt, settings)
        return self._calls.add(weights, Call(start, is_sampling=True, folder=_folder(weights)))

    def close(self) -> None:
        """Make `run` return after its current call. All that is unfinished fails."""
        self._calls.close(RunError("The session has been closed."))

    def run(self) -> None:
        """Carry out calls until `close`. The engines need this to be the main thread."""
        try:
            while not self._calls.is_closed:
                self._take_turn()
        except BaseException as error:
            self._calls.close(error)
            self._groups.fail(error)
            raise
        self._groups.fail(RunError("The session has been closed."))

    def _queue(
        self, queue: Weights, verb: Callable[..., Any], *arguments: Any, on: Weights = None
    ) -> Future[Any]:
        return self._calls.add(queue, Call(lambda _: verb(*arguments), folder=_folder(on)))

    def _take_turn(self) -> None:
        # Waking is slow, and new groups would keep the engine from ever reaching its next sleep.
        is_overdue = self._computed_in_a_row >= COMPUTATIONS_PER_SLEEP
        holds_samples = self._sleeps and not is_overdue and self._calls.has_computation()
        while not holds_samples and (call := self._calls.take(self._can_start_group)):
            call.execute()
            self._computed_in_a_row = 0
        if self._may_compute and (call := self._calls.take(lambda one: not one.is_sampling)):
            self._compute(call)
        elif self._groups:
            self._groups.advance()
        else:
            self._generator.check_alive()
            self._calls.wait(IDLE_CHECK_S)

    @property
    def _sleeps(self) -> bool:
        return self._generator.settings.sleeps

    @property
    def _may_compute(self) -> bool:
        """Whether it is the models' turn. A sleep would make groups compute their tokens again."""
        return not self._groups or (not self._sleeps and time.monotonic() >= self._generates_until)

    def _can_start_group(self, call: Call) -> bool:
        is_loaded = self._engine_version == self._actor.version
        # Loading new weights would change the groups that are running.
        return call.is_sampling and (is_loaded or not self._groups)

    def _compute(self, call: Call) -> None:
        started = time.monotonic()
        self._computed_in_a_row += 1
        self._groups.pause()
        self._generator.start_background(self._groups.advance)
        try:
            call.execute()
        finally:
            self._generator.stop_background()
        if self._sleeps:
            self._engine_version = None
        if not self._generator.runs_in_background:  # Engines on the same devices get equal time.
            self._generates_until = 2 * time.monotonic() - started

    def _start_group(
        self, weights: Weights, given: Any, settings: SampleSettings, call: Call
    ) -> None:
        prompt = Prompt(next(self._group_ids), self._prompts.token_ids(given))
        sampling = self._prompts.sampling(settings)
        name = weights if isinstance(weights, str) else ""
        version = self._policies.policy(name).version if name else 0
        folder = self._snapshot_of(weights)
        release = partial(self._snapshots.release, folder) if folder else lambda: None
        if self._engine_version != self._actor.version:
            self._generator.load()
            self._engine_version = self._actor.version
        # With a count for each policy, its samples do not depend on the other policies' calls.
        self._sample_calls[name] += 1
        stream = f"{self.config.trainer.seed}/{name}/{self._sample_calls[name]}"
        sampling = replace(sampling, adapter=str(folder) if folder else None)
        episodes = episodes_of(prompt, sampling, settings, stream)
        self._groups.add(SampleGroup(call, episodes, version, release))

    def _snapshot_of(self, weights: Weights) -> Path | None:
        """Return the files of an adapter, or None for the weights that the engines hold."""
        if not isinstance(weights, str):
            self._policies.require_usable(weights)
            return weights and self._snapshots.of_saved(weights)
        policy = self._policies.policy(weights)
        policy.require_finite_weights()
        return self._snapshots.of_policy(weights, policy) if self.config.model.uses_lora else None

    def _remove(self, name: str) -> None:
        self._policies.remove(name)
        self._snapshots.forget(name)
        self._sample_calls.pop(name, None)


def _folder(weights: Weights) -> Path | None:
    return weights if isinstance(weights, Path) else None
