"""DAPO's dynamic sampling: groups whose responses all score the same are replaced by new ones."""

import itertools
from dataclasses import dataclass

import numpy as np

from config.errors import StopError, UserError
from config.log import log
from config.schema import FilterGroupsConfig
from rollout.batch import Array, Batch
from rollout.groups import Groups
from trainer.episodes.source import RolloutSource
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import as_numbers

FILTER = "algorithm.filter_groups"
# Sampling gives up once this many prompts in a row, or all that there are, have had no signal.
MAX_PROMPTS_WITHOUT_SIGNAL = 1000


@dataclass
class DynamicSamplingSource(RolloutSource):
    """A source that samples in rounds, until it has a batch of groups whose scores differ."""

    config: FilterGroupsConfig

    def _episodes(self, meter: Meter) -> Batch:
        data, give_up_after = self.sampler.settings.data, min(MAX_PROMPTS_WITHOUT_SIGNAL, len(self.prompts))
        wanted, size = data.train_batch_size, data.gen_batch_size or data.train_batch_size
        kept: list[Batch] = []
        groups = without_signal = 0
        for rounds in itertools.count(1):
            batch = self._sample(size, meter)
            kept.append(batch.take(self._has_signal(batch)))
            groups += len(kept[-1].prompts)
            without_signal = 0 if len(kept[-1]) else without_signal + size
            if groups >= wanted or rounds == self.config.max_num_gen_batches or without_signal >= give_up_after:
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
        metric = self.config.metric
        if metric in (None, "seq_reward", "seq_final_reward"):
            return Groups(batch).differ(batch.scores)
        if metric not in batch.extras:
            raise UserError(
                f"{FILTER}.metric: the reward function returns no {metric}. It has: {', '.join(batch.extras)}."
            )
        return Groups(batch).differ(as_numbers(batch.extras[metric]))
