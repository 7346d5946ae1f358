"""How long a run is, and the order of its rows: a function of the seed and of a group's id."""

import functools
import math
import sys
from collections import defaultdict
from collections.abc import Collection
from typing import Any

import numpy as np

from config.errors import UserError
from config.schema import Config, DataConfig, TrainerConfig
from rollout.batch import Array, Batch
from trainer.curriculum.base import Curriculum, Demand, Group, Verdict, known
from trainer.curriculum.mixture import Mixture
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.monitoring.metrics import MOST_SOURCES, Metrics
from trainer.storage.checkpoint import Progress


class RunLength:
    """The end of a run: its last step or the end of its last epoch, whichever comes first.

    Each epoch consists of full batches. The few rows left over get their turn in the shuffles of
    other epochs.
    """

    def __init__(self, rows: int, batch_size: int, trainer: TrainerConfig) -> None:
        if rows < batch_size:
            raise UserError(
                f"data.train_batch_size is {batch_size} prompts (global), but there are only "
                f"{rows} training rows. Lower it, or add rows."
            )
        self.epoch_prompts = rows - rows % batch_size
        self.total_prompts = self.epoch_prompts * trainer.total_epochs
        most_steps = self.total_prompts // batch_size
        self.total_steps = min(most_steps, trainer.total_training_steps or most_steps)

    @classmethod
    def of(cls, config: Config, rows: MixedRows) -> "RunLength":
        """Return the length of a run on these training rows."""
        return cls(rows.trained_count, config.data.train_batch_size, config.trainer)

    def epoch(self, progress: Progress) -> int:
        return progress.prompts_drawn // self.epoch_prompts

    def fraction_done(self, progress: Progress) -> float:
        return max(progress.step / self.total_steps, _prompts_used(progress) / self.total_prompts)

    def expected_steps(self, progress: Progress) -> int:
        """Estimate the run's last step from the prompts that a step has used on average.

        Prompts that are filtered, skipped or dropped as stale end the data before `total_steps`.
        Schedules span this estimate.
        """
        if not (used := _prompts_used(progress)):
            return self.total_steps
        until_data_ends = math.ceil(progress.step * self.total_prompts / used)
        return min(self.total_steps, max(until_data_ends, progress.step + 1))

    def ends_at(self, progress: Progress) -> bool:
        """Return whether the run is finished. A last epoch's slow groups are waited for."""
        is_used_up = self.fraction_done(progress) >= 1 and not progress.backlog.draws
        return is_used_up or progress.step >= self.total_steps


class Order(Curriculum):
    """The innermost curriculum. It keeps every group, and reports which sources had signal."""

    def __init__(
        self,
        rows: PromptSet,
        data: DataConfig,
        trainer: TrainerConfig,
        group_size: int,
        start: Progress,
    ) -> None:
        self._rows = rows
        self._data = data
        # One of several environments repeats its rows for as long as the run wants them.
        self._epoch_prompts, self._total_prompts = len(rows), sys.maxsize
        if not rows.membership.name:
            length = RunLength(len(rows), data.train_batch_size, trainer)
            self._epoch_prompts, self._total_prompts = length.epoch_prompts, length.total_prompts
        self._first_id = start.first_id
        self._group_size = group_size
        self._drawn = start.prompts_drawn
        self._mixture = Mixture(rows.data_sets(), data, start) if data.train_weights else None
        self._rows_of = functools.lru_cache(maxsize=1)(self._shuffled)
        self._scores_by_source: dict[str, list[Array]] = defaultdict(list)

    def wanted(self, demand: Demand) -> int:
        # Once the last epoch is over, prompts are drawn only to fill this step's batch.
        left = self._total_prompts - self._drawn
        return min(demand.room, max(left, demand.lacking))

    def draw(self, count: int, step: int) -> list[Group]:
        next_id = self._first_id + self._drawn
        group_ids = range(next_id, next_id + count)
        self._drawn += count
        return [Group(key, self.row(key), self._group_size, step) for key in group_ids]

    def judge(self, groups: list[Group], held: Collection[Group], step: int) -> Verdict:
        return Verdict(dropped=[], grown={})

    def release(self, group: Group, step: int) -> None:
        for source in self._rows.source_names([group.row]) or ():
            self._scores_by_source[source].append(known(group.scored.scores))

    def end_step(self, batch: Batch, surplus: int, step: int) -> Metrics:
        metrics = {}
        for source, groups in list(self._scores_by_source.items())[:MOST_SOURCES]:
            # A lone response is compared with its source's others.
            compared = groups if self._group_size > 1 else [np.concatenate(groups)]
            lacks_signal = [len(set(scores)) < 2 for scores in compared]
            metrics[f"source/{source}/groups"] = float(len(groups))
            metrics[f"source/{source}/no_signal_ratio"] = float(np.mean(lacks_signal))
        self._scores_by_source.clear()
        return metrics

    def state_dict(self) -> dict[str, Any]:
        return {
            "first_id": self._first_id,
            "prompts_drawn": self._drawn,
            "mixture_draws": self._mixture.draws(self._drawn) if self._mixture else [],
        }

    def row(self, group_id: int) -> int:
        """Return the row that a group id stands for."""
        epoch, position = divmod(group_id - self._first_id, self._epoch_prompts)
        return int(self._rows_of(epoch)[position])

    def _shuffled(self, epoch: int) -> Array:
        if self._mixture:
            count = self._epoch_prompts
            return self._mixture.rows(epoch * count, count)
        if not self._data.shuffle:
            return np.arange(len(self._rows))
        return np.random.default_rng([self._data.seed or 0, epoch]).permutation(len(self._rows))


def _prompts_used(progress: Progress) -> int:
    return progress.prompts_drawn - len(progress.backlog.draws)
