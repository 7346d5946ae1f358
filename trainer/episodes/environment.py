"""An environment turns rows into episodes, and ended episodes into scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Protocol

from config.schema import Config, SamplingConfig
from reward.client import RewardClient
from reward.pending import Pending
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.environments.service.client import ServiceSettings
from rollout.episodes import Episode
from trainer.cluster.generator import Generator
from trainer.cluster.start import Workers
from trainer.curriculum.filter import SCORE_METRICS
from trainer.data.examples import Example
from trainer.data.prompts import PromptSet
from trainer.episodes.agent_setup import service_settings
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.reward_model import RewardModelScorer, ServedRewardModel
from trainer.episodes.scoring import ModelScorer, Rewards
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics

AGENT_COLUMNS = ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
"""What an agent loop is told of a row."""


class Watcher(Protocol):
    """Whatever starts work of its own on episodes before they reach a batch."""

    def episodes_ended(self, ended: Batch, examples: Mapping[int, Example]) -> None:
        """Take note of episodes that have no scores yet. `examples` has their rows, by group id."""

    def group_left(self, group_id: int) -> None:
        """Take note that a group has left the buffer, for a step's batch or for good."""


@dataclass(frozen=True)
class Environment:
    """Rows, with the agent that plays them, the way to sample and the rewards.

    It keeps a group's row from `prompts` until `forget`, since a user's data set need not give the
    same row twice.
    """

    rows: PromptSet
    agent: ServiceSettings | None
    """The agent loop with its tools and limits. Without one, an episode is a single request."""
    agent_takes_images: bool
    rewards: Rewards
    failures: FailedEpisodes
    sampling: Sampling
    group_size: int
    seed: int
    watcher: Watcher | None = None
    _examples: dict[int, Example] = field(default_factory=dict, init=False)

    @property
    def stream(self) -> str:
        """The name of the random numbers with which its episodes are sampled."""
        return f"{self.seed}/{self.rows.split}"

    def for_evaluation(self, rows: PromptSet, config: SamplingConfig) -> "Environment":
        """Return the same agent and rewards, for episodes that are scored but not trained on."""
        sampling = replace(_with_settings(self.sampling, config), is_trained=False)
        return replace(self, rows=rows, sampling=sampling, group_size=config.n, watcher=None)

    def prompts(self, rows: Mapping[int, int]) -> list[Prompt]:
        """Begin a group for each of `rows`, which maps the group's id to its row."""
        examples = [self.rows[row] for row in rows.values()]
        # As in verl, a reward model scores all training rows if none of them asks for it.
        if self.rewards.has_model and self.rows.split == "train" and self.rows.has_only_rules:
            examples = [example._replace(style="model") for example in examples]
        self._examples.update(zip(rows, examples, strict=True))
        return self.rows.prompts(rows, examples)

    def episodes(self, prompt: Prompt, count: int) -> list[Episode]:
        """Return the first `count` episodes of a group."""
        example = self._examples[prompt.group_id]
        row = {name: getattr(example, name) for name in AGENT_COLUMNS} if self.agent else None
        images = example.images if self.agent_takes_images else ()
        return [Episode(prompt, sample, row, images=images) for sample in range(count)]

    def forget(self, group_id: int) -> None:
        """Free the row of a group that will have no further episodes or scores."""
        del self._examples[group_id]
        if self.watcher:
            self.watcher.group_left(group_id)

    def begin_scoring(self, ended: Batch) -> Pending:
        """Start the rewards and the watcher on episodes that have just ended."""
        if self.watcher:
            self.watcher.episodes_ended(ended, self._examples)
        return self.rewards.begin(ended, self._examples)

    def is_settled(self, ended: Batch, calls: Pending) -> bool:
        """Return whether `score` would neither wait nor use the trainer's devices."""
        return self.rewards.is_settled(ended, self._examples, calls)

    def score(self, ended: Batch, calls: Pending, others: int = 0) -> Batch:
        """Add the scores. `others` counts the step's episodes that are scored apart from these."""
        return self.rewards.add_scores(ended, self._examples, self.failures, calls, others)

    def sample(
        self, generator: Generator, rows: Mapping[int, int], meter: Meter, phase: str = "gen"
    ) -> Batch:
        """Generate a group for each of `rows`, as in `prompts`, and return them with scores."""
        # These groups may share their ids with others in flight, and their failures count apart.
        own = replace(self, failures=FailedEpisodes())
        with meter.time("prompts"):
            prompts = own.prompts(rows)
        episodes = [one for prompt in prompts for one in own.episodes(prompt, own.group_size)]
        with meter.time("update_weights"):
            generator.load()
        calls: Pending = {}

        def begin_scoring(ended: Batch) -> None:
            calls.update(own.begin_scoring(ended))

        name = "validation" if own.rows.split == "val" else "generation"
        with meter.time(phase):
            batch = generator.sample(episodes, own.sampling, own.stream, name, begin_scoring)
        with meter.time("reward"):
            return own.score(batch, calls)


