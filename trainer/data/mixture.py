"""Draw rows from several data sets, each with its share of every batch."""

import numpy as np

from config.errors import UserError
from config.schema import DataConfig
from rollout.batch import Array

# Multiples of this number spread over the unit interval as evenly as any can, however few consecutive ones are taken.
GOLDEN_RATIO = (5**0.5 - 1) / 2


class Mixture:
    """An endless order of rows. Each data set goes through all of its rows before it repeats one."""

    def __init__(self, data_sets: Array, config: DataConfig) -> None:
        self._members = [np.flatnonzero(data_sets == number) for number in range(len(config.train_weights))]
        for pattern, members in zip(config.train_files, self._members, strict=True):
            if not len(members):
                raise UserError(f"data.train_weights: no training row of {pattern} is left. Remove it and its weight.")
        self._bounds = np.cumsum(config.train_weights)[:-1] / sum(config.train_weights)
        self._config = config

    def rows(self, start: int, count: int) -> Array:
        """Return the rows at these positions of the order."""
        earlier = np.zeros(len(self._members), dtype=int)
        for first in range(0, start, count):
            earlier += np.bincount(self._chosen(first, min(first + count, start)), minlength=len(earlier))
        chosen, rows = self._chosen(start, start + count), np.zeros(count, dtype=int)
        for number, members in enumerate(self._members):
            places = np.flatnonzero(chosen == number)
            passes, within = np.divmod(earlier[number] + np.arange(len(places)), len(members))
            if len(places):
                orders = np.stack([self._order(number, own) for own in range(passes[0], passes[-1] + 1)])
                rows[places] = orders[passes - passes[0], within]
        return rows

    def _chosen(self, start: int, end: int) -> Array:
        return np.searchsorted(self._bounds, np.arange(start + 1, end + 1) * GOLDEN_RATIO % 1)

    def _order(self, number: int, passes: int) -> Array:
        members, config = self._members[number], self._config
        return (
            np.random.default_rng([config.seed or 0, number, passes]).permutation(members)
            if config.shuffle
            else members
        )
