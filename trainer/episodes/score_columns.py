"""Write what the rewards have made of each episode into the columns of its batch."""

from collections.abc import Mapping, Sequence

import numpy as np

from config.failures import Failure
from config.log import warn_once
from config.schema import RewardConfig
from config.secrets import KnownSecrets, redacted
from reward.function import TOKEN_REWARDS, Fields, Result
from reward.pending import Verdict
from rollout.batch import Batch, objects
from rollout.chat.trace import Trace
from trainer.episodes.failed_episodes import CAUSE, KIND, UNSAMPLED
from trainer.episodes.reward_terms import turn_sum
from trainer.judge.costs import COST

MOST_FIELDS = 256
"""Each of a run's reward fields becomes a column and metrics, so there is a limit."""
LENGTH_PENALTY = "length_penalty"


class ScoreColumns:
    """The writer of `scores`, `extras` and `turn_rewards`. It adds the penalties for length."""

    def __init__(self, config: RewardConfig) -> None:
        self._config = config
        self._field_names = {"score", "acc", "pred", "feedback", TOKEN_REWARDS}

    def add(self, batch: Batch, results: list[Result], verdicts: Mapping[int, Verdict]) -> Batch:
        """Return the batch with each row's result. The judge's `verdicts` are given by row."""
        fields = list(map(self._fields, results, traces_of(batch)))
        for row, verdict in verdicts.items():
            fields[row][COST] = verdict.cost
        # A field may quote a judge's error, with its URL or key.
        fields = KnownSecrets().hide(fields)
        if batch.turn_rewards is not None:
            batch = batch.with_columns(turn_rewards=batch.turn_rewards * self._config.agent_weight)
        batch, fields = _with_token_rewards(batch, fields)
        names = dict.fromkeys(["score", *(name for row in fields for name in row)])
        batch = batch.with_columns(
            scores=np.array([row.get("score", np.nan) for row in fields], dtype=np.float64),
            extras={name: objects([row.get(name) for row in fields]) for name in names},
        )
        return self._with_overlong_penalty(self._with_length_penalty(batch))

    def _fields(self, result: Result, trace: Trace | None) -> Fields:
        """Return a row's fields.

        A loss keeps what its turns have cost, and nothing that they have earned.
        """
        if trace:
            for note in trace.notes:
                warn_once(note, "note: %s", note)
        if isinstance(result, Failure):
            fields: Fields = {KIND: result.kind, CAUSE: redacted(result.last_line)}
            costs = min(0.0, self._config.agent_weight * turn_sum(trace))
            return fields | {"score": costs} if result.kind == "policy" else fields
        if is_unsampled(trace):
            return {KIND: UNSAMPLED}
        return self._within_limit(_without(result, KIND))

    def _within_limit(self, fields: Fields) -> Fields:
        for name in fields:
            if len(self._field_names) < MOST_FIELDS:
                self._field_names.add(name)
            elif name not in self._field_names:
                warn_once(
                    "reward fields",
                    "warning: The rewards have over %d different fields, so further ones such as "
                    "%.60r are dropped. Give a field the same name in every row.",
                    MOST_FIELDS,
                    name,
                )
        return {name: value for name, value in fields.items() if name in self._field_names}

    def _with_length_penalty(self, batch: Batch) -> Batch:
        if not self._config.length_penalty:
            return batch
        penalty = -self._config.length_penalty * batch.row_sums(batch.sampled)
        extras = batch.extras | {LENGTH_PENALTY: objects(penalty.tolist())}
        return batch.with_columns(scores=batch.scores + penalty, extras=extras)

    def _with_overlong_penalty(self, batch: Batch) -> Batch:
        """Add DAPO's penalty, which grows linearly over the last tokens before the length limit."""
        config = self._config.reward_kwargs
        buffer = config.overlong_buffer_cfg
        if self._config.reward_manager.name != "dapo" or not buffer.enable:
            return batch
        room = config.max_resp_len - buffer.len - batch.row_sums(batch.mask)
        penalty = np.minimum(0, buffer.penalty_factor * room / buffer.len)
        extras = batch.extras
        if buffer.log:
            logged = {"overlong_reward": penalty, "overlong": penalty < 0}
            extras = extras | {name: objects(column.tolist()) for name, column in logged.items()}
        return batch.with_columns(scores=batch.scores + penalty, extras=extras)


def _without(fields: Fields, unwanted: str) -> Fields:
    return {name: value for name, value in fields.items() if name != unwanted}


def traces_of(batch: Batch) -> Sequence[Trace | None]:
    return [None] * len(batch) if batch.traces is None else batch.traces.tolist()


def is_unsampled(trace: Trace | None) -> bool:
    return trace is not None and not trace.replies


def _with_token_rewards(batch: Batch, fields: list[Fields]) -> tuple[Batch, list[Fields]]:
    """Move the rewards that a function gave to single tokens from the fields into the batch."""
    if not any(TOKEN_REWARDS in row for row in fields):
        return batch, fields
    of_turns = batch.turn_rewards
    rewards = np.zeros(len(batch.mask), np.float32) if of_turns is None else of_turns.copy()
    for row, own, mask in zip(fields, batch.split(rewards), batch.split(batch.mask), strict=True):
        own[mask] += row.get(TOKEN_REWARDS, 0)
    other_fields = [_without(row, TOKEN_REWARDS) for row in fields]
    return batch.with_columns(turn_rewards=rewards), other_fields
