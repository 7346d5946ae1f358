"""One environment's groups, from their drawing until a step takes them.

Each environment has a curriculum and a buffer of its own, with room for only its share. So a fast
one cannot take the place of a slow one, and a dropped group is replaced by one of its own kind.
"""

from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from config.errors import StopError
from config.schema import Mode
from reward.pending import Pending
from rollout.batch import Batch, Finish
from trainer.cluster.generator import Generator
from trainer.curriculum.base import NO_EPISODES, Curriculum, Group, State
from trainer.episodes.backlog import restored_groups, snapshot_of
from trainer.episodes.buffer import Buffer
from trainer.episodes.environment import Environment
from trainer.monitoring.episodes.groups import Outcome, outcomes_of
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics
from trainer.storage.snapshot import Snapshot


class ScoreArguments(NamedTuple):
    """The arguments of `Environment.score` for some groups."""

    episodes: Batch
    calls: Pending
    others: int


class Taken(NamedTuple):
    """An environment's part of a step's batch."""

    groups: list[Group]
    batch: Batch
    curriculum_metrics: Metrics
    failure_metrics: Metrics
    dropped: list[Outcome]


class Supply:
    """What the scheduler does with the groups of one environment. It goes on from `start`."""

    def __init__(
        self,
        environment: Environment,
        curriculum: Curriculum,
        mode: Mode,
        total_steps: int,
        generator: Generator,
        start: Snapshot,
    ) -> None:
        self.environment = environment
        self.buffer = Buffer(mode, total_steps, start.progress)
        self._curriculum = curriculum
        self._generator = generator
        self._dropped: list[Outcome] = []
        environment.failures.resume(start.progress.metrics)
        groups = restored_groups(start.progress)
        self._add(groups)
        prompts = {group.id: group.prompt for group in groups}
        for rows in start.episodes:
            self.receive(rows.with_columns(prompts=prompts))
        self._start(groups)

    def begin_step(self, weight_version: int) -> list[Group]:
        """Go on to the next step, and return the groups that are dropped as too old."""
        stale = self.buffer.begin_step(weight_version)
        self._generator.cancel({group.id for group in stale})
        self._drop(stale, "stale")
        return stale

    def admit(self, meter: Meter) -> None:
        """Draw and start the groups for which there is room."""
        if count := self._curriculum.wanted(self.buffer.demand()):
            with meter.time("prompts"):
                groups = self._curriculum.draw(count, self.buffer.step)
                self._add(groups)
                self._start(groups)

    def receive(self, batch: Batch) -> None:
        """Keep those of the episodes that are this environment's."""
        if len(own := self.environment.own_part(batch)):
            ended = own.where(own.finish != Finish.PAUSED)
            self.buffer.keep(own, self.environment.begin_scoring(ended))

    def ready_to_judge(self) -> list[Group]:
        """Return the groups whose rewards have come, if the mode judges those at once."""
        groups = self.buffer.groups.values() if self.buffer.mode.judges_on_arrival else ()
        return [one for one in groups if one.state is State.ENDED and not one.awaits_rewards()]

    def unscored(self) -> list[Group]:
        """Return the groups to score now. A reward model does best with all that there are."""
        return self.buffer.unscored(beyond_batch=bool(self.environment.rewards.model))

    def begin_scoring(self, groups: list[Group]) -> ScoreArguments:
        for group in groups:
            group.state = State.SCORING  # From here on, the background thread leaves it alone.
        episodes = Batch.concat(row for group in groups for row in group.unscored())
        calls = {key: call for group in groups for key, call in group.calls.items()}
        # The limit on outages applies to the whole step, of which these may be a small part.
        rest_of_batch = (self.buffer.size - len(groups)) * self.environment.group_size
        others = max(self.environment.failures.counts.total(), rest_of_batch)
        return ScoreArguments(episodes, calls, others)

    def judge(self, groups: list[Group], scored: Batch) -> None:
        self.buffer.keep_scored(groups, scored, self.environment.failures.with_lowest_scores)
        verdict = self._curriculum.judge(groups, self.buffer.groups.values(), self.buffer.step)
        for group, size in verdict.grown.items():
            group.size = size
            group.state = State.RUNNING
        self._start(verdict.grown)
        self._drop(self.buffer.remove(verdict.dropped), "filter")

    def take(self) -> tuple[list[Group], int]:
        """Take the step's groups out of the buffer. Return them, and the count of any surplus."""
        groups, surplus = self.buffer.take()
        self._release(groups)
        self._drop(surplus, "surplus")
        return groups, len(surplus)

    def end_step(self, groups: list[Group], surplus: int) -> Taken:
        failures = self.environment.failures
        batch = Batch.concat([NO_EPISODES, *(group.scored for group in groups)])
        batch = failures.with_lowest_scores(batch).sharing_prompt_experts()
        metrics = {}
        # A small share has no turn in some steps.
        if self.buffer.size:
            try:
                metrics = self._curriculum.end_step(batch, surplus, self.buffer.step)
            except StopError as error:
                raise StopError(self.environment.rows.membership.about(str(error))) from None
        dropped, self._dropped = self._dropped, []
        return Taken(groups, batch, metrics, failures.take_metrics(), dropped)

    def snapshot(self) -> Snapshot:
        found = snapshot_of(self.buffer, self._curriculum, self.environment.rows)
        progress = replace(found.progress, metrics=self.environment.failures.state)
        return replace(found, progress=progress)

    def _add(self, groups: list[Group]) -> None:
        prompts = self.environment.prompts({group.id: group.row for group in groups})
        for group, prompt in zip(groups, prompts, strict=True):
            group.prompt = prompt
            self.buffer.groups[group.id] = group

    def _start(self, groups: Iterable[Group]) -> None:
        """Submit the episodes that these groups lack."""
        episodes = []
        for group in groups:
            episodes += group.unfinished(self.environment.episodes(group.prompt, group.size))
        self._generator.submit(episodes)

    def _drop(self, groups: list[Group], reason: str) -> None:
        """Release groups that no step will train on, and keep their scores for the group log."""
        for group in groups:
            if len(group.scored):
                self._dropped += outcomes_of(group.scored, reason)
        self._release(groups)

    def _release(self, groups: list[Group]) -> None:
        for group in groups:
            if group.state is State.SCORED:
                self._curriculum.release(group, self.buffer.step)
            self.environment.forget(group.id)
