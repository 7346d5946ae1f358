"""DAPO's dynamic sampling: groups whose responses all score the same are replaced by new ones."""

import math

import numpy as np

from config.errors import StopError, UserError
from config.log import log
from config.schema import AlgorithmConfig
from rollout.batch import Array, Batch, as_numbers
from rollout.groups import Groups
from trainer.episodes.failed_episodes import of_kind
from trainer.monitoring.metrics import Metrics

FILTER = "algorithm.filter_groups"
SCORE_METRICS = (None, "seq_reward", "seq_final_reward")
# Sampling gives up once this many prompts in a row, or all that there are, have had no signal.
MAX_PROMPTS_WITHOUT_SIGNAL = 1000


class SignalFilter:
    """The filter of one step.

    It says which groups have signal, and when the step should stop looking for more.
    """

    def __init__(
        self, config: AlgorithmConfig, group_size: int, round_size: int, rows: int
    ) -> None:
        self.judged = 0
        self._config, self._key = config.filter_groups, config.filter_key
        self._group_size, self._round_size, self._rows = group_size, round_size, rows
        self._kept = 0
        self._without_signal = 0.0
        """The responses since the last signal, counted in full groups."""
        self._last_scores, self._last_failures = np.zeros(0), 0

    def compared(self, batch: Batch) -> Array:
        """Return the value of each row that is compared within its group.

        It is NaN where the reward has failed.
        """
        metric = self._config.metric
        if metric in SCORE_METRICS:
            return batch.scores
        if metric in batch.extras:
            return as_numbers(batch.extras[metric])
        # An episode that is left out has no fields.
        if all(score is None for score in batch.extras["score"]):
            return np.full(len(batch), np.nan)
        known = ", ".join(batch.extras)
        raise UserError(
            f"{FILTER}.metric: the reward function returns no {metric}. It has: {known}."
        )

    def with_signal(self, batch: Batch) -> set[int]:
        """Return the ids of the batch's groups that have signal."""
        return set(batch.groups[Groups(batch).differ(self.compared(batch))].tolist())

    def judge(self, batch: Batch) -> list[int]:
        """Count groups that will get no further response, and return the ids of those without
        signal."""
        kept = self.with_signal(batch)
        self.judged, self._kept = self.judged + len(batch.prompts), self._kept + len(kept)
        self._without_signal = 0 if kept else self._without_signal + len(batch) / self._group_size
        self._last_scores = batch.scores[~np.isnan(batch.scores)]
        self._last_failures = int(of_kind(batch, "policy").sum())
        return [group_id for group_id in batch.prompts if group_id not in kept]

    @property
    def has_given_up(self) -> bool:
        if 0 < self._config.max_num_gen_batches <= self.judged // self._round_size:
            return True
        return self._without_signal >= min(MAX_PROMPTS_WITHOUT_SIGNAL, self._rows)

    def conclude(self, found: int, wanted: int) -> Metrics:
        """Return the step's metrics.

        Raise if it has found no group with signal, and warn if too few.
        """
        rounds = math.ceil(self.judged / self._round_size)
        if not found:
            lately = (
                f", lately {self._last_scores.mean():g} on average"
                if len(self._last_scores)
                else ""
            )
            lately += (
                f", and {self._last_failures} of the latest have failed"
                if self._last_failures
                else ""
            )
            raise StopError(
                f"{self._key}: no group has any signal. In each of {self.judged} prompts all "
                f"responses scored the same{lately}. Check the reward function and the responses' "
                "length, or use data that the model sometimes solves."
            )
        if found < wanted:
            text = (
                f"{rounds} round(s) gave only {found} of {wanted} prompts with signal; this step "
                "trains on those."
            )
            log.warning("%s: %s", self._key, text)
        filtered = self.judged - self._kept
        return {
            "train/num_gen_batches": rounds,
            "train/filtered_groups_ratio": filtered / max(self.judged, 1),
            "training/filter_groups/evicted_samples": filtered,
        }
