"""The driver's one handle on generation: episodes go in, and rows of a batch come out.

One thread at a time uses a generator, so it has no lock. Between `start_background` and
`stop_background` that is the background thread, which may only `submit` and `poll`. The main thread
may then call `load` and `sample`, which suspend the other thread.
"""

import math
import threading
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np

from rollout.batch import Batch
from rollout.engines.base import Sampling
from rollout.engines.settings import EngineSettings
from rollout.environments.service.client import ServiceSettings
from rollout.episodes import Episode
from rollout.replica import EngineWork
from single_controller.base.errors import WorkerError
from single_controller.base.group import WorkerGroup
from trainer.cluster.rollout import Replica, Rollout
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar


class Generator:
    """The engine's replicas, in the processes of the trainer's `group`."""

    def __init__(self, group: WorkerGroup, stop: StopSignals, settings: EngineSettings) -> None:
        self._group = group
        self.stop = stop
        self.settings = settings
        self.runs_in_background = settings.has_own_devices
        """Whether the engines can go on while the models compute."""
        self.own_devices = settings.rollout.devices if settings.has_own_devices else 0
        size = settings.rollout.tensor_model_parallel_size
        self.replica_count = (self.own_devices or group.world_size) // size
        """The number of replicas, including any that are being replaced."""
        self._replicas = [
            Replica(index, group, range(index * size, (index + 1) * size))
            for index in range(self.replica_count)
        ]
        """Those that can take episodes. The rollouts share this list."""
        self._thread = ThreadPoolExecutor(1, "generation")
        self._should_stop = threading.Event()
        self._work: Callable[[], None] | None = None
        self._working: Future[None] | None = None

    def start_agents(self, agents: ServiceSettings, environment: str = "") -> None:
        """Have every replica run an environment's episodes in an agent loop from now on."""
        self._group.start_agents(agents, environment)

    def check_alive(self) -> None:
        """Raise if a stop signal has come, or if a worker has died while the driver was scoring."""
        self.stop.check()
        self._group.check_alive("reward")

    def load(self) -> None:
        """Wake the engines, and give them the newest weights. The models must be idle."""
        with self._without_background():
            self._load()

    def sample(
        self,
        episodes: list[Episode],
        sampling: Sampling,
        stream: str,
        name: str = "generation",
        on_arrival: Callable[[Batch], None] = lambda batch: None,
    ) -> Batch:
        """Run the episodes under the newest weights, and return them in the order of their ids.

        `stream` names their random numbers, and `name` the progress bar. Episodes that were given
        to `submit` are paused meanwhile.
        """
        rollout = Rollout(self._replicas, self._lose, self.settings, sampling, stream)
        parts = []
        with self._without_background(), bar(name, recurs=True) as show:
            self._load()
            rollout.submit(episodes)
            while rollout.is_running:
                self._admit_replacements()
                for part in rollout.poll():
                    on_arrival(part)
                    parts.append(part)
                show(sum(map(len, parts)) / len(episodes))
                self.stop.check()
        batch = Batch.concat(parts)
        return batch.take(np.argsort(batch.ids)).sharing_prompt_experts()

    def open(self, sampling: Sampling, stream: str, requires_finite: bool = True) -> None:
        """Say how the episodes given to `submit` are sampled, and name their random numbers.

        Unless it `requires_finite`, the caller must look for log-probs that are NaN.
        """
        refills = self.settings.mode.refills
        self._rollout = Rollout(
            self._replicas, self._lose, self.settings, sampling, stream, refills, requires_finite
        )

    @property
    def is_running(self) -> bool:
        """Whether any submitted episode has yet to end."""
        return self._rollout.is_running

    def submit(self, episodes: list[Episode]) -> None:
        """Queue episodes, which `poll` starts. Those of one group must be consecutive."""
        self._rollout.submit(episodes)

    def cancel(self, group_ids: Collection[int]) -> None:
        """Abandon the submitted episodes of these groups."""
        self._rollout.cancel(group_ids)

    def poll(self, groups: float = math.inf) -> list[Batch]:
        """Keep the engines generating, and return the episodes that end within a moment.

        `groups` is the number of further groups after which the caller wants to hear at once.
        """
        if not self._work:  # A new replica needs the trainer, which is busy during background work.
            self._admit_replacements()
        return self._rollout.poll(groups)

    def pause(self) -> list[Batch]:
        """Stop the engines if they are on the devices that the models are about to need.

        Return the episodes that have ended, and the single-turn ones with their tokens so far.
        """
        return [] if self.runs_in_background else self._rollout.pause()

    def end_step(self) -> EngineWork:
        """Return what the engines have done for submitted episodes since the last call."""
        return self._rollout.end_step()

    def start_background(self, work: Callable[[], None]) -> None:
        """Call the brief `work` again and again on a thread, if the engines can go on meanwhile."""

        def repeat() -> None:
            while not self._should_stop.is_set():
                work()

        if self.runs_in_background:
            self._should_stop.clear()
            self._work = work  # It is set first, since `poll` reads it on the other thread.
            self._working = self._thread.submit(repeat)

    def stop_background(self) -> None:
        """Wait for the work's current call, and raise the error that has ended it, if one has."""
        self._should_stop.set()
        try:
            if self._working:
                self._working.result()
        finally:
            self._work = self._working = None

    def close(self) -> None:
        self._should_stop.set()
        self._thread.shutdown()

    @contextmanager
    def _without_background(self) -> Iterator[None]:
        work = self._work
        self.stop_background()
        yield
        if work:
            self.start_background(work)

    def _load(self) -> None:
        self._group.sync_weights()

    def _admit_replacements(self) -> None:
        """Take in the replicas that have started in place of lost ones. These have none."""

    def _lose(self, replica: Replica, error: WorkerError) -> None:
        """Go on without a replica whose call has failed. These fail together with the trainer."""
        raise error
