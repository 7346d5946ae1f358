"""The one loop that turns prompts into a step's batch, in every mode.

Each environment has a `Supply`: its curriculum chooses prompts and judges groups, its buffer says
what a step waits for, and the environment scores. They share the generator, which this loop drives.

Engines that have devices of their own go on during the update:

    main thread        | fill, take | update            | fill, take | update
    background thread  |            | admit, poll, ...  |            | admit, poll, ...

The two threads take turns with the supplies, so those have no lock. The background thread also runs
while the main one waits in `Environment.score`, and may then score other groups.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from config.errors import StopError
from config.schema import Config
from rollout.batch import Batch
from trainer.cluster.generator import Generator
from trainer.console.bars import bar
from trainer.curriculum.base import Curriculum, Group
from trainer.curriculum.order import RunLength
from trainer.episodes.environment import Environment
from trainer.episodes.places import joined_snapshot, own_snapshot
from trainer.episodes.source import Source
from trainer.episodes.statistics import (
    batch_metrics,
    buffer_metrics,
    merged_metrics,
    stale_metrics,
    work_metrics,
)
from trainer.episodes.supply import Supply
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.storage.snapshot import Snapshot


@dataclass
class Scheduler(Source):
    """The source of an RL run's batches. It goes on from `snapshot`."""

    config: Config
    length: RunLength
    curricula: Mapping[str, Curriculum]
    """Those of the environments that train, by name."""
    environments: Mapping[str, Environment]
    generator: Generator
    weight_version: Callable[[], int]
    snapshot: Snapshot

    def __post_init__(self) -> None:
        self._mode = self.config.mode
        first = self.environments[next(iter(self.curricula))]
        self.generator.open(first.sampling, first.stream)
        self.supplies = {
            name: Supply(
                self.environments[name],
                curriculum,
                self.config.by_environment[name].mode,
                self.length.total_steps,
                self.generator,
                own_snapshot(self.snapshot, name),
            )
            for name, curriculum in self.curricula.items()
        }
        self._all = list(self.supplies.values())

    def next(self, meter: Meter) -> Batch:
        self.generator.stop_background()
        self._begin_step(meter)
        with bar("generation", recurs=True) as show:
            self._fill(meter, show)
        batch = self._take(meter)
        # The snapshot comes first, since the other thread changes what it describes.
        own = {name: supply.snapshot() for name, supply in self.supplies.items()}
        self.snapshot = joined_snapshot(self.snapshot, own, self._mode.batch_size)
        self.generator.start_background(self._advance)
        return batch

    def metrics(self, episodes: Batch) -> Metrics:
        rows = {name: environment.rows for name, environment in self.environments.items()}
        # The curriculum's come last, since it may know better than the batch that it has chosen.
        return batch_metrics(episodes, rows) | self._curriculum_metrics

    def _begin_step(self, meter: Meter) -> None:
        done = self.snapshot.progress
        for environment in self.environments.values():
            environment.rewards.steps = done.step, self.length.expected_steps(done)
        stale = [one for supply in self._all for one in supply.begin_step(self.weight_version())]
        meter |= stale_metrics(self._mode, done.step + 1, stale)

    def _fill(self, meter: Meter, show: Callable[[float], None]) -> None:
        """Generate and score until the buffers hold the step's batch."""
        is_loaded = False
        while True:
            self.generator.stop.check()
            self._admit(meter)
            awaited = sum(supply.buffer.awaited() for supply in self._all)
            # An engine on the trainer's devices is not woken for a batch that is there already.
            if not is_loaded and (awaited or self.generator.runs_in_background):
                with meter.time("update_weights"):
                    self.generator.load()
                is_loaded = True
            unscored = [] if awaited else [one for own in self._all for one in own.unscored()]
            can_go_on = self._mode.generates_while_scoring and self.generator.is_running
            if awaited or (is_loaded and can_go_on and any(map(Group.awaits_rewards, unscored))):
                with meter.time("gen"):
                    self._poll(awaited or math.inf)
                show(max(0, 1 - awaited / self._mode.batch_size))
            elif unscored:
                self._pause(meter)  # This may end further groups.
                for supply in self._all:
                    if groups := supply.unscored():
                        with meter.time("reward"):
                            self._score(supply, groups, may_wait=True)
                        # A reward model puts the engine to sleep.
                        is_loaded = is_loaded and not supply.environment.rewards.model
            else:
                return

    def _advance(self) -> None:
        """Keep the engines supplied for a moment. The background thread repeats this."""
        self._admit(Meter())
        self._poll()

    def _admit(self, meter: Meter) -> None:
        for supply in self._all:
            supply.admit(meter)

    def _poll(self, awaited: float = math.inf) -> None:
        self._receive(self.generator.poll(awaited))
        for supply in self._all:
            for group in supply.ready_to_judge():
                self._score(supply, [group], may_wait=False)

    def _pause(self, meter: Meter) -> None:
        with meter.time("gen"):
            batches = self.generator.pause()
        self._receive(batches)

    def _receive(self, batches: list[Batch]) -> None:
        for batch in batches:
            for supply in self._all:
                supply.receive(batch)

    def _score(self, supply: Supply, groups: list[Group], may_wait: bool) -> None:
        """Score groups and have them judged. Unless it `may_wait`, leave what would take time."""
        scoring, environment = supply.begin_scoring(groups), supply.environment
        if environment.is_settled(scoring.episodes, scoring.calls):
            supply.judge(groups, environment.score(*scoring))
        elif may_wait:
            self.generator.start_background(self._advance)
            scored = environment.score(*scoring)
            self.generator.stop_background()
            supply.judge(groups, scored)

    def _take(self, meter: Meter) -> Batch:
        """Take the step's batch out of the buffers, and leave the devices to the models."""
        chosen = {name: supply.take() for name, supply in self.supplies.items()}
        self._pause(meter)
        # A curriculum raises if it has kept no group, so it comes before all that reads the batch.
        taken = {name: supply.end_step(*chosen[name]) for name, supply in self.supplies.items()}
        if not len(batch := Batch.concat(own.batch for own in taken.values())):
            raise StopError(
                "No group of any environment has signal: all responses to a prompt score the same. "
                "Check the rewards and the responses' length, or use data that is sometimes solved."
            )
        if self.config.has_several_temperatures:
            names = [batch.prompts[group_id].environment for group_id in batch.groups.tolist()]
            temperatures = [self.environments[name].sampling.temperature for name in names]
            batch = batch.with_columns(temperatures=np.array(temperatures))
        self.dropped = [outcome for own in taken.values() for outcome in own.dropped]
        self._curriculum_metrics = merged_metrics(
            {name: own.curriculum_metrics for name, own in taken.items()}
        )
        meter |= merged_metrics({name: own.failure_metrics for name, own in taken.items()})
        work = self.generator.end_step()
        meter |= work_metrics(work, self.generator.replica_count)
        groups = [group for own in taken.values() for group in own.groups]
        meter |= buffer_metrics([supply.buffer for supply in self._all], groups, batch, work)
        return batch
