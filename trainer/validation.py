"""Score the policy on held-out prompts."""

from collections import defaultdict

import numpy as np

from config.schema import Config
from rollout.batch import Batch
from trainer.data.prompts import PromptSet
from trainer.meter import Meter
from trainer.source import Sampler


class Validator:
    def __init__(self, config: Config, sampler: Sampler, prompts: PromptSet) -> None:
        self._config = config
        self._sampler = sampler
        self._prompts = prompts

    def run(self) -> dict[str, float]:
        count, how = len(self._prompts), self._config.rollout.val_kwargs
        if not count:
            return {}
        size = self._config.data.val_batch_size or count
        chunks = [range(start, min(start + size, count)) for start in range(0, count, size)]
        batch = Batch.concat(self._sampler.sample(self._prompts, {r: r for r in rows}, how, Meter()) for rows in chunks)
        sources = [self._prompts[row].data_source for row in range(count)]
        values = defaultdict(list)
        for name, column in {"reward": batch.scores, **batch.extras}.items():
            for draw, value in zip(batch.groups.tolist(), column, strict=True):
                if isinstance(value, int | float) and np.isfinite(value):
                    values[sources[draw], name].append(value)
        metrics = {}
        for (source, name), found in values.items():
            core = "acc" if (source, "acc") in values else "reward"
            metrics[f"val-{'core' if name == core else 'aux'}/{source}/{name}/mean@{how.n}"] = float(np.mean(found))
        return metrics
