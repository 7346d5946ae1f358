"""An environment turns rows into episodes, and ended episodes into scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Protocol

import numpy as np

from config.schema import Config, PolicyModelConfig, SamplingConfig
from reward.client import RewardClient
from reward.pending import Pending
from rollout.batch import Batch, Prompt
from rollout.engines.base import Sampling
from rollout.environments.service.client import ServiceSettings
from rollout.episodes import Episode
from trainer.cluster.generator import Generator
from trainer.cluster.model import Model
from trainer.cluster.start import Workers
from trainer.curriculum.filter import SCORE_METRICS
from trainer.data.examples import Example
from trainer.data.mixed_rows import MixedRows
from trainer.data.prompts import PromptSet
from trainer.episodes.agent_setup import service_settings
from trainer.episodes.failed_episodes import FailedEpisodes
from trainer.episodes.reward_model import RewardModelScorer, ServedRewardModel
from trainer.episodes.scoring import ModelScorer, Rewards
from trainer.judge.calls import Judge, OpenGroups
from trainer.judge.grading import Grader
from trainer.monitoring.meter import Meter
from trainer.monitoring.metrics import Metrics

AGENT_COLUMNS = ("messages", "data_source", "ground_truth", "extra_info", "uses_tools")
"""What an agent loop is told of a row."""
COLUMNS_OF_AGENTS = ("traces", "images", "restarts", "forks", "turn_rewards")


class Watcher(Protocol):
    """Whatever starts work of its own on episodes before they reach a batch."""

    def episodes_ended(self, ended: Batch, examples: Mapping[int, Example]) -> None:
        """Take note of episodes that have no scores yet. `examples` has their rows, by group id."""

    def group_left(self, group_id: int) -> None:
        """Take note that a group has left the buffer, for a step's batch or for good."""


@dataclass(frozen=True)
class Environment:
    """Rows, with the agent that plays them, the way to sample and the rewards.

    It keeps a group's row from `prompts` until `forget`, so that its episodes and scores need not
    read that row again.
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
    most_at_once: int | None = None
    """How many of its episodes a replica may run at once."""
    watcher: Watcher | None = None
    _examples: dict[int, Example] = field(default_factory=dict, init=False)

    @property
    def stream(self) -> str:
        """The name of the random numbers with which its episodes are sampled."""
        return f"{self.seed}/{self.rows.split}"

    @cached_property
    def _open_groups(self) -> OpenGroups:
        # Ranks within a group would not show whether the policy has improved on held-out rows.
        return OpenGroups(self.group_size if self.sampling.is_trained else 1)

    def for_evaluation(self, rows: PromptSet, config: SamplingConfig) -> "Environment":
        """Return the same agent and rewards, for episodes that are scored but not trained on."""
        sampling = replace(_with_settings(self.sampling, config), is_trained=False, top_log_probs=0)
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
        first = Episode(prompt, 0, row, None, images, self.sampling, self.most_at_once)
        return [replace(first, sample=sample) for sample in range(count)]

    def own_part(self, batch: Batch) -> Batch:
        """Return its episodes among those of all environments, with only the columns of its own."""
        if name := self.rows.membership.name:
            own = [key for key, prompt in batch.prompts.items() if prompt.environment == name]
            batch = batch.where(np.isin(batch.groups, own))
        return batch if self.agent else batch.with_columns(**dict.fromkeys(COLUMNS_OF_AGENTS))

    def forget(self, group_id: int) -> None:
        """Free the row of a group that will have no further episodes or scores."""
        del self._examples[group_id]
        self._open_groups.forget(group_id)
        if self.watcher:
            self.watcher.group_left(group_id)

    def begin_scoring(self, ended: Batch) -> Pending:
        """Start the rewards and the watcher on episodes that have just ended."""
        if self.watcher:
            self.watcher.episodes_ended(ended, self._examples)
        return self.rewards.begin(ended, self._examples, self._open_groups)

    def is_settled(self, ended: Batch, calls: Pending) -> bool:
        """Return whether `score` would neither wait nor use the trainer's devices."""
        return self.rewards.is_settled(ended, self._examples, calls)

    def score(self, ended: Batch, calls: Pending, others: int = 0) -> Batch:
        """Add the scores. `others` counts the step's episodes that are scored apart from these.

        Meanwhile a second thread may begin to score other groups, and score those that are settled.
        """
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
        top_log_probs=config.actor.policy_loss.sampler_top_k,
    )
    rewards = Rewards(
        config.reward, reward_client, rows.tokenizer, reward_model, check_workers, needs_scores
    )
    if config.reward.reward_model.is_served:
        rewards.served_model = ServedRewardModel(config.reward.reward_model, check_workers)
    if (judge := config.reward.judge).is_on:
        wait_s = judge.requests.startup_timeout_s
        grader = Grader(judge, config.trainer.seed, judge.requests, wait_s, check_workers)
        rewards.judge = Judge(grader, rows.tokenizer, rows.encoder.with_system_prompt)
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


def start_environments(
    workers: Workers,
    rows: MixedRows,
    reward_clients: Mapping[str, RewardClient],
    needs_scores: bool = True,
) -> dict[str, Environment]:
    """Return the run's environments by name, with their agents and reward models on the workers."""
    run, generator, models = workers.config, workers.generator, workers.models
    assert generator
    nodes = run.rollout.nnodes if generator.own_devices else run.trainer.nnodes
    with_agents = sum(own.rollout.has_agents for own in run.by_environment.values())
    # The agents of all environments share a node's memory.
    services_per_node = max(1, with_agents) * generator.replica_count / nodes
    environments = {}
    for name, config in run.by_environment.items():
        scorer = None
        if models and (role := reward_role_names(run).get(name)):
            scorer = _scorer(models[role], config)
        environment = environment_of(
            config,
            rows.by_environment[name],
            reward_clients[name],
            scorer,
            generator.check_alive,
            needs_scores,
            services_per_node,
        )
        if environment.agent:
            generator.start_agents(environment.agent, name)
        bound = config.rollout.max_concurrent_episodes
        per_replica = bound and max(1, bound // generator.replica_count)
        environments[name] = replace(environment, most_at_once=per_replica)
    return environments


def _scorer(model: Model, config: Config) -> ModelScorer:
    return RewardModelScorer(model, config.reward.reward_model.max_length).score


def reward_role_names(config: Config) -> dict[str, str]:
    """Return the role of each environment's reward model, if the workers hold it.

    Environments that name the same model share it.
    """
    distinct: list[PolicyModelConfig] = []
    names = {}
    for environment, own in config.by_environment.items():
        settings = own.reward.reward_model
        if settings.enable and not settings.url and config.needs_engine:
            if settings.model not in distinct:
                distinct.append(settings.model)
            number = distinct.index(settings.model)
            names[environment] = f"reward_{number + 1}" if number else "reward"
    return names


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
