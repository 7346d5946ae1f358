"""Score a batch of episodes with every reward that applies to each."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from config.errors import StopError
from config.failures import Failure
from config.log import log
from config.schema import RewardConfig, RewardKwargsConfig
from config.secrets import KnownSecrets, redacted
from reward.client import GIVEN_UP, RewardClient
from reward.function import TOKEN_REWARDS, Fields, Result
from rollout.batch import Array, Batch, objects
from rollout.chat.trace import Trace
from rollout.tokenizer import Tokenizer
from trainer.data.examples import Example
from trainer.episodes.agent_rewards import AgentRewards
from trainer.episodes.failed_episodes import CAUSE, KIND, UNSAMPLED, FailedEpisodes
from trainer.episodes.reward_arguments import RewardArguments
from trainer.episodes.reward_calls import Calls, RewardCalls
from trainer.episodes.reward_terms import REWARD_MODEL, FieldNames, Terms

NOT_FINITE = Failure("The reward model's score is not finite.", "policy")
ModelScorer = Callable[[Sequence[Example], Sequence[str]], Array]
Examples = Mapping[int, Example]
"""The rows of the data, by group id."""


@dataclass
class Rewards:
    """An episode's rewards, added up: its agent's, the reward function's and the reward model's."""

    config: RewardConfig
    pool: RewardClient
    tokenizer: Tokenizer
    model: ModelScorer | None = None
    check_workers: Callable[[], None] = lambda: None
    """It raises if a wait for rewards has become pointless."""
    needs_scores: bool = True
    steps: tuple[int, int] = (0, 1)
    """The steps that are done, and all steps of the run."""

    def __post_init__(self) -> None:
        self._calls = RewardCalls(self.config, self.pool, lambda: self.check_workers())
        self._field_names = FieldNames()
        self._notes: set[str] = set()
        self._agent_rewards = AgentRewards(self.config.use_reward_loop, self.needs_scores)
        if not self.pool.is_loaded:
            self.pool.wait_until_ready()

    def begin(self, batch: Batch, examples: Examples) -> Calls:
        """Start the reward function on episodes that have just ended.

        One that takes batches waits for `add_scores`.
        """
        if self.pool.takes_batches:
            return {}
        rows, _ = self._routes(batch, examples, self._agent_rewards.results(batch, examples))
        arguments = self._arguments(batch, examples)
        futures = self._calls.begin([arguments.of(row) for row in rows])
        return dict(zip(batch.ids[rows].tolist(), futures, strict=True))

    def is_settled(self, batch: Batch, examples: Examples, calls: Calls) -> bool:
        """Return whether `add_scores` would need no further call, and would find no outage."""
        by_agent = self._agent_rewards.results(batch, examples)
        for_function, for_model = self._routes(batch, examples, by_agent)
        futures = [calls.get(episode_id) for episode_id in batch.ids[for_function].tolist()]
        if for_model or not all(future and future.done() for future in futures):
            return False
        results = [*(future.result() for future in futures if future), *by_agent.values()]
        return all(isinstance(result, dict) or result.kind == "policy" for result in results)

    def add_scores(
        self,
        batch: Batch,
        examples: Examples,
        failures: FailedEpisodes,
        calls: Calls | None = None,
        others: int = 0,
    ) -> Batch:
        """Add `scores`, and the other fields as `extras`.

        A row that is left out has NaN and no trained token.

        `calls` are those that `begin` has made. If the batch is one part of a step, the limit on
        outages applies to it together with that many `others`.
        """
        earlier = failures.counts["infrastructure"] if others else 0
        results = self._results(batch, examples, calls or {}, others, earlier)
        fields = [
            self._fields(result, trace)
            for result, trace in zip(results, _traces(batch), strict=True)
        ]
        # A field may quote a judge's error, with its URL or key.
        fields = KnownSecrets().hide(fields)
        batch, fields = _with_token_rewards(batch, fields)
        names = dict.fromkeys(["score", *(name for row in fields for name in row)])
        batch = batch.with_columns(
            scores=np.array([row.get("score", np.nan) for row in fields], dtype=np.float64),
            extras={name: objects([row.get(name) for row in fields]) for name in names},
        )
        sources = [examples[group_id].data_source for group_id in batch.groups.tolist()]
        batch = failures.add(self._with_length_penalty(batch), sources)
        return batch.with_columns(mask=batch.mask & batch.spread(~np.isnan(batch.scores)))

    def _results(
        self, batch: Batch, examples: Examples, calls: Calls, others: int, earlier: int
    ) -> list[Result]:
        """Return each row's fields or its failure, or raise if outages have cost too many."""
        episodes = len(batch) + others
        tolerated = max(0, self.config.max_failure_ratio * episodes - earlier)

        def require_few_outages(subject: str, results: dict[int, Result], known: int = 0) -> int:
            causes = [
                one
                for one in results.values()
                if isinstance(one, Failure) and one.kind == "infrastructure"
            ]
            if known + len(causes) > tolerated:
                first = next((cause for cause in causes if cause != GIVEN_UP), GIVEN_UP)
                raise StopError(
                    _outage_text(subject, earlier + known + len(causes), episodes, first)
                )
            return len(causes)

        by_agent = self._agent_rewards.results(batch, examples)
        for failure in by_agent.values():
            if isinstance(failure, Failure):
                self._calls.show_once("An episode", failure)
        outages = require_few_outages("The agent", by_agent)
        for_function, for_model = self._routes(batch, examples, by_agent)
        by_function = self._from_function(batch, examples, for_function, calls, tolerated - outages)
        require_few_outages("The reward function", by_function, outages)
        by_model = self._from_model(batch, examples, for_model)
        is_built_in = not self.config.is_custom
        return [
            Terms(
                by_agent.get(row),
                by_function.get(row),
                by_model.get(row),
                _turn_sum(trace),
                is_built_in,
            ).total()
            for row, trace in enumerate(_traces(batch))
        ]

    def _routes(
        self, batch: Batch, examples: Examples, by_agent: dict[int, Result]
    ) -> tuple[list[int], list[int]]:
        """Return the rows that the reward function scores, and those that the reward model does."""
        for_function, for_model = [], []
        for row, (group_id, trace) in enumerate(
            zip(batch.groups.tolist(), _traces(batch), strict=True)
        ):
            if isinstance(by_agent.get(row), Failure) or _is_unsampled(trace):
                continue
            style = examples[group_id].style
            if style == "model" and self.model:
                for_model.append(row)
            # A built-in scorer was not named by the user, so it only stands in for an agent that
            # gives no reward.
            if self.config.functions or (
                style == "rule" and (self.config.is_custom or row not in by_agent)
            ):
                for_function.append(row)
        return for_function, for_model

    def _arguments(self, batch: Batch, examples: Examples) -> RewardArguments:
        wanted = self.pool.arguments
        return RewardArguments(batch, examples, self.tokenizer, self.config, wanted, self.steps)

    def _from_function(
        self, batch: Batch, examples: Examples, rows: list[int], calls: Calls, tolerated: float
    ) -> dict[int, Result]:
        begun = {row: future for row in rows if (future := calls.get(int(batch.ids[row])))}
        return self._calls.finish(rows, self._arguments(batch, examples), begun, tolerated)

    def _from_model(self, batch: Batch, examples: Examples, rows: list[int]) -> dict[int, Result]:
        if not (self.model and rows):
            return {}
        scored = [examples[group_id] for group_id in batch.groups[rows].tolist()]
        scores = self.model(scored, batch.texts[rows].tolist()).tolist()
        return {
            row: {"score": score, REWARD_MODEL: score} if math.isfinite(score) else NOT_FINITE
            for row, score in zip(rows, scores, strict=True)
        }

    def _fields(self, result: Result, trace: Trace | None) -> Fields:
        """Return a row's fields.

        A loss keeps what its turns have cost, and nothing that they have earned.
        """
        for note in trace.notes if trace else ():
            if note not in self._notes:
                self._notes.add(note)
                log.warning("note: %s", note)
        if isinstance(result, Failure):
            fields: Fields = {KIND: result.kind, CAUSE: redacted(result.last_line)}
            return fields | (
                {"score": min(0.0, _turn_sum(trace))} if result.kind == "policy" else {}
            )
        if _is_unsampled(trace):
            return {KIND: UNSAMPLED}
        return self._field_names.kept(
            {name: value for name, value in result.items() if name != KIND}
        )

    def _with_length_penalty(self, batch: Batch) -> Batch:
        config = self.config.reward_kwargs
        if self.config.reward_manager.name != "dapo" or not config.overlong_buffer_cfg.enable:
            return batch
        penalty, extras = overlong_penalty(batch.row_sums(batch.mask), config), batch.extras
        if config.overlong_buffer_cfg.log:
            logged = {"overlong_reward": penalty, "overlong": penalty < 0}
            extras = extras | {name: objects(column.tolist()) for name, column in logged.items()}
        return batch.with_columns(scores=batch.scores + penalty, extras=extras)


