"""Score a batch of episodes, and decide what a failed call means."""

import functools
import math
import re
import time
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from config.errors import StopError
from config.log import log
from config.schema import RewardConfig, RewardKwargsConfig
from config.secrets import SHORTEST_SECRET, redacted
from reward.background import Result
from reward.function import TOKEN_REWARDS, Fields, Sample, read_result
from reward.pool import GIVEN_UP, RewardPool
from rollout.agents.trace import Trace
from rollout.batch import Array, Batch, objects
from rollout.tokenizer import Tokenizer
from trainer.console.bars import bar
from trainer.data.examples import Example
from trainer.episodes.reward_arguments import RewardArguments

NO_REWARD = "The agent gave no reward, and no built-in scorer can score its row. Set custom_reward_function.path."
ENDED_AT_LIMIT = (
    "An agent ran into a limit on turns or tokens before it gave a reward. Such an episode scores "
    "reward.failure_score, or 0 if that is not set."
)
CAUSES_SHOWN = 10
BACK_OFF = 4
CHECK_INTERVAL_S = 1.0
ModelScorer = Callable[[Sequence[Example], Sequence[str]], Array]
Calls = dict[int, Future[Result]]
"""The reward function's first call for some episodes, by their ids."""


@dataclass(frozen=True)
class Scoring:
    """What episodes are scored against."""

    examples: Mapping[int, Example]
    """The rows of the data, by group id."""
    tokenizer: Tokenizer
    all_by_model: bool = False
    """Whether a reward model, if there is one, also scores the rows that name a rule."""


class RestOfStep(NamedTuple):
    """The other episodes of a step that is scored in parts, and how many of them have failed."""

    episodes: int = 0
    failures: int = 0


