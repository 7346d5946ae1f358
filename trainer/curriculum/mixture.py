"""Draw rows from several data sets, each with its share of every batch."""

import math
from fractions import Fraction

import numpy as np

from config.errors import UserError
from config.schema import DataConfig
from rollout.batch import Array
from trainer.storage.checkpoint import Progress


class Mixture:
    """An endless order of rows. Each data set goes through all of its rows before it repeats one.

    A data set of weight w has its turns at the times 0.5 / w, 1.5 / w and so on, and the order is
    that of all turns. It repeats itself, so any stretch that the weights divide has the exact
    shares.
    """

    def __init__(self, data_sets: Array, config: DataConfig, start: Progress) -> None:
        self._members = [
            np.flatnonzero(data_sets == number) for number in range(len(config.train_weights))
        ]
        for pattern, members in zip(config.train_files, self._members, strict=True):
            if not len(members):
                raise UserError(
                    f"data.train_weights: no training row of {pattern} is left. Remove it and its "
                    "weight."
                )
        self._weights = _as_whole_numbers(config.train_weights)
        self._config = config
        turns, _ = self._turns(start.prompts_drawn, 0)
        # Each data set goes on after the rows that it has given, even if the weights have changed.
        given = start.mixture_draws
        self._lead = given - turns if len(given) == len(turns) else np.zeros_like(turns)
        """How many more rows each data set has given than it has had turns."""

    def rows(self, start: int, count: int) -> Array:
        """Return the rows at these positions of the order."""
        earlier, chosen = self._turns(start, count)
        rows = np.zeros(count, dtype=int)
        for number in np.unique(chosen).tolist():
            places = np.flatnonzero(chosen == number)
            # Only positions before that of a resume, which are not used, could fall below zero.
            draws = np.maximum(0, earlier[number] + self._lead[number] + np.arange(len(places)))
            passes, within = np.divmod(draws, len(self._members[number]))
            orders = [self._order(number, own) for own in range(passes[0], passes[-1] + 1)]
            rows[places] = np.stack(orders)[passes - passes[0], within]
        return rows

    def draws(self, position: int) -> list[int]:
        """Return how many rows each data set has given before a position."""
        return (self._turns(position, 0)[0] + self._lead).tolist()

    def _turns(self, start: int, count: int) -> tuple[Array, Array]:
        """Return each data set's number of turns before `start`, and whose the next `count` are."""
        weights = self._weights
        shares = weights / weights.sum()
        margin = len(weights) + 1  # No data set is ever further from its share.
        firsts = np.maximum(0, (start * shares).astype(int) - margin)
        ends = ((start + count) * shares).astype(int) + margin
        owners = np.repeat(np.arange(len(weights)), ends - firsts)
        times = (np.concatenate(list(map(np.arange, firsts, ends))) + 0.5) / weights[owners]
        in_order = owners[np.argsort(times, kind="stable")]
        passed, coming = np.split(in_order, [start - firsts.sum()])
        return firsts + np.bincount(passed, minlength=len(weights)), coming[:count]

    def _order(self, number: int, passes: int) -> Array:
        members = self._members[number]
        generator = np.random.default_rng([self._config.seed or 0, number, passes])
        return generator.permutation(members) if self._config.shuffle else members


def _as_whole_numbers(weights: list[float]) -> Array:
    """Return weights in the same ratio whose turns tie exactly, unlike those of 0.1 and 0.3."""
    ratios = [Fraction(weight / min(weights)).limit_denominator(10**6) for weight in weights]
    scale = math.lcm(*(ratio.denominator for ratio in ratios))
    return np.array([float(ratio * scale) for ratio in ratios] if scale < 2**32 else weights)
