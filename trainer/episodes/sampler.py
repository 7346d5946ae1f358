"""Turn rows of a prompt set into scored episodes."""

from collections.abc import Mapping

from config.schema import SamplingConfig
from reward.pool import RewardPool
from reward.tools.pool import Schemas
from rollout.batch import Batch, row_id
from rollout.engines.base import Sampling
from rollout.episodes import Episode, Transcript
from rollout.scheduler import StopPolicy
from trainer.cluster.generation_client import GenerationClient
from trainer.cluster.start import Workers
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import agent_row, start_agents
from trainer.episodes.reward_model import RewardModelScorer
from trainer.episodes.scoring import Scorer
from trainer.monitoring.meter import Meter


class Sampler:
    """The link between prompts, generation and scoring. In its methods, `rows` maps each group's id to its row."""

    def __init__(self, client: GenerationClient, scorer: Scorer) -> None:
        self.settings = client.settings
        self._client = client
        self._scorer = scorer

    def sample(
        self, prompts: PromptSet, rows: Mapping[int, int], config: SamplingConfig, meter: Meter, phase: str = "gen"
    ) -> Batch:
        """Generate responses and score them."""
        return self.score(self.generate(prompts, rows, config, meter, phase), prompts, meter)

    def generate(
        self,
        prompts: PromptSet,
        rows: Mapping[int, int],
        config: SamplingConfig,
        meter: Meter,
        phase: str = "gen",
        policy: StopPolicy | None = None,
        started: Mapping[int, Transcript] | None = None,
    ) -> Batch:
        """Generate responses. `started` holds, by id, the episodes that an earlier rollout has begun."""
        settings, started = self.settings, started or {}
        examples = [prompts[row] for row in rows.values()]
        with meter.time("prompts"):
            encoded = prompts.prompts(rows, examples)
        episodes = []
        for prompt, example in zip(encoded, examples, strict=True):
            row = agent_row(example) if settings.rollout.has_agents else None
            episodes += [Episode(prompt, n, row, started.get(row_id(prompt.group_id, n))) for n in range(config.n)]
        sampling = Sampling(
            settings.data.max_response_length,
            () if settings.rollout.ignore_eos else prompts.tokenizer.stop_ids,
            config.temperature,
            config.top_p,
            max(config.top_k, 0),
            settings.context_length,
            may_pause=policy is not None,
        )
        with meter.time("update_weights"):
            self._client.sync_weights()
        name = "validation" if prompts.split == "val" else "generation"
        with meter.time(phase):
            return self._client.generate(episodes, sampling, f"{settings.seed}/{prompts.split}", policy, name)

    def score(self, batch: Batch, prompts: PromptSet, meter: Meter) -> Batch:
        examples = {group_id: prompts[prompt.row] for group_id, prompt in batch.prompts.items()}
        with meter.time("reward"):
            all_by_model = prompts.split == "train" and prompts.has_only_rules
            batch = self._scorer.add_scores(batch, examples, prompts.tokenizer, all_by_model)
        meter.add("reward/failures", sum(score is None for score in batch.extras["score"]))
        return batch


def start_sampler(workers: Workers, pool: RewardPool, tools: Schemas | None) -> Sampler:
    """Start the agents on workers that have an engine, and return a sampler that uses their reward model, if any."""
    config, generation, training = workers.config, workers.generation, workers.training
    assert generation
    start_agents(generation, tools, config.reward.startup_timeout_s)
    scorer = Scorer(config.reward, pool, generation.check_alive, needs_scores=not config.distillation)
    if training and "reward" in training.roles:
        scorer.model = RewardModelScorer(training, config.reward.reward_model.max_length).score
    return Sampler(generation, scorer)
