"""Draw rows from several data sets, each with its share of every batch."""

import math
from fractions import Fraction

import numpy as np

from config.errors import UserError
from config.schema import DataConfig
from rollout.batch import Array

GOLDEN_RATIO = (5**0.5 - 1) / 2
POSITIONS_AT_ONCE = 2**20


class Mixture:
    """An endless order of rows. Each data set goes through all of its rows before it repeats one.

    A data set of weight w has its turns at the times 0.5 / w, 1.5 / w and so on, and the order is
    that of all turns. It repeats itself, so any stretch that the weights divide has the exact
    shares.
    """

    def __init__(self, data_sets: Array, config: DataConfig) -> None:
        self._members = [
            np.flatnonzero(data_sets == number) for number in range(len(config.train_weights))
        ]
        for pattern, members in zip(config.train_files, self._members, strict=True):
            if not len(members):
                raise UserError(
                    f"data.train_weights: no training row of {pattern} is left. Remove it and its "
                    "weight."
                )
        self._weights, self._config = _as_whole_numbers(config.train_weights), config
        self._lead = np.zeros(len(self._members), dtype=int)
        """How many more rows each data set has given than it has had turns, as a resume has
        found."""

    def rows(self, start: int, count: int) -> Array:
        """Return the rows at these positions of the order."""
        (earlier, chosen), rows = self._turns(start, count), np.zeros(count, dtype=int)
        for number, members in enumerate(self._members):
            places = np.flatnonzero(chosen == number)
            # Only positions before that of a resume, which are not used, could fall below zero.
            draws = np.maximum(0, earlier[number] + self._lead[number] + np.arange(len(places)))
            passes, within = np.divmod(draws, len(members))
            if len(places):
                orders = np.stack(
                    [self._order(number, own) for own in range(passes[0], passes[-1] + 1)]
                )
                rows[places] = orders[passes - passes[0], within]
        return rows

    def draws(self, position: int) -> list[int]:
        """Return how many rows each data set has given before a position."""
        return (self._turns(position, 0)[0] + self._lead).tolist()

    def resume(self, position: int, draws: list[int]) -> None:
        """Let each data set go on after the rows that it has given, even if the weights have
        changed."""
        draws = draws or self._draws_in_format_3(position)
        if len(draws) == len(self._members):
            self._lead = np.array(draws) - self._turns(position, 0)[0]

    def _turns(self, start: int, count: int) -> tuple[Array, Array]:
        """Return each data set's number of turns before `start`, and whose the next `count` are."""
        shares, margin = self._weights / self._weights.sum(), len(self._weights) + 1
        # No data set is ever further from its share than this margin.
        firsts = np.maximum(0, (start * shares).astype(int) - margin)
        ends = ((start + count) * shares).astype(int) + margin
        turns = [np.arange(first, end) for first, end in zip(firsts, ends, strict=True)]
        times = np.concatenate(
            [(own + 0.5) / weight for own, weight in zip(turns, self._weights, strict=True)]
        )
        owners = np.repeat(np.arange(len(turns)), ends - firsts)[np.argsort(times, kind="stable")]
        passed = start - firsts.sum()
        return firsts + np.bincount(owners[:passed], minlength=len(turns)), owners[
            passed : passed + count
        ]

    def _draws_in_format_3(self, position: int) -> list[int]:
        """Return the draws of a checkpoint that lacks them.

        It chose by multiples of the golden ratio.
        """
        weights, draws = self._config.train_weights, np.zeros(len(self._members), dtype=int)
        bounds = np.cumsum(weights)[:-1] / sum(weights)
        for first in range(0, position, POSITIONS_AT_ONCE):
            multiples = (
                np.arange(first + 1, min(first + POSITIONS_AT_ONCE, position) + 1) * GOLDEN_RATIO
            )
            draws += np.bincount(np.searchsorted(bounds, multiples % 1), minlength=len(draws))
        return draws.tolist()

    def _order(self, number: int, passes: int) -> Array:
        members, config = self._members[number], self._config
        return (
            np.random.default_rng([config.seed or 0, number, passes]).permutation(members)
            if config.shuffle
            else members
        )


def _as_whole_numbers(weights: list[float]) -> Array:
    """Return weights in the same ratio whose turns tie exactly, as those of 0.1 and 0.3 would
    not."""
    ratios = [Fraction(weight / min(weights)).limit_denominator(10**6) for weight in weights]
    scale = math.lcm(*(ratio.denominator for ratio in ratios))
    return np.array([float(ratio * scale) for ratio in ratios] if scale < 2**32 else weights)
