"""Play an episode of each environment, and say how it went and what it costs."""

import time
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from config.errors import RunError, StopError, UserError
from config.findings import Finding
from config.schema import ROLLOUT, Config
from reward.client import RewardClient
from rollout.batch import Batch, Finish, as_numbers
from rollout.environments.service.client import AgentService
from rollout.environments.service.requests import EnvironmentRequests
from rollout.replica import ReplicaRollout, Slice
from trainer.checks.inputs import RewardClients, about
from trainer.console.findings import failures_of
from trainer.data.prompts import PromptSet
from trainer.episodes.environment import Environment, environment_of
from trainer.episodes.failed_episodes import CAUSE
from trainer.rehearsal.trial_conversation import build_trial_agents
from trainer.rehearsal.trial_engine import TrialEngine, trial_engine
from workers.batching.prefix_tree import PrefixTree

MOST_REPLIES, MOST_TOKENS, TIMEOUT_S = 12, 256, 120.0


class Played(NamedTuple):
    """One episode, with the seconds that it took to sample and then to score."""

    episode: Batch
    playing_s: float
    scoring_s: float = 0


def trial_findings(
    config: Config, splits: dict[str, tuple[PromptSet, PromptSet]], reward_clients: RewardClients
) -> Iterator[Finding]:
    """Play each environment's first row. In a run of several, score it and compare their times."""
    engine = trial_engine(config, wants_real=bool(config.environments))
    seconds = {}
    for name, own in config.by_environment.items():
        if not (rows := max(splits[name], key=bool)):
            continue
        findings: list[Finding] = []
        try:
            played = _play(own, rows, reward_clients[name], engine)
        except (UserError, RunError, StopError) as error:
            yield from about(own, failures_of("episode", RunError(str(error))))
            continue
        start = f"On {rows[0].location}, with {engine.model_name},"
        if own.rollout.agent.is_custom:
            findings += _agent_findings(played.episode, f"{start} the agent")
        if name:
            findings.append(_episode_finding(played, start))
        yield from about(own, findings)
        if name and own.trains:
            episodes = own.membership.share.fraction * own.rollout.n
            seconds[name] = episodes * (played.playing_s + played.scoring_s)
    if len(seconds) > 1:
        yield _time_finding(config, seconds)


def _episode_finding(played: Played, start: str) -> Finding:
    episode = played.episode
    cut = ", and was cut" if episode.finish[0] == Finish.LENGTH else ""
    text = (
        f"{start} an episode had a prompt of {episode.prompt_lengths[0]} tokens and "
        f"{episode.lengths[0]} after it, of which the model wrote {episode.sampled.sum()}{cut}. It "
        f"took {played.playing_s:.2f} s to play"
    )
    if episode.scores is None:
        return Finding("episode", "pass", f"{text}. Its reward model is not loaded here.")
    text += f" and {played.scoring_s:.2f} s to score."
    if cause := episode.extras.get(CAUSE, [None])[0]:
        return Finding("episode", "warn", f"{text} It failed: {cause:.500}")
    numbers = {name: as_numbers(column)[0] for name, column in episode.extras.items()}
    numbers["score"] = episode.scores[0]
    listed = ", ".join(f"{name} {one:.4g}" for name, one in numbers.items() if np.isfinite(one))
    return Finding("episode", "pass", f"{text} Its rewards: {listed or 'none'}.")


def _time_finding(config: Config, seconds: dict[str, float]) -> Finding:
    shares = (
        f"{name} has {config.by_environment[name].membership.share.fraction:.0%} of the prompts "
        f"and {own / sum(seconds.values()):.0%} of the time"
        for name, own in seconds.items()
    )
    return Finding("episode", "pass", f"By these episodes, {'; '.join(shares)}.")


def _agent_findings(batch: Batch, start: str) -> Iterator[Finding]:
    """Yield how the user's agent has fared, and where its history branched."""
    trace = batch.traces[0]
    if trace.failure:
        advice = " Such an episode is trained on as a loss." if trace.replies else ""
        yield Finding(
            "agent trial",
            "warn" if trace.replies else "fail",
            f"{start} failed after {trace.replies} request(s): "
            f"{trace.failure.splitlines()[-1]:.500}{advice}".rstrip(),
        )
    else:
        reward = (
            "left the score to the reward function"
            if trace.reward is None
            else f"returned {trace.reward!r:.100}"
        )
        yield Finding(
            "agent trial",
            "pass",
            f"{start} made {trace.replies} request(s), took {trace.waited_s:.1f} s of its own, and "
            f"{reward}.",
        )
    yield from (Finding("agent trial", "warn", note) for note in trace.notes)
    for branch in trace.branches:
        yield Finding(
            "agent trial",
            "warn",
            f"Request {branch['request']} begins a branch, since {branch['cause']}. It shares "
            f"{branch['shared']} of its {branch['tokens']} tokens.",
        )
    if trace.replies:
        tree = PrefixTree(batch)
        yield Finding(
            "agent trial",
            "pass",
            f"Its history has {1 + len(trace.branches)} branch(es). The model wrote "
            f"{batch.mask.sum()} tokens, and the update would compute "
            f"{tree.length + tree.branch_count}.",
        )


def _play(
    config: Config, rows: PromptSet, reward_client: RewardClient, engine: TrialEngine
) -> Played:
    rollout = config.rollout
    turns = min(rollout.multi_turn.max_assistant_turns or MOST_REPLIES, MOST_REPLIES)
    limits = {
        f"{ROLLOUT}.multi_turn.max_assistant_turns": turns,
        f"{ROLLOUT}.agent.timeout_s": min(rollout.agent.timeout_s, TIMEOUT_S),
        "reward.max_retries": 0,
    }
    environment = environment_of(config.with_values(limits), rows, reward_client)
    sampling = environment.sampling
    if not environment.agent:  # An agent's limit also counts what it is shown.
        sampling = replace(sampling, max_tokens=min(sampling.max_tokens, MOST_TOKENS))
    elif not engine.is_real:
        sampling = replace(sampling, stop_ids=())
        build = partial(build_trial_agents, environment.agent.build)
        environment = replace(environment, agent=replace(environment.agent, build=build))
    environment = replace(environment, sampling=sampling)
    played = _sample(environment, engine)
    reward_model = config.reward.reward_model
    if not config.membership.name or (reward_model.enable and not reward_model.url):
        return played
    began = time.monotonic()
    scored = environment.score(played.episode, environment.begin_scoring(played.episode))
    return Played(scored, played.playing_s, time.monotonic() - began)


def _sample(environment: Environment, engine: TrialEngine) -> Played:
    [prompt], tokenizer = environment.prompts({0: 0}), environment.rows.tokenizer
    with ExitStack() as stack:
        services = {}
        if environment.agent:
            service = AgentService.start(environment.agent, tokenizer.folder)
            services[prompt.environment] = stack.enter_context(closing(service))
        source = EnvironmentRequests(services, environment.sampling, "trial", tokenizer)
        order = Slice(environment.sampling, "trial", environment.episodes(prompt, 1))
        began = time.monotonic()
        result = ReplicaRollout(engine.engine, source, decode=tokenizer.backend.decode).run(order)
        assert result
        return Played(result.ended.with_columns(prompts={0: prompt}), time.monotonic() - began)
