"""Turn rows of a prompt set into scored episodes."""

from collections.abc import Mapping

from config.schema import RolloutConfig, SamplingConfig
from reward.pool import RewardPool
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.environments.tools.client import Schemas
from rollout.episodes import Episode
from trainer.cluster.generation_client import GenerationClient
from trainer.cluster.start import Workers
from trainer.data.examples import Example
from trainer.data.prompts import PromptSet
from trainer.episodes.agents import agent_row, start_agents
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.reward_calls import Calls
from trainer.episodes.reward_model import RewardModelScorer
from trainer.episodes.scoring import Scorer, Scoring
from trainer.monitoring.meter import Meter


class Sampler:
    """The link between prompts, generation and scoring.

    In its methods, `rows` maps each group's id to its row.
    """

    def __init__(self, client: GenerationClient, scorer: Scorer) -> None:
        self.settings = client.settings
        self.client = client
        self.scorer = scorer

    def sample(
        self,
        prompts: PromptSet,
        rows: Mapping[int, int],
        config: SamplingConfig,
        meter: Meter,
        phase: str = "gen",
    ) -> Batch:
        """Generate responses, score each as it ends, and return them all."""
        examples = {group_id: prompts[row] for group_id, row in rows.items()}
        with meter.time("prompts"):
            encoded = zip(
                prompts.prompts(rows, list(examples.values())), examples.values(), strict=True
            )
        episodes = [episode for pair in encoded for episode in self.episodes(*pair, config.n)]
        with meter.time("update_weights"):
            self.client.sync_weights()
        name = "validation" if prompts.split == "val" else "generation"
        scoring, calls = scoring_of(prompts, examples, FailedEpisodes()), Calls()

        def begin_scoring(ended: Batch) -> None:
            calls.update(self.scorer.begin(ended, scoring))

        with meter.time(phase):
            sampling, stream = self.sampling(prompts, config), self.stream(prompts)
            batch = self.client.generate(episodes, sampling, stream, name, begin_scoring)
        return self.score(batch, scoring, calls, meter)

    def episodes(self, prompt: Prompt, example: Example, count: int) -> list[Episode]:
        """Return the episodes of one group."""
        row = agent_row(example) if self.settings.rollout.has_agents else None
        images = example.images if self.settings.rollout.agent.is_custom else ()
        return [Episode(prompt, sample, row, images=images) for sample in range(count)]

    def sampling(self, prompts: PromptSet, config: SamplingConfig) -> Sampling:
        settings = self.settings
        return Sampling(
            settings.data.max_response_length,
            () if settings.rollout.ignore_eos else prompts.tokenizer.stop_ids,
            config.temperature,
            config.top_p,
            max(config.top_k, 0),
            settings.context_length,
            is_trained=isinstance(config, RolloutConfig),
        )

    def stream(self, prompts: PromptSet) -> str:
        """Return the name of the random numbers with which responses to these prompts are
        sampled."""
        return f"{self.settings.seed}/{prompts.split}"

    def score(
        self, batch: Batch, scoring: Scoring, calls: Calls, meter: Meter, others: int = 0
    ) -> Batch:
        """Finish the scoring of a batch.

        `others` counts the step's episodes that are scored apart from it.
        """
        with meter.time("reward"):
            return self.scorer.add_scores(batch, scoring, calls, others)


def scoring_of(
    prompts: PromptSet, examples: Mapping[int, Example], failures: FailedEpisodes
) -> Scoring:
    """Return what responses to these rows of the set are scored against."""
    all_by_model = prompts.split == "train" and prompts.has_only_rules
    return Scoring(examples, prompts.tokenizer, all_by_model, failures)


def start_sampler(workers: Workers, pool: RewardPool, tools: Schemas | None) -> Sampler:
    """Start the agents on workers that have an engine, and return a sampler that uses their reward
    model, if any."""
    config, generation, training = workers.config, workers.generation, workers.training
    assert generation
    start_agents(generation, config, tools)
    scorer = Scorer(
        config.reward, pool, generation.check_alive, needs_scores=not config.distillation
    )
    if training and "reward" in training.roles:
        scorer.model = RewardModelScorer(training, config.reward.reward_model.max_length).score
    return Sampler(generation, scorer)
