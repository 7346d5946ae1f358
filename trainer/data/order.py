"""Which rows each step trains on: a function of how many prompts have been drawn."""

import numpy as np

from config.errors import UserError
from config.schema import DataConfig, TrainerConfig
from trainer.storage.checkpoint import Progress


class PromptOrder:
    """Each epoch visits the rows in whole batches. The few left over get their turn in other epochs' orders."""

    def __init__(self, rows: int, data: DataConfig, trainer: TrainerConfig) -> None:
        if rows < data.train_batch_size:
            raise UserError(
                f"data.train_batch_size is {data.train_batch_size} prompts (global), but there are only {rows} "
                "training rows. Lower it, or add rows."
            )
        self.drawn = 0
        self._rows = rows
        self._data = data
        self._per_epoch = rows - rows % data.train_batch_size
        self._all_draws = self._per_epoch * trainer.total_epochs
        all_steps = self._all_draws // data.train_batch_size
        self.total_steps = min(all_steps, trainer.total_training_steps or all_steps)
        self._order = (-1, np.arange(0))

    @property
    def epoch(self) -> int:
        return self.drawn // self._per_epoch

    @property
    def left(self) -> int:
        """The prompts that the run's steps have yet to draw."""
        return max(0, self.total_steps * self._data.train_batch_size - self.drawn)

    def share_done(self, progress: Progress) -> float:
        """Dynamic sampling uses the prompts up before the steps."""
        used = progress.prompts_drawn - len(progress.backlog.draws)
        return max(progress.step / self.total_steps, used / self._all_draws)

    def ends_at(self, progress: Progress) -> bool:
        return self.share_done(progress) >= 1

    def take(self, count: int) -> dict[int, int]:
        """The next prompts: for each draw, its row."""
        rows = {group_id: self.row(group_id) for group_id in range(self.drawn, self.drawn + count)}
        self.drawn += len(rows)
        return rows

    def row(self, group_id: int) -> int:
        epoch, place = divmod(group_id, self._per_epoch)
        if not self._data.shuffle:
            return place
        if self._order[0] != epoch:
            self._order = (epoch, np.random.default_rng([self._data.seed or 0, epoch]).permutation(self._rows))
        return int(self._order[1][place])
