"""Where a step's episodes come from."""

import itertools
import logging

import numpy as np

from config.errors import StopError, UserError
from config.schema import Config, SamplingConfig
from rollout.batch import Array, Batch
from trainer.algorithms.advantages import ESTIMATORS, Groups
from trainer.algorithms.sdpo import add_teacher_prompts
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import trace_metrics
from trainer.episodes.sampler import Sampler
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import as_numbers, episode_metrics
from trainer.storage.checkpoint import Backlog

log = logging.getLogger("tandem")
GREEDY = SamplingConfig(temperature=0)
FILTER = "algorithm.filter_groups"
# Dynamic sampling gives up once this many prompts in a row, or all that there are, have had no signal.
MAX_PROMPTS_WITHOUT_SIGNAL = 1000


class Source:
    """The next prompts, each with its responses."""

    backlog = Backlog()

    def __init__(self, config: Config, sampler: Sampler, prompts: PromptSet, order: PromptOrder) -> None:
        self.order = order
        self.prompts = prompts
        self._config = config
        self._sampler = sampler

    def next(self, meter: Meter) -> Batch:
        meter["training/epoch"] = self.order.epoch
        batch, distillation = self._episodes(meter), self._config.distillation
        if distillation and not distillation.teacher_path:
            with meter.time("reprompt"):
                context = self._sampler.workers.facts["actor"].context
                return add_teacher_prompts(batch, self.prompts, distillation, context, meter)
        if not ESTIMATORS[self._config.algorithm.adv_estimator].needs_greedy_baseline:
            return batch
        rows = {group_id: prompt.row for group_id, prompt in batch.prompts.items()}
        greedy = self._sampler.sample(self.prompts, rows, GREEDY, meter, phase="gen_max")
        baselines = greedy.scores[np.searchsorted(greedy.groups, batch.groups)]
        # Where the baseline's reward call failed, the response is its own baseline, and teaches nothing.
        return batch.with_columns(baselines=np.where(np.isnan(baselines), batch.scores, baselines))

    def report(self, episodes: Batch, meter: Meter) -> None:
        meter |= episode_metrics(episodes, self._config)
        meter |= {} if episodes.traces is None else trace_metrics(episodes.traces)

    def _episodes(self, meter: Meter) -> Batch:
        return self._sample(self._config.data.train_batch_size, meter)

    def _sample(self, prompts: int, meter: Meter) -> Batch:
        return self._sampler.sample(self.prompts, self.order.take(prompts), self._config.rollout, meter)


class DynamicSamplingSource(Source):
    """DAPO's dynamic sampling: groups whose responses all score the same are replaced."""

    def _episodes(self, meter: Meter) -> Batch:
        data, limit = self._config.data, self._config.algorithm.filter_groups.max_num_gen_batches
        wanted, size = data.train_batch_size, data.gen_batch_size or data.train_batch_size
        kept: list[Batch] = []
        found = in_vain = 0
        for rounds in itertools.count(1):
            batch = self._sample(size, meter)
            kept.append(batch.take(self._has_signal(batch)))
            found += len(kept[-1].prompts)
            in_vain = 0 if len(kept[-1]) else in_vain + size
            if found >= wanted or rounds == limit or in_vain >= min(MAX_PROMPTS_WITHOUT_SIGNAL, len(self.prompts)):
                break
        if not found:
            raise StopError(
                f"{FILTER}: no group has any signal. In each of {rounds * size} prompts all responses scored the same, "
                f"lately {np.nanmean(batch.scores):g} on average. Check the reward function and the responses' length, "
                "or use data that the model sometimes solves."
            )
        if found < wanted:
            log.warning(
                "%s: %d round(s) gave only %d of %d prompts with signal; this step trains on those.",
                FILTER,
                rounds,
                found,
                wanted,
            )
        meter |= {"train/num_gen_batches": rounds, "train/filtered_groups_ratio": 1 - found / (rounds * size)}
        batch = Batch.concat(kept)
        return batch.take(batch.groups <= sorted(batch.prompts)[:wanted][-1])

    def _has_signal(self, batch: Batch) -> Array:
        metric = self._config.algorithm.filter_groups.metric
        if metric in (None, "seq_reward", "seq_final_reward"):
            values = batch.scores
        elif metric in batch.extras:
            values = as_numbers(batch.extras[metric])
        else:
            raise UserError(
                f"{FILTER}.metric: the reward function returns no {metric}. It has: {', '.join(batch.extras)}."
            )
        return Groups(batch).differ(values)
