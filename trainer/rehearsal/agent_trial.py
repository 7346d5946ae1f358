"""Run the user's agent on one row with a tiny random model, and say what its episodes cost."""

import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import transformers

from config.findings import Finding
from config.schema import ACTOR_ROLE, ROLLOUT, Config
from reward.client import RewardClient
from rollout.batch import Batch
from rollout.engines.builtin.engine import BuiltinEngine, Limits
from rollout.environments.service.client import AgentService
from rollout.models.meta_model import stored_tensors
from rollout.models.tiny_model import write_tiny_model
from rollout.replica import ReplicaRollout, Slice
from trainer.algorithms.registry import roles_of
from trainer.data.prompts import PromptSet, has_images
from trainer.episodes.environment import environment_of
from trainer.rehearsal.trial_conversation import build_trial_agents
from workers.batching.prefix_tree import PrefixTree

MOST_REPLIES, TIMEOUT_S = 12, 120.0


def trial_findings(
    config: Config, prompts: PromptSet, reward_client: RewardClient
) -> Iterator[Finding]:
    """Run one episode, and yield how it went and where its history branched."""
    batch = _run_episode(config, prompts, reward_client)
    trace, start = batch.traces[0], f"On {prompts[0].location}, with a tiny random model, the agent"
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


def _run_episode(config: Config, prompts: PromptSet, reward_client: RewardClient) -> Batch:
    rollout = config.rollout
    limits = {
        f"{ROLLOUT}.multi_turn.max_assistant_turns": min(
            rollout.multi_turn.max_assistant_turns or MOST_REPLIES, MOST_REPLIES
        ),
        f"{ROLLOUT}.agent.timeout_s": min(rollout.agent.timeout_s, TIMEOUT_S),
        "reward.max_retries": 0,
    }
    config = config.with_values(limits | {"has_images": has_images(config, prompts)})
    environment = environment_of(config, prompts, reward_client)
    assert environment.agent
    agent = replace(environment.agent, build=partial(build_trial_agents, environment.agent.build))
    [prompt] = environment.prompts({0: 0})
    sampling = replace(environment.sampling, stop_ids=())
    with closing(AgentService.start(agent, prompts.tokenizer.folder)) as service:
        result = ReplicaRollout(_tiny_engine(config), service.open(sampling, "trial")).run(
            Slice(sampling, "trial", environment.episodes(prompt, 1))
        )
    assert result
    return result.ended.with_columns(prompts={0: prompt})


def _tiny_engine(config: Config) -> BuiltinEngine:
    transformers.logging.disable_progress_bar()
    actor = roles_of(config)[ACTOR_ROLE]
    with tempfile.TemporaryDirectory(prefix="agent-trial-") as name:
        write_tiny_model(actor.folder(weights=False), actor.model, Path(name), actor.auto_class)
        tiny = replace(actor, model=replace(actor.model, path=name, override_config={}))
        meta_model = tiny.meta_model()
        weights = stored_tensors(type(meta_model).from_pretrained(name))
        engine = BuiltinEngine(meta_model, torch.device("cpu"), Limits(config.rollout.max_num_seqs))
        engine.load(weights.items(), version=0)
    return engine