@dataclass
class Scorer:
    """A scorer that routes each episode to its agent's reward, the reward function or the reward model."""

    config: RewardConfig
    pool: RewardPool
    check_workers: Callable[[], None]
    model: ModelScorer | None = None
    needs_scores: bool = True
    steps: tuple[int, int] = (0, 1)
    """The steps that are done, and all steps of the run."""
    _shown: set[str] = field(default_factory=set, init=False)
    _notes: set[str] = field(default_factory=set, init=False)

    def __post_init__(self) -> None:
        if not self.pool.is_loaded:
            self.pool.wait_until_ready()

    def begin(self, batch: Batch, scoring: Scoring) -> Calls:
        """Start the reward function on episodes that have just ended. One that takes batches waits for `add_scores`."""
        if self.pool.takes_batches:
            return {}
        samples = self._samples(batch, scoring, self._rows_by_style(batch, scoring)["rule"])
        futures = self._showing_failures(self.pool.background.submit(list(samples.values())))
        return dict(zip(batch.ids[list(samples)].tolist(), futures, strict=True))

    def is_settled(self, batch: Batch, scoring: Scoring, calls: Calls) -> bool:
        """Return whether `add_scores` would need no further call, and would find no failure."""
        rows = self._rows_by_style(batch, scoring)
        futures = [calls.get(episode_id) for episode_id in batch.ids[rows["rule"]].tolist()]
        if rows["model"] or not all(future and future.done() for future in futures):
            return False
        results = [*(future.result() for future in futures if future), *self._from_agents(batch, scoring).values()]
        return not any(isinstance(result, str) for result in results)

    def add_scores(
        self, batch: Batch, scoring: Scoring, calls: Calls | None = None, rest: RestOfStep | None = None
    ) -> Batch:
        """Add `scores`, and the other fields as `extras`. A failed row has the score NaN and no trained token.

        `calls` are those that `begin` has made. If the batch is one part of a step, the limit on failures applies to it
        together with the `rest`.
        """
        config = self.config
        fields = self._fields(batch, scoring, calls or {}, rest or RestOfStep())
        if batch.traces is not None:
            fields = [_with_turn_rewards(row, trace) for row, trace in zip(fields, batch.traces, strict=True)]
            self._show_notes(batch.traces)
        batch, fields = _with_token_rewards(batch, fields)
        fallback = np.nan if config.failure_score is None else config.failure_score
        scores = np.array([row.get("score", fallback) for row in fields], dtype=np.float64)
        names = dict.fromkeys(["score", *(name for row in fields for name in row)])
        extras = {name: objects([_without_secrets(row.get(name)) for row in fields]) for name in names}
        if config.reward_manager.name == "dapo" and config.reward_kwargs.overlong_buffer_cfg.enable:
            penalty = overlong_penalty(batch.response_lengths, config.reward_kwargs)
            scores += penalty
            if config.reward_kwargs.overlong_buffer_cfg.log:
                extras |= {"overlong_reward": objects(penalty.tolist()), "overlong": objects((penalty < 0).tolist())}
        return batch.with_columns(scores=scores, mask=batch.mask & batch.spread(~np.isnan(scores)), extras=extras)

    def _fields(self, batch: Batch, scoring: Scoring, calls: Calls, rest: RestOfStep) -> list[Fields]:
        """Return each row's reward fields, which are empty if its call has failed."""
        fields = self._tolerating_failures(self._from_agents(batch, scoring), len(batch), rest)
        rows = self._rows_by_style(batch, scoring)
        begun = {row: future for row in rows["rule"] if (future := calls.get(int(batch.ids[row])))}
        fields |= self._with_retries(rows["rule"], begun, functools.partial(self._samples, batch, scoring), rest)
        if self.model and (by_model := rows["model"]):
            examples = [scoring.examples[group_id] for group_id in batch.groups[by_model].tolist()]
            for row, score in zip(by_model, self.model(examples, batch.texts[by_model].tolist()).tolist(), strict=True):
                fields[row] = {"score": score, "reward_model": score} if math.isfinite(score) else {}
        return [fields.get(row, {"score": 0.0}) for row in range(len(batch))]

    def _rows_by_style(self, batch: Batch, scoring: Scoring) -> dict[str, list[int]]:
        """Return the rows that the reward function scores, under "rule", and those of the reward model."""
        rows: dict[str, list[int]] = defaultdict(list)
        by_agent = self._from_agents(batch, scoring)
        for row, group_id in enumerate(batch.groups.tolist()):
            if row not in by_agent:
                rows["model" if scoring.all_by_model and self.model else scoring.examples[group_id].style].append(row)
        return rows

    def _samples(self, batch: Batch, scoring: Scoring, rows: list[int]) -> dict[int, Sample]:
        if not rows:
            return {}
        groups = batch.groups.tolist()
        arguments = RewardArguments(batch, scoring.tokenizer, self.config, self.pool.arguments, self.steps)
        return {row: arguments.of(row, scoring.examples[groups[row]]) for row in rows}

    def _from_agents(self, batch: Batch, scoring: Scoring) -> dict[int, Result]:
        """Return the results of the rows whose agent has returned a reward, or has failed."""
        names = ("score", "acc") if self.config.use_reward_loop else ("score",)
        results: dict[int, Result] = {}
        groups = batch.groups.tolist()
        for row, trace in enumerate([] if batch.traces is None else batch.traces):
            if trace.failure or trace.reward is not None:
                results[row] = trace.failure or read_result(trace.reward, names)
            elif scoring.examples[groups[row]].style == "none" and self.needs_scores and not trace.rewards_turns:
                results[row] = {"score": self.config.failure_score or 0.0} if trace.ended_at_limit else NO_REWARD
                if trace.ended_at_limit:
                    trace.note(ENDED_AT_LIMIT)
        return results

    def _tolerating_failures(
        self, from_agents: dict[int, Result], episodes: int, rest: RestOfStep
    ) -> dict[int, Fields]:
        causes = [result for result in from_agents.values() if isinstance(result, str)]
        for cause in causes:
            self._show_once(cause)
        if len(causes) > self._tolerated(episodes, rest):
            failures, episodes = len(causes) + rest.failures, episodes + rest.episodes
            raise StopError(
                f"The agent failed on {failures} of {episodes} episodes. Fix it, or raise "
                f"reward.max_failure_ratio. The first cause: {causes[0].splitlines()[-1]:.500}"
            )
        return {row: {} if isinstance(result, str) else result for row, result in from_agents.items()}

    def _with_retries(
        self, rows: list[int], begun: Calls, samples_of: Callable[[list[int]], dict[int, Sample]], rest: RestOfStep
    ) -> dict[int, Fields]:
        """Call the reward function for these rows. `begun` holds the first call of some of them."""
        config, total, fields = self.config, len(rows) + rest.episodes, {row: Fields() for row in rows}
        failed, tolerated = dict.fromkeys(rows, ""), self._tolerated(len(rows), rest)
        for attempt in range(config.max_retries + 1):
            if attempt:
                seconds, begun = config.retry_wait_s * BACK_OFF ** (attempt - 1), {}
                log.warning("%d of %d reward calls failed. Trying them again in %g s.", len(failed), total, seconds)
                self._wait(seconds)
            samples = samples_of([row for row in failed if row not in begun])
            # Until the last attempt, a retry may still mend any number of failures.
            limit = tolerated if attempt == config.max_retries else total
            futures = self._showing_failures(self.pool.background.submit_batch(list(samples.values()), limit))
            for row, result in self._results(begun | dict(zip(samples, futures, strict=True))).items():
                if isinstance(result, str):
                    failed[row] = result
                else:
                    fields[row] = result
                    del failed[row]
            if len(failed) <= tolerated:
                return fields
        cause = next((cause for cause in failed.values() if cause != GIVEN_UP), GIVEN_UP)
        raise StopError(
            f"The reward function failed on {len(failed) + rest.failures} of {total} responses, also after "
            f"{config.max_retries} retries. Fix it, or raise reward.max_failure_ratio. "
            f"The first cause: {cause.splitlines()[-1]:.500}"
        )

    def _tolerated(self, episodes: int, rest: RestOfStep) -> float:
        return max(0, self.config.max_failure_ratio * (episodes + rest.episodes) - rest.failures)

    def _results(self, calls: Calls) -> dict[int, Result]:
        if pending := {future for future in calls.values() if not future.done()}:
            with bar("scoring", recurs=True) as show:
                while pending := wait(pending, CHECK_INTERVAL_S).not_done:
                    show(1 - len(pending) / len(calls))
                    self.check_workers()
        return {row: future.result() for row, future in calls.items()}

    def _showing_failures(self, futures: list[Future[Result]]) -> list[Future[Result]]:
        """Have each new kind of failure shown as soon as it happens."""

        def show(future: Future[Result]) -> None:
            if not future.exception() and isinstance(result := future.result(), str) and result != GIVEN_UP:
                self._show_once(result)

        for future in futures:
            future.add_done_callback(show)
        return futures

    def _wait(self, seconds: float) -> None:
        pauses = math.ceil(seconds)
        for _ in range(pauses):
            time.sleep(seconds / pauses)
            self.check_workers()

    def _show_notes(self, traces: Array) -> None:
        for note in dict.fromkeys(note for trace in traces for note in trace.notes if note not in self._notes):
            self._notes.add(note)
            log.warning("note: %s", note)

    def _show_once(self, cause: str) -> None:
        # An exception's text often quotes the response, so the same place in the code counts as the same cause.
        kind = "".join(re.findall(r'File ".*", line \d+', cause)) or cause
        if kind not in self._shown and len(self._shown) < CAUSES_SHOWN:
            self._shown.add(kind)
            log.warning("A reward call failed; later ones like it are only counted in reward/failures.\n%.5000s", cause)


