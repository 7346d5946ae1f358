"""The one loop that turns prompts into a step's batch, in every mode.

The curriculum chooses prompts and judges groups, the buffer says what a step waits for, the
generator samples and the environment scores. This loop only passes work between them.

Engines that have devices of their own go on during the update:

    main thread        | fill, take | update            | fill, take | update
    background thread  |            | admit, poll, ...  |            | admit, poll, ...

The two threads take turns with the buffer and the curriculum, so there is no lock.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from config.schema import Mode
from rollout.batch import Batch, Finish
from trainer.cluster.generator import Generator
from trainer.console.bars import bar
from trainer.curriculum.base import NO_EPISODES, Curriculum, Group, State
from trainer.curriculum.order import RunLength
from trainer.episodes.backlog import restored_groups, snapshot_of
from trainer.episodes.buffer import Buffer
from trainer.episodes.environment import Environment
from trainer.episodes.source import Source
from trainer.episodes.statistics import batch_metrics, buffer_metrics, stale_metrics, work_metrics
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.storage.snapshot import Snapshot


@dataclass
class Scheduler(Source):
    """The source of an RL run's batches. It goes on from `snapshot`."""

    mode: Mode
    length: RunLength
    curriculum: Curriculum
    environment: Environment
    generator: Generator
    weight_version: Callable[[], int]
    snapshot: Snapshot

    def __post_init__(self) -> None:
        start = self.snapshot.progress
        self._buffer = Buffer(self.mode, self.length.total_steps, start)
        self.generator.open(self.environment.sampling, self.environment.stream)
        self.environment.failures.resume(start.metrics)
        groups = restored_groups(start)
        self._add(groups)
        prompts = {group.id: group.prompt for group in groups}
        self._receive([rows.with_columns(prompts=prompts) for rows in self.snapshot.episodes])
        self._start(groups)

    def next(self, meter: Meter) -> Batch:
        self.generator.stop_background()
        self._begin_step(meter)
        with bar("generation", recurs=True) as show:
            self._fill(meter, show)
        batch = self._take(meter)
        # The snapshot comes first, since the other thread changes what it describes.
        self.snapshot = snapshot_of(self._buffer, self.curriculum, self.environment.rows)
        self.generator.start_background(self._advance)
        return batch

    def metrics(self, episodes: Batch) -> Metrics:
        limit = self.generator.settings.data.max_prompt_length
        # The curriculum's come last, since it may know better than the batch that it has chosen.
        return batch_metrics(episodes, self.environment.rows, limit) | self._curriculum_metrics

    def _begin_step(self, meter: Meter) -> None:
        done = self.snapshot.progress
        self.environment.rewards.steps = done.step, self.length.expected_steps(done)
        stale = self._buffer.begin_step(self.weight_version())
        self.generator.cancel({group.id for group in stale})
        self._release(stale)
        meter |= stale_metrics(self._buffer, stale)

    def _fill(self, meter: Meter, show: Callable[[float], None]) -> None:
        """Generate and score until the buffer holds the step's batch."""
        is_loaded = False
        while True:
            self.generator.stop.check()
            self._admit(meter)
            awaited = self._buffer.awaited()
            # An engine on the trainer's devices is not woken for a batch that is there already.
            if not is_loaded and (awaited or self.generator.runs_in_background):
                with meter.time("update_weights"):
                    self.generator.load()
                is_loaded = True
            # A reward model does best with all that there is, and puts the engine to sleep.
            has_model = bool(self.environment.rewards.model)
            unscored = [] if awaited else self._buffer.unscored(beyond_batch=has_model)
            can_go_on = self.mode.generates_while_scoring and self.generator.is_running
            if awaited or (is_loaded and can_go_on and any(map(Group.awaits_rewards, unscored))):
                with meter.time("gen"):
                    self._poll(awaited or math.inf)
                show(max(0, 1 - awaited / self.mode.batch_size))
            elif unscored:
                self._pause(meter)  # This may end further groups.
                with meter.time("reward"):
                    self._score(self._buffer.unscored(beyond_batch=has_model), may_wait=True)
                is_loaded = is_loaded and not has_model
            else:
                return

    def _advance(self) -> None:
        """Keep the engines supplied for a moment. The background thread repeats this."""
        self._admit(Meter())
        self._poll()

    def _admit(self, meter: Meter) -> None:
        if count := self.curriculum.wanted(self._buffer.demand()):
            with meter.time("prompts"):
                groups = self.curriculum.draw(count, self._buffer.step)
                self._add(groups)
                self._start(groups)

    def _add(self, groups: list[Group]) -> None:
        prompts = self.environment.prompts({group.id: group.row for group in groups})
        for group, prompt in zip(groups, prompts, strict=True):
            group.prompt = prompt
            self._buffer.groups[group.id] = group

    def _start(self, groups: Iterable[Group]) -> None:
        """Submit the episodes that these groups lack."""
        episodes = []
        for group in groups:
            episodes += group.unfinished(self.environment.episodes(group.prompt, group.size))
        self.generator.submit(episodes)

    def _poll(self, awaited: float = math.inf) -> None:
        self._receive(self.generator.poll(awaited))
        if self.mode.judges_on_arrival:
            for group in list(self._buffer.groups.values()):
                if group.state is State.ENDED and not group.awaits_rewards():
                    self._score([group], may_wait=False)

    def _pause(self, meter: Meter) -> None:
        with meter.time("gen"):
            batches = self.generator.pause()
        self._receive(batches)

    def _receive(self, batches: list[Batch]) -> None:
        for batch in batches:
            ended = batch.where(batch.finish != Finish.PAUSED)
            self._buffer.keep(batch, self.environment.begin_scoring(ended))

    def _score(self, groups: list[Group], may_wait: bool) -> None:
        """Score groups and have them judged. Unless it `may_wait`, leave what would take time."""
        for group in groups:
            group.state = State.SCORING  # From here on, the background thread leaves it alone.
        episodes = Batch.concat(row for group in groups for row in group.unscored())
        calls = {key: call for group in groups for key, call in group.calls.items()}
        # The limit on outages applies to the whole step, of which these may be a small part.
        rest_of_batch = (self.mode.batch_size - len(groups)) * self.environment.group_size
        others = max(self.environment.failures.counts.total(), rest_of_batch)
        if self.environment.is_settled(episodes, calls):
            self._judge(groups, self.environment.score(episodes, calls, others))
        elif may_wait:
            self.generator.start_background(self._advance)
            scored = self.environment.score(episodes, calls, others)
            self.generator.stop_background()
            self._judge(groups, scored)

    def _judge(self, groups: list[Group], scored: Batch) -> None:
        self._buffer.keep_scored(groups, scored, self.environment.failures.with_lowest_scores)
        verdict = self.curriculum.judge(groups, self._buffer.groups.values(), self._buffer.step)
        for group, size in verdict.grown.items():
            group.size = size
            group.state = State.RUNNING
        self._start(verdict.grown)
        self._release(self._buffer.remove(verdict.dropped))

    def _take(self, meter: Meter) -> Batch:
        """Take the step's batch out of the buffer, and leave the devices to the models."""
        groups, surplus = self._buffer.take()
        self._release([*groups, *surplus])
        self._pause(meter)
        failures = self.environment.failures
        batch = Batch.concat([NO_EPISODES, *(group.scored for group in groups)])
        batch = failures.with_lowest_scores(batch).sharing_prompt_experts()
        # It raises if it has kept no group, so it comes before all that reads the batch.
        self._curriculum_metrics = self.curriculum.end_step(batch, len(surplus))
        work = self.generator.end_step()
        meter |= failures.take_metrics() | work_metrics(work, self.generator.replica_count)
        meter |= buffer_metrics(self._buffer, groups, batch, work)
        return batch

    def _release(self, groups: list[Group]) -> None:
        for group in groups:
            if group.state is State.SCORED:
                self.curriculum.release(group, self._buffer.step)
            self.environment.forget(group.id)
