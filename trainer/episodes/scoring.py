"""Score a batch of episodes with every reward that applies to each."""

import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import CancelledError
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from config.errors import StopError
from config.failures import Failure
from config.schema import RewardConfig
from reward.client import GIVEN_UP, RewardClient
from reward.function import Result
from reward.pending import JudgeCall, Pending, PendingRewards, Verdict
from rollout.batch import Array, Batch
from rollout.tokenizer import Tokenizer
from trainer.console.bars import bar
from trainer.data.examples import Example
from trainer.episodes.agent_rewards import AgentRewards
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.reward_arguments import RewardArguments
from trainer.episodes.reward_calls import RewardCalls, is_answer
from trainer.episodes.reward_model import ServedRewardModel
from trainer.episodes.reward_terms import Terms, judge_term, model_term, total
from trainer.episodes.score_columns import ScoreColumns, is_unsampled, traces_of
from trainer.judge.calls import Judge, OpenGroups

CURE = "If the model's replies are the cause, raise tandem.PolicyError for them."
JUDGES_CURE = "Another reward.judge.model or a higher reward.judge.max_tokens may help."
ModelScorer = Callable[[Sequence[Example], Sequence[str]], Array]
Examples = Mapping[int, Example]
"""The rows of the data, by group id."""


class RowsByReward(NamedTuple):
    """The agents' results by row, and the rows that each other reward scores."""

    by_agent: dict[int, Result]
    for_function: list[int]
    for_model: list[int]
    for_judge: list[int]


