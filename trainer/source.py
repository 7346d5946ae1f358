"""Where a step's episodes come from."""

from collections.abc import Mapping

import numpy as np

from config.schema import Config, SamplingConfig
from rollout.batch import Batch, Prompt
from rollout.engine import Sampling
from rollout.episodes import Episode
from trainer.data.order import PromptOrder
from trainer.data.prompts import PromptSet
from trainer.meter import Meter
from trainer.scoring import Scorer, failures
from trainer.worker_group import Workers


class Sampler:
    """Rows of a prompt set in, scored episodes out."""

    def __init__(self, config: Config, workers: Workers, scorer: Scorer, stop_ids: tuple[int, ...]) -> None:
        self._config = config
        self._workers = workers
        self._scorer = scorer
        self._stop_ids = () if config.rollout.ignore_eos else stop_ids

    def sample(self, prompts: PromptSet, rows: Mapping[int, int], how: SamplingConfig, meter: Meter) -> Batch:
        """`rows` maps each draw to its row of `prompts`."""
        examples = {draw: prompts[row] for draw, row in rows.items()}
        encoded = prompts.encode(list(examples.values()))
        drawn = [Prompt(draw, np.array(ids, dtype=np.int32)) for draw, ids in zip(rows, encoded, strict=True)]
        episodes = [Episode(prompt, sample) for prompt in drawn for sample in range(how.n)]
        length = self._config.data.max_response_length
        sampling = Sampling(length, self._stop_ids, how.temperature, how.top_p, max(how.top_k, 0))
        with meter.time("update_weights"):
            self._workers.sync_weights()
        with meter.time("gen"):
            batch = self._workers.generate(episodes, sampling, f"{self._config.trainer.seed}/{prompts.split}")
        with meter.time("reward"):
            batch = self._scorer.add_scores(batch, examples)
        meter.add("reward/failures", failures(batch))
        return batch


class PlainSource:
    def __init__(self, config: Config, sampler: Sampler, prompts: PromptSet, order: PromptOrder) -> None:
        self.order = order
        self._config = config
        self._sampler = sampler
        self._prompts = prompts

    def next(self, meter: Meter) -> Batch:
        meter["training/epoch"] = self.order.epoch
        return self._sampler.sample(self._prompts, self.order.draw(), self._config.rollout, meter)
