"""Rows of a prompt set in, scored episodes out."""

from collections.abc import Mapping

from config.schema import Config, SamplingConfig
from rollout.batch import Batch, row_id
from rollout.engines.base import Sampling
from rollout.episodes import Episode, Transcript
from rollout.scheduler import StopPolicy
from trainer.cluster.workers import Workers
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import agents_view
from trainer.episodes.scoring import Scorer, failures
from trainer.monitoring.meter import Meter


class Sampler:
    def __init__(self, config: Config, workers: Workers, scorer: Scorer) -> None:
        self._config = config
        self.workers = workers
        self._scorer = scorer

    def sample(
        self, prompts: PromptSet, rows: Mapping[int, int], how: SamplingConfig, meter: Meter, phase: str = "gen"
    ) -> Batch:
        """`rows` maps each draw to its row of `prompts`."""
        return self.score(self.generate(prompts, rows, how, meter, phase), prompts, meter)

    def generate(
        self,
        prompts: PromptSet,
        rows: Mapping[int, int],
        how: SamplingConfig,
        meter: Meter,
        phase: str = "gen",
        terms: StopPolicy | None = None,
        so_far: Mapping[int, Transcript] | None = None,
    ) -> Batch:
        """`so_far` has, by id, the episodes that an earlier rollout began."""
        config, examples = self._config, {group_id: prompts[row] for group_id, row in rows.items()}
        with meter.time("prompts"):
            drawn = prompts.prompts(rows, list(examples.values()))
        told = {group_id: agents_view(example) for group_id, example in examples.items() if config.rollout.has_agents}
        episodes = [
            Episode(prompt, sample, told.get(prompt.group_id), (so_far or {}).get(row_id(prompt.group_id, sample)))
            for prompt in drawn
            for sample in range(how.n)
        ]
        sampling = Sampling(
            config.data.max_response_length,
            () if config.rollout.ignore_eos else prompts.tokenizer.stop_ids,
            how.temperature,
            how.top_p,
            max(how.top_k, 0),
            config.context_length,
            may_pause=bool(terms),
        )
        with meter.time("update_weights"):
            self.workers.sync_weights()
        name = "validation" if prompts.split == "val" else "generation"
        with meter.time(phase):
            return self.workers.generate(episodes, sampling, f"{config.trainer.seed}/{prompts.split}", terms, name)

    def score(self, batch: Batch, prompts: PromptSet, meter: Meter) -> Batch:
        examples = {group_id: prompts[prompt.row] for group_id, prompt in batch.prompts.items()}
        with meter.time("reward"):
            batch = self._scorer.add_scores(batch, examples, prompts.split == "train" and prompts.has_only_rules)
        meter.add("reward/failures", failures(batch))
        return batch
