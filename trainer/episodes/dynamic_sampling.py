"""DAPO's dynamic sampling: groups whose responses all score the same are replaced by new ones."""

import itertools

import numpy as np

from config.errors import StopError, UserError
from config.log import log
from config.schema import FilterGroupsConfig
from rollout.batch import Array, Batch
from rollout.groups import Groups
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.episodes.sampler import Sampler
from trainer.episodes.source import Prepare, RolloutSource
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import as_numbers

FILTER = "algorithm.filter_groups"
# Sampling gives up once this many prompts in a row, or all that there are, have had no signal.
MAX_PROMPTS_WITHOUT_SIGNAL = 1000


class DynamicSamplingSource(RolloutSource):
    """A source that samples in rounds, until it has a batch of groups whose scores differ."""

    def __init__(
        self, sampler: Sampler, prompts: PromptSet, order: PromptOrder, prepare: Prepare, config: FilterGroupsConfig
    ) -> None:
        super().__init__(sampler, prompts, order, prepare)
        self._config = config

    def _episodes(self, meter: Meter) -> Batch:
        wanted = self._data.train_batch_size
        size, patience = self._data.gen_batch_size or wanted, min(MAX_PROMPTS_WITHOUT_SIGNAL, len(self.prompts))
        kept: list[Batch] = []
        groups = without_signal = 0
        for rounds in itertools.count(1):
            batch = self._sample(size, meter)
            kept.append(batch.take(self._has_signal(batch)))
            groups += len(kept[-1].prompts)
            without_signal = 0 if len(kept[-1]) else without_signal + size
            if groups >= wanted or rounds == self._config.max_num_gen_batches or without_signal >= patience:
                break
        if not groups:
            raise StopError(
                f"{FILTER}: no group has any signal. In each of {rounds * size} prompts all responses scored the same, "
                f"lately {np.nanmean(batch.scores):g} on average. Check the reward function and the responses' length, "
                "or use data that the model sometimes solves."
            )
        if groups < wanted:
            text = f"{rounds} round(s) gave only {groups} of {wanted} prompts with signal; this step trains on those."
            log.warning("%s: %s", FILTER, text)
        meter |= {"train/num_gen_batches": rounds, "train/filtered_groups_ratio": 1 - groups / (rounds * size)}
        batch = Batch.concat(kept)
        return batch.take(np.isin(batch.groups, sorted(batch.prompts)[:wanted]))

    def _has_signal(self, batch: Batch) -> Array:
        metric = self._config.metric
        if metric in (None, "seq_reward", "seq_final_reward"):
            return Groups(batch).differ(batch.scores)
        if metric not in batch.extras:
            raise UserError(
                f"{FILTER}.metric: the reward function returns no {metric}. It has: {', '.join(batch.extras)}."
            )
        return Groups(batch).differ(as_numbers(batch.extras[metric]))
