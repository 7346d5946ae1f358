"""Count each source's groups that have signal, including those that a filter has dropped."""

from collections import defaultdict

import numpy as np

from rollout.batch import Array
from trainer.monitoring.metrics import MOST_SOURCES, Metrics


class SourceSignal:
    """The scores of the groups that have left the buffer in one step, by their source."""

    def __init__(self, group_size: int) -> None:
        self._has_groups = group_size > 1
        self._scores: dict[str, list[Array]] = defaultdict(list)

    def add(self, source: str, scores: Array) -> None:
        if source in self._scores or len(self._scores) < MOST_SOURCES:
            self._scores[source].append(scores[~np.isnan(scores)])

    def take_metrics(self) -> Metrics:
        """Return the counts since the last call.

        A lone response is compared with its source's others.
        """
        metrics = {}
        for source, groups in self._scores.items():
            compared = groups if self._has_groups else [np.concatenate(groups)] * len(groups)
            metrics[f"source/{source}/groups"] = float(len(groups))
            metrics[f"source/{source}/no_signal_ratio"] = float(
                np.mean([len(set(scores)) < 2 for scores in compared])
            )
        self._scores.clear()
        return metrics
