"""Statistics within the groups of a batch. A group is the responses to one prompt."""

import numpy as np

from rollout.batch import Array, Batch


class Groups:
    """A view of a batch by group. Every argument and result has one value per row."""

    def __init__(self, batch: Batch) -> None:
        _, first, self._group, counts = np.unique_all(batch.groups)
        self._first = first[self._group]
        self.size = counts[self._group]

    def sum(self, values: Array) -> Array:
        return np.bincount(self._group, values)[self._group]

    def max(self, values: Array) -> Array:
        highest = np.full(len(values), -np.inf)
        np.maximum.at(highest, self._group, values)
        return highest[self._group]

    def differ(self, values: Array) -> Array:
        """Return whether the row's group holds two different values, ignoring NaN."""
        highest = self.max(np.nan_to_num(values, nan=-np.inf))
        lowest = -self.max(np.nan_to_num(-1 * values, nan=-np.inf))
        return highest > lowest

    def centred(self, scores: Array, weights: Array | None = None) -> Array:
        """Subtract the group's (weighted) mean from each score.

        A group of one has no baseline and keeps its score.

        Shifting by the group's first score beforehand makes the result exactly zero where all
        scores are equal.
        """
        weights = np.ones(len(scores)) if weights is None else weights
        shifted = scores - scores[self._first]
        mean = self.sum(shifted * weights) / np.maximum(self.sum(weights), 1)
        return np.where(self.size > 1, shifted - mean, scores)

    def std(self, scores: Array) -> Array:
        """Return the sample standard deviation of the row's group, or 1 for a group of one."""
        variance = self.sum(self.centred(scores) ** 2) / np.maximum(self.size - 1, 1)
        return np.where(self.size > 1, np.sqrt(variance), 1)
