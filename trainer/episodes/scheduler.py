"""The one loop that turns prompts into a step's batch, in every mode.

It admits prompts as the buffer allows, keeps the replicas generating, and has each episode scored
as it arrives. With colocated engines, it runs while the step waits for its batch. With separate
ones, it also runs during the update.
"""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from config.schema import Config
from rollout.batch import Batch, Finish, row_id
from rollout.chat.trace import with_texts
from rollout.episodes import completions_of
from trainer.cluster.generator import Generator
from trainer.console.bars import bar
from trainer.data.order import PromptOrder
from trainer.episodes.agents import trace_metrics
from trainer.episodes.backlog import backlog_of
from trainer.episodes.budget import RolloutBudget
from trainer.episodes.buffer import Buffer, BufferPolicy, Group, unscored_episodes
from trainer.episodes.dynamic_sampling import SignalFilter
from trainer.episodes.environment import Environment
from trainer.episodes.source import EpisodeSource, Snapshot
from trainer.episodes.source_signal import SourceSignal
from trainer.episodes.statistics import dropped_metrics, off_policy_metrics, work_metrics
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics, episode_metrics, source_metrics

Prepare = Callable[[Batch, Environment, Generator, Meter], Batch]
FEWEST_PROMPTS_AT_ONCE = 8