def _with_token_rewards(batch: Batch, fields: list[Fields]) -> tuple[Batch, list[Fields]]:
    """Move the rewards that a function has given to single tokens from the rows' fields into the batch."""
    if not any(TOKEN_REWARDS in row for row in fields):
        return batch, fields
    rewards = np.zeros(len(batch.mask), np.float32) if batch.turn_rewards is None else batch.turn_rewards.copy()
    for row, own, mask in zip(fields, batch.split(rewards), batch.split(batch.mask), strict=True):
        own[mask] += row.get(TOKEN_REWARDS, 0)
    rest = [{name: value for name, value in row.items() if name != TOKEN_REWARDS} for row in fields]
    return batch.with_columns(turn_rewards=rewards), rest


def _with_turn_rewards(fields: Fields, trace: Trace) -> Fields:
    """Return a row's fields with the rewards of its turns in its score, unless its scoring has failed."""
    return fields | {"score": fields["score"] + sum(trace.turn_rewards)} if fields and trace.turn_rewards else fields


def _without_secrets(value: Any) -> Any:
    """Hide the secrets in a field, which may quote a judge's error with its URL or key."""
    if isinstance(value, dict):
        return {name: _without_secrets(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_without_secrets, value))
    return redacted(value) if isinstance(value, str) and len(value) >= SHORTEST_SECRET else value


def overlong_penalty(lengths: Array, config: RewardKwargsConfig) -> Array:
    """Return DAPO's penalty, which grows linearly over the last tokens before the length limit."""
    buffer = config.overlong_buffer_cfg
    return np.minimum(0, buffer.penalty_factor * (config.max_resp_len - buffer.len - lengths) / buffer.len)