def _traces(batch: Batch) -> Sequence[Trace | None]:
    return [None] * len(batch) if batch.traces is None else batch.traces.tolist()


def _turn_sum(trace: Trace | None) -> float:
    return sum(trace.turn_rewards) if trace else 0


def _is_unsampled(trace: Trace | None) -> bool:
    return trace is not None and not trace.replies


def _outage_text(subject: str, failures: int, episodes: int, first: Failure) -> str:
    return (
        f"{subject} failed on {failures} of {episodes} episodes, for a reason that retries did not "
        "mend and that does not seem to be the model's. Fix it, or raise reward.max_failure_ratio. "
        "If the model's replies are the cause, raise tandem.PolicyError for them. The first cause: "
        f"{first.last_line}"
    )


def _with_token_rewards(batch: Batch, fields: list[Fields]) -> tuple[Batch, list[Fields]]:
    """Move the rewards that a function has given to single tokens from the rows' fields into the
    batch."""
    if not any(TOKEN_REWARDS in row for row in fields):
        return batch, fields
    rewards = (
        np.zeros(len(batch.mask), np.float32)
        if batch.turn_rewards is None
        else batch.turn_rewards.copy()
    )
    for row, own, mask in zip(fields, batch.split(rewards), batch.split(batch.mask), strict=True):
        own[mask] += row.get(TOKEN_REWARDS, 0)
    rest = [{name: value for name, value in row.items() if name != TOKEN_REWARDS} for row in fields]
    return batch.with_columns(turn_rewards=rewards), rest


def overlong_penalty(sampled_tokens: Array, config: RewardKwargsConfig) -> Array:
    """Return DAPO's penalty, which grows linearly over the last tokens before the length limit."""
    buffer = config.overlong_buffer_cfg
    return np.minimum(
        0, buffer.penalty_factor * (config.max_resp_len - buffer.len - sampled_tokens) / buffer.len
    )