class Scheduler(EpisodeSource):
    """The source of an RL run's episodes.

    The algorithm's `prepare` adds its columns to each batch.
    """

    def __init__(
        self,
        config: Config,
        generator: Generator,
        environment: Environment,
        order: PromptOrder,
        prepare: Prepare,
        weight_version: Callable[[], int],
    ) -> None:
        self.order, self.snapshot = order, Snapshot(order.prompts_taken)
        self._config = config
        self._generator = generator
        self._environment = environment
        self._prompts = prompts = environment.rows
        self._prepare = prepare
        self._weight_version = weight_version
        self._buffer = Buffer(BufferPolicy.of(config), order)
        self._runs_ahead = self._buffer.policy.runs_ahead
        generator.open(environment.sampling, environment.stream)
        self._failures = environment.failures
        self._source_signal = SourceSignal(config.rollout.n)
        self._filter = self._new_filter()
        self._budget: RolloutBudget | None = None
        if (budget := config.algorithm.rollout_budget).enable:
            sizes = config.rollout.n, config.data.train_batch_size, len(prompts)
            self._budget = RolloutBudget(budget, *sizes, config.trainer.seed)
        self._budget_metrics: Metrics = {}
        self._unsettled: set[Group] = set()
        """The finished groups that the filter is to see as soon as their reward calls are over."""
        self._paused: dict[int, Batch] = {}
        """The row of each unfinished episode as of its last pause, by its id."""
        self._versions: list[int] = []
        """The version of the weights in each of the last steps."""

    def resume(self, step: int, snapshot: Snapshot, last_metrics: Metrics) -> None:
        """Go on after a step, with a snapshot that `after_resume` has fitted to today's data and
        settings."""
        backlog, self.snapshot = snapshot.backlog, snapshot
        self._buffer.step, self._versions = step, list(backlog.versions)
        self._failures.resume(last_metrics)
        rows = dict(zip(backlog.draws, backlog.rows, strict=True))
        sizes = [self._config.rollout.n] * len(rows)
        if self._budget:
            sizes = list(map(min, sizes, backlog.sizes or sizes))
        if self._budget and snapshot.budget:
            self._budget.restore(snapshot.budget)
        self._start(rows, [step - age for age in backlog.ages], sizes, snapshot.episodes)

    def next(self, meter: Meter) -> Batch:
        self._generator.stop_background()
        dropped = self._forget(self._buffer.begin_step())
        self._environment.rewards.steps = self._buffer.step - 1, self.order.expected_steps
        self._generator.cancel({group.id for group in dropped})
        self._versions.append(self._weight_version())
        with bar("generation", recurs=True) as show:
            self._fill(meter, show)
        batch = self._take(meter)
        if self._buffer.policy.drops_stale:
            meter |= dropped_metrics(dropped, self._buffer.step)
        self._run_in_background()
        return self._prepare(batch, self._environment, self._generator, meter)

    def metrics(self, episodes: Batch) -> Metrics:
        metrics = episode_metrics(episodes, self._config.data.max_prompt_length)
        # The batch's own score would hardly move, since every group in it has signal.
        if self._budget:
            metrics |= {
                "rollout_budget/trained_score": metrics["critic/score/mean"]
            } | self._budget_metrics
        if names := self._prompts.source_names(
            [prompt.row for prompt in episodes.prompts.values()]
        ):
            metrics |= source_metrics(episodes, dict(zip(episodes.prompts, names, strict=True)))
        return metrics if episodes.traces is None else metrics | trace_metrics(episodes.traces)

    def _fill(self, meter: Meter, show: Callable[[float], None]) -> None:
        """Generate and score until the buffer holds the step's batch."""
        buffer, has_weights = self._buffer, False
        while True:
            self._generator.stop.check()
            self._admit(meter)
            awaited = buffer.awaited()
            if not has_weights and (awaited or self._generator.runs_in_background):
                with meter.time("update_weights"):
                    self._generator.load()
                has_weights = True
            unscored = [] if awaited else self._unscored()
            if awaited or (has_weights and self._can_generate_while_scoring(unscored)):
                with meter.time("gen"):
                    self._poll(awaited or math.inf)
                show(max(0, 1 - awaited / buffer.policy.batch_size))
            elif unscored:
                self._score(meter)
                # It puts a colocated engine to sleep.
                has_weights = has_weights and not self._environment.rewards.model
            else:
                return

    def _admit(self, meter: Meter) -> None:
        buffer, budget = self._buffer, self._budget
        count = (
            buffer.room_for_signal(budget.signal_share)
            if budget and buffer.policy.round_size
            else buffer.room()
        )
        if self._generator.runs_in_background:  # They would idle while a whole batch is tokenized.
            count = min(count, max(FEWEST_PROMPTS_AT_ONCE, buffer.policy.batch_size // 8))
        if count and not (self._filter and self._filter.has_given_up):
            with meter.time("prompts"):
                rows = (
                    budget.draw(self.order, count, buffer.step)
                    if budget
                    else self.order.take(count)
                )
                size = budget.first_size if budget else self._config.rollout.n
                self._start(rows, [buffer.step] * count, [size] * count)

    def _start(
        self, rows: dict[int, int], steps: list[int], sizes: list[int], stored: Iterable[Batch] = ()
    ) -> None:
        """Put groups into the buffer and start their episodes, except for what is `stored` of
        them."""
        episodes = []
        for prompt, step, size in zip(self._environment.prompts(rows), steps, sizes, strict=True):
            self._buffer.add(Group(prompt, size, step))
            episodes += self._environment.episodes(prompt, size)
        for batch in stored:
            batch = batch.with_columns(
                prompts={group.id: group.prompt for group in self._buffer.groups.values()}
            )
            paused = batch.take(batch.finish == Finish.PAUSED)
            ended = batch.take(batch.finish != Finish.PAUSED)
            self._note_paused([paused])
            self._receive([with_texts(ended, self._prompts.tokenizer)])
            earlier, is_over = completions_of(paused), set(ended.ids.tolist())
            episodes = [
                replace(one, earlier=earlier.get(one.id))
                for one in episodes
                if one.id not in is_over
            ]
        self._generator.submit(episodes)

    def _poll(self, awaited: float = math.inf) -> None:
        self._receive(self._generator.poll(awaited))
        for group in [group for group in self._unsettled if not group.awaits_rewards()]:
            self._unsettled.remove(group)
            episodes = unscored_episodes([group])
            if self._environment.is_settled(episodes, group.calls):
                self._judge(self._environment.score(episodes, group.calls))

    def _receive(self, batches: list[Batch]) -> None:
        for batch in batches:
            calls = self._environment.begin_scoring(batch)
            rows = batch.cut(range(len(batch) + 1))
            for episode_id, row in zip(batch.ids.tolist(), rows, strict=True):
                group = self._buffer.receive(episode_id, row, calls.get(episode_id))
                self._paused.pop(episode_id, None)
                if group.is_finished and self._filter and self._runs_ahead:
                    self._unsettled.add(group)

    def _unscored(self) -> list[Group]:
        """Return the groups that must be scored before a batch can be formed."""
        finished, policy = self._buffer.finished(), self._buffer.policy
        # A round is judged whole, and a reward model does best with all that there is.
        needed = (
            finished
            if policy.round_size or self._environment.rewards.model
            else finished[: policy.batch_size]
        )
        unscored = [group for group in needed if not group.scored]
        return (
            unscored
            if policy.round_size or any(not group.scored for group in finished[: policy.batch_size])
            else []
        )

    def _can_generate_while_scoring(self, groups: list[Group]) -> bool:
        return (
            self._config.is_async
            and self._generator.is_running
            and any(map(Group.awaits_rewards, groups))
        )

    def _score(self, meter: Meter) -> None:
        """Finish the scoring of the batch's groups, which may need retries or the trainer's
        devices."""
        self._pause(meter)
        groups = self._unscored()
        self._unsettled.difference_update(groups)
        episodes = unscored_episodes(groups)
        calls = {key: call for group in groups for key, call in group.calls.items()}
        others = max(
            self._filter.judged if self._filter else 0, self._buffer.policy.batch_size - len(groups)
        )
        others *= self._config.rollout.n if self._runs_ahead or self._budget else 0
        if not self._environment.is_settled(episodes, calls):
            self._run_in_background()
        with meter.time("reward"):
            scored = self._environment.score(episodes, calls, others)
        self._generator.stop_background()
        self._judge(scored)
        self._buffer.end_round()

    def _judge(self, batch: Batch) -> None:
        """Give groups their scores, and remove those that the filter refuses."""
        groups = [self._buffer.groups[group_id] for group_id in batch.prompts]
        bounds = np.cumsum([0, *(group.unscored_size for group in groups)])
        for group, scored in zip(groups, batch.cut(bounds), strict=True):
            if group.scored_before:
                scored = self._failures.with_lowest_scores(
                    Batch.concat([group.scored_before, scored])
                )
            group.scored, group.chance = scored, 1
        if any(group.scored_before for group in groups):
            batch = Batch.concat(group.scored for group in groups if group.scored)
        if self._budget and self._filter:
            self._grow(batch, self._budget, self._filter)
            batch = batch.where(
                np.isin(batch.groups, [group.id for group in groups if group.scored])
            )
        if self._filter and len(batch):
            self._forget(self._buffer.remove(self._filter.judge(batch)))

    def _grow(self, batch: Batch, budget: RolloutBudget, signal: SignalFilter) -> None:
        """Give further responses to the small groups that have signal, or may get it, while the
        step needs them."""
        buffer, full_size, episodes = self._buffer, self._config.rollout.n, []
        groups = [buffer.groups[group_id] for group_id in batch.prompts]
        with_signal = {buffer.groups[group_id] for group_id in signal.with_signal(batch)}
        small = [group for group in groups if group.size < full_size]
        undecided = {*small, *(set(groups) - with_signal)}
        wanted = buffer.policy.batch_size - len(
            buffer.groups.keys() - {group.id for group in undecided}
        )
        for group in sorted(small, key=lambda group: group not in with_signal):
            size, chance = full_size, 1.0
            if group.scored and group not in with_signal:
                size, chance = budget.growth(
                    group.scored, signal.compared(group.scored), buffer.step
                )
            if size > group.size and (wanted > 0 or self._runs_ahead):
                episodes += self._environment.episodes(group.prompt, size)[group.size :]
                buffer.grow(group, size, chance)
                wanted -= group in with_signal
        self._generator.submit(episodes)

    def _take(self, meter: Meter) -> Batch:
        """Take the step's batch out of the buffer, and note what a resumed run would go on from."""
        buffer = self._buffer
        groups, surplus = map(self._forget, buffer.take())
        self._pause(meter)
        if self._filter:
            meter |= self._filter.conclude(len(groups), buffer.policy.batch_size)
            meter["training/filter_groups/surplus_samples"] = len(surplus)
            self._filter = self._new_filter()
        batch = Batch.concat(group.scored for group in groups if group.scored)
        work = self._generator.end_step()
        batch = self._failures.with_lowest_scores(batch).sharing_prompt_experts()
        meter |= self._failures.take_metrics()
        meter |= self._source_signal.take_metrics() | work_metrics(
            work, self._generator.replica_count
        )
        if self._runs_ahead:
            meter |= off_policy_metrics(batch, self._versions)
            meter |= {
                "training/trained_groups": len(groups),
                "training/buffered_groups": len(buffer.groups),
            }
        if self._config.rollout.partial.enable:
            meter["partial/generated_tokens"] = work.tokens
            meter["partial/groups_put_off"] = len(buffer.groups)
            meter["partial/max_staleness"] = buffer.step - groups[0].started
        oldest = min((group.started for group in buffer.groups.values()), default=buffer.step)
        self._versions = self._versions[oldest - buffer.step - 1 :]
        backlog = backlog_of(
            list(buffer.groups.values()), buffer.step, self._versions, self._prompts
        )
        ended = [row for group in buffer.groups.values() for row in group.ended.values()]
        if user_sampler := self.order.sampler:
            user_sampler.end_step()
        sampler_state = user_sampler.state() if user_sampler else ""
        episodes, budget_state = [*ended, *self._paused.values()], None
        if self._budget:
            self._budget_metrics, budget_state = self._budget.end_step(), self._budget.state()
        self.snapshot = Snapshot(
            self.order.prompts_taken, backlog, episodes, sampler_state, budget_state
        )
        return batch

    def _pause(self, meter: Meter) -> None:
        """Stop colocated engines, whose devices the models are about to need."""
        with meter.time("gen"):
            ended, paused = self._generator.pause()
        self._receive(ended)
        self._note_paused(paused)

    def _note_paused(self, batches: list[Batch]) -> None:
        for batch in batches:
            self._paused |= zip(batch.ids.tolist(), batch.cut(range(len(batch) + 1)), strict=True)

    def _run_in_background(self) -> None:
        def advance() -> None:
            self._admit(Meter())
            self._poll()

        self._generator.start_background(advance)

    def _forget(self, groups: list[Group]) -> list[Group]:
        """Free what is kept for groups that have left the buffer, except for their scored
        episodes."""
        for group in groups:
            if group.scored and (names := self._prompts.source_names([group.prompt.row])):
                self._source_signal.add(names[0], group.scored.scores)
            if self.order.sampler and group.scored:
                self.order.sampler.observe(group.scored)
            if self._budget and self._filter and group.scored:
                self._budget.conclude(
                    group.scored, self._filter.compared(group.scored), self._buffer.step
                )
            elif self._budget:
                self._budget.discard(group.id)
            self._environment.forget(group.id)
            self._unsettled.discard(group)
            group.ended, group.scored_before = {}, None
            for sample in range(group.size):
                self._paused.pop(row_id(group.id, sample), None)
        return groups

    def _new_filter(self) -> SignalFilter | None:
        config, policy = self._config, self._buffer.policy
        if not config.algorithm.filter_key:
            return None
        round_size = policy.round_size or policy.batch_size
        return SignalFilter(config.algorithm, config.rollout.n, round_size, len(self._prompts))
