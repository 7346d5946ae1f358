"""Score and count failed episodes.

A loss must never do better than an episode that has finished.
"""

import threading
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from rollout.batch import Array, Batch, as_numbers, objects
from trainer.episodes.missing_endings import LOWEST_ENDING, ending_charges
from trainer.judge.costs import judge_costs
from trainer.monitoring.metrics import Metrics

CAUSE, KIND = "failure", "failure_kind"
"""The fields of a failed episode."""
UNSAMPLED = "unsampled"
"""The `KIND` of an episode in which the model was never asked. It is left out, but has not
failed."""
LOWEST_SCORE = "reward/lowest_score"


def of_kind(batch: Batch, *kinds: str | None) -> Array:
    """Return which rows have failed in one of these ways."""
    each = batch.extras.get(KIND, [None] * len(batch))
    return np.array([kind in kinds for kind in each], dtype=bool)


def kinds_of(batch: Batch) -> Counter[str | None]:
    return Counter(batch.extras.get(KIND, [None] * len(batch)))


def failure_metrics(kinds: Counter[str | None]) -> Metrics:
    metrics: Metrics = {
        "reward/episodes": kinds.total(),
        "reward/failures": kinds["policy"] + kinds["infrastructure"],
        "reward/policy_failures": kinds["policy"],
        "reward/infrastructure_failures": kinds["infrastructure"],
    }
    return metrics | ({"reward/unsampled_episodes": kinds[UNSAMPLED]} if kinds[UNSAMPLED] else {})


class FailedEpisodes:
    """What the episodes of a run, or of one validation, have shown that a loss must score.

    A policy whose every losing episode crashes would otherwise leave no finished one to compare
    with.
    """

    def __init__(
        self, failure_score: float | None = None, compared_fields: Metrics | None = None
    ) -> None:
        """`compared_fields` rank the responses of a group beside the score, with their weights."""
        self.lowest_score = 0.0
        self.counts: Counter[str | None] = Counter()
        """The episodes since the last call of `take_metrics`, by their `KIND`."""
        self._judge_costs: Counter[str] = Counter()
        self._failure_score, self._compared = failure_score, compared_fields or {}
        self._endings: Metrics = {}
        self._numeric_fields: dict[str, dict[str, None]] = defaultdict(dict)
        """The numeric fields that each data source has had."""
        self._lock = threading.Lock()  # Both of the scheduler's threads may be in `add`.

    def resume(self, metrics: Metrics) -> None:
        """Go on from the step that has logged these metrics."""
        self.lowest_score = metrics.get(LOWEST_SCORE, 0.0)
        self._endings = {name: metrics[name] for name in metrics if name.startswith(LOWEST_ENDING)}

    def add(self, batch: Batch, sources: Sequence[str], agent_weight: float = 1) -> Batch:
        """Count newly scored episodes, and return them with the scores and fields of their losses.

        A loss arrives with its penalties as its score, and without fields.
        """
        with self._lock:
            return self._add(batch, sources, agent_weight)

    def _add(self, batch: Batch, sources: Sequence[str], agent_weight: float) -> Batch:
        self.counts += kinds_of(batch)
        self._judge_costs.update(judge_costs(batch))
        batch = self._with_missing_endings(batch, sources, agent_weight)
        finished = batch.scores[of_kind(batch, None)]
        self.lowest_score = float(finished.min(initial=self.lowest_score))
        for name in (name for name in batch.extras if name != "pred"):  # A loss has no vote.
            numeric_rows = np.flatnonzero(np.isfinite(as_numbers(batch.extras[name])))
            for source in {sources[row] for row in numeric_rows}:
                self._numeric_fields[source][name] = None
        extras = dict(batch.extras)
        for row in np.flatnonzero(of_kind(batch, "policy")):
            for name in (*self._numeric_fields[sources[row]], *self._compared):
                column = extras.setdefault(name, np.full(len(batch), None))
                column[row] = 0.0 if column[row] is None else column[row]
        return self.with_lowest_scores(batch.with_columns(extras=extras))

    def with_lowest_scores(self, batch: Batch) -> Batch:
        """Lower the losses to the lowest score so far.

        Episodes that were scored apart need this once they meet.
        """
        if not (is_loss := of_kind(batch, "policy")).any():
            return batch
        given = self._failure_score
        lowered = np.minimum(batch.scores, self.lowest_score) if given is None else given
        scores, extras = np.where(is_loss, lowered, batch.scores), dict(batch.extras)
        for name in {"acc", *self._compared} & extras.keys():
            numbers, is_cost = as_numbers(extras[name]), self._compared.get(name, 1) < 0
            worst = np.nanmax(numbers, initial=0) if is_cost else np.nanmin(numbers, initial=0)
            extras[name] = np.where(is_loss & np.isfinite(numbers), worst, extras[name])
        extras["score"] = np.where(is_loss, objects(scores.tolist()), extras["score"])
        return batch.with_columns(scores=scores, extras=extras)

    def take_metrics(self) -> Metrics:
        """Return the counts since the last call.

        They include the groups that a filter has dropped.
        """
        counts, self.counts = self.counts, Counter()
        costs, self._judge_costs = self._judge_costs, Counter()
        return failure_metrics(counts) | costs | self.state

    @property
    def state(self) -> Metrics:
        """What `resume` reads."""
        return {LOWEST_SCORE: self.lowest_score} | self._endings

    def _with_missing_endings(self, batch: Batch, sources: Sequence[str], weight: float) -> Batch:
        traces = [] if batch.traces is None else batch.traces.tolist()
        if not traces:
            return batch
        charges = weight * ending_charges(traces, sources, self._endings)
        if not charges.any():
            return batch
        charged = objects((as_numbers(batch.extras["score"]) + charges).tolist())
        scores = batch.scores + charges
        field = np.where(scores < batch.scores, charged, batch.extras["score"])
        return batch.with_columns(scores=scores, extras=batch.extras | {"score": field})