def environment_of(
    config: Config,
    rows: PromptSet,
    reward_client: RewardClient,
    reward_model: ModelScorer | None = None,
    check_workers: Callable[[], None] = lambda: None,
    needs_scores: bool = True,
    replicas_per_node: float = 1,
) -> Environment:
    """Return the environment that a run's keys describe, as training samples it."""
    rollout = config.rollout
    agent = None
    if rollout.has_agents:
        agent = service_settings(config, rows.encoder.tools, replicas_per_node)
    limits = Sampling(
        config.data.max_response_length,
        stop_ids=() if rollout.ignore_eos else rows.tokenizer.stop_ids,
        context_length=config.context_length,
    )
    rewards = Rewards(
        config.reward, reward_client, rows.tokenizer, reward_model, check_workers, needs_scores
    )
    if config.reward.reward_model.is_served:
        rewards.served_model = ServedRewardModel(config.reward.reward_model, check_workers)
    return Environment(
        rows,
        agent,
        agent_takes_images=rollout.agent.is_custom,
        rewards=rewards,
        failures=FailedEpisodes(config.reward.failure_score, _compared_fields(config)),
        sampling=_with_settings(limits, rollout),
        group_size=rollout.n,
        seed=config.trainer.seed,
    )


def start_environment(
    workers: Workers, rows: PromptSet, reward_client: RewardClient, needs_scores: bool = True
) -> Environment:
    """Return the run's environment, with its agent and its reward model on the workers."""
    config, generator = workers.config, workers.generator
    assert generator
    model = None
    if workers.models and "reward" in workers.models:
        max_length = config.reward.reward_model.max_length
        model = RewardModelScorer(workers.models["reward"], max_length).score
    nodes = config.rollout.nnodes if generator.own_devices else config.trainer.nnodes
    per_node = generator.replica_count / nodes
    environment = environment_of(
        config, rows, reward_client, model, generator.check_alive, needs_scores, per_node
    )
    if environment.agent:
        generator.start_agents(environment.agent)
    return environment


def _with_settings(sampling: Sampling, config: SamplingConfig) -> Sampling:
    top_k = max(config.top_k, 0)
    return replace(sampling, temperature=config.temperature, top_p=config.top_p, top_k=top_k)


def _compared_fields(config: Config) -> Metrics:
    """Return the reward fields that rank the responses of a group, with their weights."""
    algorithm = config.algorithm
    keys = algorithm.gdpo_reward_keys or []
    weights = dict(zip(keys, algorithm.gdpo_reward_weights or [1.0] * len(keys), strict=False))
    metric = algorithm.filter_groups.metric
    filters_by_field = algorithm.filter_key and metric not in SCORE_METRICS
    return ({str(metric): 1.0} if filters_by_field else {}) | weights