@dataclass
class Rewards:
    """An episode's rewards, added up: its agent's, a function's, a reward model's and a judge's."""

    config: RewardConfig
    reward_client: RewardClient
    tokenizer: Tokenizer
    model: ModelScorer | None = None
    """A reward model on the trainer's devices."""
    check_workers: Callable[[], None] = lambda: None
    """It raises if a wait for rewards has become pointless."""
    needs_scores: bool = True
    steps: tuple[int, int] = (0, 1)
    """The steps that are done, and all steps of the run."""
    served_model: ServedRewardModel | None = None
    judge: Judge | None = None

    def __post_init__(self) -> None:
        self._calls = RewardCalls(self.config, self.reward_client, self.check_workers)
        self._columns = ScoreColumns(self.config)
        needs_scorer = self.needs_scores and not self.config.judge.is_on
        self._agent_rewards = AgentRewards(self.config.use_reward_loop, needs_scorer)
        self.reward_client.wait_until_ready()

    @property
    def has_model(self) -> bool:
        return bool(self.model or self.served_model)

    def begin(self, batch: Batch, examples: Examples, held: OpenGroups | None = None) -> Pending:
        """Start the function, a served reward model and the judge on episodes that have just ended.

        A function that takes batches waits for `add_scores`.
        """
        takes_batches = self.reward_client.takes_batches
        if takes_batches and not (self.served_model or self.judge):
            return {}
        arguments = self._arguments(batch, examples)
        _, for_function, for_model, for_judge = self._rows_by_reward(batch, arguments.examples)
        by_function, by_model, by_judge = {}, {}, {}
        if not takes_batches:
            futures = self._calls.begin([arguments.of(row) for row in for_function])
            by_function = dict(zip(for_function, futures, strict=True))
        if self.served_model and for_model:
            scores = self.served_model.begin(*_conversations(batch, arguments.examples, for_model))
            by_model = dict(zip(for_model, scores, strict=True))
        if self.judge:
            by_judge = self.judge.begin(
                batch, arguments.examples, {*for_judge}, held or OpenGroups()
            )
        return {
            int(batch.ids[row]): PendingRewards(
                by_function.get(row), by_model.get(row), by_judge.get(row)
            )
            for row in {*by_function, *by_model, *by_judge}
        }

    def is_settled(self, batch: Batch, examples: Examples, calls: Pending) -> bool:
        """Return whether `add_scores` would need no further call, and would find no outage."""
        own_examples = _by_row(batch, examples)
        by_agent, for_function, for_model, for_judge = self._rows_by_reward(batch, own_examples)
        pending = _pending_by_row(batch, calls)
        futures = [pending[row].function for row in for_function]
        results = [future.result() for future in futures if future and future.done()]
        by_model = [pending[row].model for row in for_model]
        by_judge = [pending[row].judge for row in for_judge]
        servers_have_answered = all(call and call.done() for call in by_model + by_judge)
        if len(results) < len(futures) or not servers_have_answered:
            return False
        try:
            results += [verdict.result for verdict in _verdicts(batch, _judged(pending)).values()]
        except (StopError, CancelledError):  # The step that waits for it raises that, and saves.
            return False
        return all(map(is_answer, [*results, *by_agent.values()]))

    def add_scores(
        self,
        batch: Batch,
        examples: Examples,
        failures: FailedEpisodes,
        calls: Pending | None = None,
        others: int = 0,
    ) -> Batch:
        """Add `scores`, and the other fields as `extras`.

        A row that is left out has NaN and no trained token.

        `calls` are those that `begin` has made. If the batch is one part of a step, the limit on
        outages applies to it together with that many `others`.
        """
        arguments = self._arguments(batch, examples)
        earlier_outages = failures.counts["infrastructure"] if others else 0
        pending = self._with_judge(batch, arguments.examples, _pending_by_row(batch, calls or {}))
        results = self._results(batch, arguments, pending, len(batch) + others, earlier_outages)
        batch = self._columns.add(batch, results, _verdicts(batch, _judged(pending)))
        sources = [example.data_source for example in arguments.examples]
        batch = failures.add(batch, sources, self.config.agent_weight)
        return batch.with_columns(mask=batch.mask & batch.spread(~np.isnan(batch.scores)))

    def _with_judge(
        self, batch: Batch, examples: list[Example], pending: list[PendingRewards]
    ) -> list[PendingRewards]:
        """Start the judge on the rows that `begin` has not seen."""
        if not self.judge:
            return pending
        for_judge = self._rows_by_reward(batch, examples).for_judge
        rows = {row for row in for_judge if not pending[row].judge}
        calls = self.judge.begin(batch, examples, rows, OpenGroups())
        return [one._replace(judge=calls.get(row, one.judge)) for row, one in enumerate(pending)]

    def _results(
        self,
        batch: Batch,
        arguments: RewardArguments,
        pending: list[PendingRewards],
        episodes: int,
        outages: int,
    ) -> list[Result]:
        """Return each row's fields or its failure.

        Raise if too many of the step's `episodes` have met an outage, counting earlier `outages`.
        """
        tolerated = max(outages, self.config.max_failure_ratio * episodes)

        def count_outages(
            subject: str, results: dict[int, Result], earlier: int, cure: str = CURE
        ) -> int:
            failures = [one for one in results.values() if isinstance(one, Failure)]
            causes = [failure for failure in failures if failure.kind == "infrastructure"]
            if earlier + len(causes) > tolerated:
                first = next((cause for cause in causes if cause != GIVEN_UP), GIVEN_UP)
                raise StopError(
                    f"{subject} failed on {earlier + len(causes)} of {episodes} episodes, for a "
                    "reason that retries did not mend and that does not seem to be the model's. "
                    f"Fix it, or raise reward.max_failure_ratio. {cure} The first cause: "
                    f"{first.last_line}"
                )
            return earlier + len(causes)

        by_agent, for_function, for_model, _ = self._rows_by_reward(batch, arguments.examples)
        for failure in by_agent.values():
            if isinstance(failure, Failure):
                self._calls.show_once("An episode", failure)
        outages = count_outages("The agent", by_agent, outages)
        begun = {row: future for row in for_function if (future := pending[row].function)}
        by_function = self._calls.finish(for_function, arguments, begun, tolerated - outages)
        outages = count_outages("The reward function", by_function, outages)
        by_model = self._from_model(batch, arguments.examples, for_model, pending)
        by_judge = self._from_judge(batch, pending)
        uncounted = {
            row: one for row, one in by_judge.items() if is_answer(by_function.get(row, {}))
        }
        count_outages("The judge", uncounted, outages, JUDGES_CURE)
        by_term = by_agent, by_function, by_model, by_judge
        return [
            total(Terms(*(results.get(row) for results in by_term)), trace, self.config)
            for row, trace in enumerate(traces_of(batch))
        ]

    def _rows_by_reward(self, batch: Batch, examples: list[Example]) -> RowsByReward:
        by_agent = self._agent_rewards.results(batch, examples)
        for_function, for_model, for_judge = [], [], []
        for row, (example, trace) in enumerate(zip(examples, traces_of(batch), strict=True)):
            if isinstance(by_agent.get(row), Failure) or is_unsampled(trace):
                continue
            if example.style == "model" and self.has_model:
                for_model.append(row)
            if self.judge:
                for_judge.append(row)
            needs_rule = self.config.always_uses_rule or not (self.judge or row in by_agent)
            if self.config.functions or (example.style == "rule" and needs_rule):
                for_function.append(row)
        return RowsByReward(by_agent, for_function, for_model, for_judge)

    def _arguments(self, batch: Batch, examples: Examples) -> RewardArguments:
        rows, wanted = _by_row(batch, examples), self.reward_client.arguments
        return RewardArguments(batch, rows, self.tokenizer, self.config, wanted, self.steps)

    def _from_model(
        self, batch: Batch, examples: list[Example], rows: list[int], pending: list[PendingRewards]
    ) -> dict[int, Result]:
        if self.served_model and rows:
            begun = [pending[row].model for row in rows]
            scores = self.served_model.finish(*_conversations(batch, examples, rows), begun)
        elif self.model and rows:
            scores = self.model(*_conversations(batch, examples, rows)).tolist()
        else:
            return {}
        terms = [model_term(score, self.config.reward_model) for score in scores]
        return dict(zip(rows, terms, strict=True))

    def _from_judge(self, batch: Batch, pending: list[PendingRewards]) -> dict[int, Result]:
        verdicts = _verdicts(batch, _judged(pending))
        for result, _ in verdicts.values():
            if isinstance(result, Failure):
                # What follows the first sentence or colon quotes a reply, and differs each time.
                self._calls.show_once("A verdict", result, like=re.split(r"[.:] ", result)[0])
        return {row: judge_term(verdict.result) for row, verdict in verdicts.items()}


def _by_row(batch: Batch, examples: Examples) -> list[Example]:
    return [examples[group_id] for group_id in batch.groups.tolist()]


def _pending_by_row(batch: Batch, calls: Pending) -> list[PendingRewards]:
    return [calls.get(key, PendingRewards()) for key in batch.ids.tolist()]


def _judged(pending: list[PendingRewards]) -> dict[int, JudgeCall]:
    return {row: one.judge for row, one in enumerate(pending) if one.judge}


def _verdicts(batch: Batch, calls: dict[int, JudgeCall]) -> dict[int, Verdict]:
    """Wait for the judge's calls, which are given by row."""
    awaited = {row: call for row, call in calls.items() if not call.done()}
    if awaited:
        with bar("judging", recurs=True) as show:
            for done, (row, call) in enumerate(awaited.items()):
                show(done / len(awaited))
                call.verdict(int(batch.ids[row]))
    return {row: call.verdict(int(batch.ids[row])) for row, call in calls.items()}


def _conversations(
    batch: Batch, examples: list[Example], rows: list[int]
) -> tuple[list[Example], list[str]]:
    """Return what a reward model reads of these rows: their examples, and their responses."""
    return [examples[row] for row in rows], batch.texts[rows].tolist()
