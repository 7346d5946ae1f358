"""Choose the rows that each step trains on, as a function of the seed and the number of prompts
taken so far."""

import math

import numpy as np

from config.errors import UserError
from config.schema import Config, DataConfig, TrainerConfig
from rollout.batch import Array
from trainer.data.mixture import Mixture
from trainer.data.prompts import PromptSet
from trainer.data.user_sampler import UserSampler
from trainer.storage.checkpoint import Progress


class PromptOrder:
    """The order in which a run visits the training rows.

    Each epoch consists of full batches. The few rows left over get their turn in the shuffles of
    other epochs.
    """

    def __init__(
        self, rows: int, data: DataConfig, trainer: TrainerConfig, mixture: Mixture | None = None
    ) -> None:
        if rows < data.train_batch_size:
            raise UserError(
                f"data.train_batch_size is {data.train_batch_size} prompts (global), but there are "
                f"only {rows} training rows. Lower it, or add rows."
            )
        self.prompts_taken = 0
        """The number of prompts taken so far, which is also the next group id."""
        self.sampler: UserSampler | None = None
        """If there is one, it chooses the rows, and an epoch is only a number of prompts."""
        self._rows, self._mixture = rows, mixture
        self._data = data
        self._per_epoch = rows - rows % data.train_batch_size
        self._total_prompts = self._per_epoch * trainer.total_epochs
        max_steps = self._total_prompts // data.train_batch_size
        self.total_steps = min(max_steps, trainer.total_training_steps or max_steps)
        self.expected_steps = self.total_steps
        """How many steps the run will have, as of the last call of `update_expected_steps`.
        Schedules span these."""
        self._shuffled_epoch, self._permutation = -1, np.arange(0)

    @staticmethod
    def of(prompts: PromptSet, config: Config) -> "PromptOrder":
        """Return the order without the user's sampler, or raise a `UserError` if the rows cannot
        fill a batch."""
        mixture = Mixture(prompts.data_sets(), config.data) if config.data.train_weights else None
        return PromptOrder(len(prompts), config.data, config.trainer, mixture)

    @property
    def epoch(self) -> int:
        return self.prompts_taken // self._per_epoch

    @property
    def prompts_left(self) -> int:
        """The number of prompts until the last epoch is over."""
        return max(0, self._total_prompts - self.prompts_taken)

    def fraction_done(self, progress: Progress) -> float:
        """Return the fraction of the run that is done.

        Dynamic sampling can run out of prompts before steps.
        """
        return max(progress.step / self.total_steps, _prompts_used(progress) / self._total_prompts)

    def update_expected_steps(self, progress: Progress) -> None:
        """Estimate the run's last step from the prompts that a step has used on average.

        Prompts that are filtered, skipped or dropped as stale end the data before `total_steps`.
        """
        if used := _prompts_used(progress):
            until_data_ends = math.ceil(progress.step * self._total_prompts / used)
            self.expected_steps = min(self.total_steps, max(until_data_ends, progress.step + 1))

    def ends_at(self, progress: Progress) -> bool:
        """Return whether a run that has made this progress is finished.

        A last epoch's slow groups are waited for.
        """
        return progress.step >= self.total_steps or (
            self.fraction_done(progress) >= 1 and not progress.backlog.draws
        )

    def resume(self, progress: Progress) -> None:
        """Go on from a checkpoint's place in the order."""
        self.prompts_taken = progress.prompts_drawn
        if self._mixture:
            self._mixture.resume(progress.prompts_drawn, progress.mixture_draws)

    def mixture_draws(self, prompts_taken: int) -> list[int]:
        """Return how many of that many prompts each data set of a mixture has given."""
        return self._mixture.draws(prompts_taken) if self._mixture else []

    def take(self, count: int) -> dict[int, int]:
        """Take the next `count` prompts, and return the row of each by its group id."""
        group_ids = range(self.prompts_taken, self.prompts_taken + count)
        rows = self.sampler.choose(count) if self.sampler else list(map(self.row, group_ids))
        self.prompts_taken += count
        return dict(zip(group_ids, rows, strict=True))

    def row(self, group_id: int) -> int:
        """Return the row that a group id stands for."""
        epoch, position = divmod(group_id, self._per_epoch)
        if self._shuffled_epoch != epoch:
            self._shuffled_epoch, self._permutation = epoch, self._rows_of(epoch)
        return int(self._permutation[position])

    def _rows_of(self, epoch: int) -> Array:
        if self._mixture:
            return self._mixture.rows(epoch * self._per_epoch, self._per_epoch)
        if not self._data.shuffle:
            return np.arange(self._rows)
        return np.random.default_rng([self._data.seed or 0, epoch]).permutation(self._rows)


def _prompts_used(progress: Progress) -> int:
    return progress.prompts_drawn - len(progress.backlog.draws)
