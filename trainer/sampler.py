"""Rows of a prompt set in, scored episodes out."""

from collections.abc import Mapping

from config.schema import Config, SamplingConfig
from rollout.batch import Batch, row_id
from rollout.engine import Sampling
from rollout.episodes import Episode, Transcript
from rollout.loop import Terms
from trainer.agents import agents_view
from trainer.data.prompts import PromptSet
from trainer.meter import Meter
from trainer.scoring import Scorer, failures
from trainer.worker_group import Workers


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
        terms: Terms | None = None,
        so_far: Mapping[int, Transcript] | None = None,
    ) -> Batch:
        """`so_far` has, by id, the episodes that an earlier rollout began."""
        config, examples = self._config, {draw: prompts[row] for draw, row in rows.items()}
        with meter.time("prompts"):
            drawn = prompts.prompts(rows, list(examples.values()))
        told = {draw: agents_view(example) for draw, example in examples.items() if config.rollout.has_agents}
        episodes = [
            Episode(prompt, sample, told.get(prompt.draw), (so_far or {}).get(row_id(prompt.draw, sample)))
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
        examples = {draw: prompts[prompt.row] for draw, prompt in batch.prompts.items()}
        with meter.time("reward"):
            batch = self._scorer.add_scores(batch, examples, prompts.split == "train" and prompts.has_only_rules)
        meter.add("reward/failures", failures(batch))
        return batch
