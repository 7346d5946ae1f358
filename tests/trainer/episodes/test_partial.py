"""Who is dealt which group, and what partial rollouts promise, on engines whose responses have set lengths."""

import threading
from collections import Counter
from types import SimpleNamespace

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from rollout.batch import Finish, Prompt
from rollout.engines.base import Completion, Sampling
from rollout.engines.settings import EngineSettings
from rollout.episodes import Episode, SingleTurnRequests
from rollout.scheduler import Replica, Scheduler, StopPolicy, run_episodes
from tests.support.launches import ROLLOUT, config_with
from trainer.data.order import PromptOrder
from trainer.episodes.partial import PartialRolloutSource
from trainer.episodes.sampler import Sampler
from trainer.monitoring.meter import Meter
from trainer.storage.checkpoint import Backlog

BASE = config_with(
    f"{ROLLOUT}.partial.enable=true", f"{ROLLOUT}.n=2", "trainer.total_epochs=1", "algorithm.adv_estimator=grpo"
)


class Counting:
    """Its response to a prompt [n] counts from 0 to below n, one token a step."""

    version = 0

    def __init__(self, on_step=bool):
        self.running, self.on_step = {}, on_step

    def add(self, request):
        self.running[request.id] = (request.prompt_ids[0], request.used_tokens, [])

    def step(self):
        self.on_step()
        for _, spent, tokens in self.running.values():
            tokens.append(spent + len(tokens))
        return self.abort(
            [id for id, (length, _, tokens) in self.running.items() if tokens[-1] + 1 == length], Finish.STOP
        )

    def abort(self, ids, finish=Finish.PAUSED):
        return [Completion(id, tokens := self.running.pop(id)[2], [-1.0] * len(tokens), finish) for id in ids]


def shared_counter():
    counts, lock = Counter(), threading.Lock()

    def counter(name, amount):
        with lock:
            counts[name] += amount
            return counts[name]

    return counter


def test_a_replica_that_is_held_up_takes_no_further_group():
    episodes = [Episode(Prompt(group_id, np.array([3])), sample) for group_id in range(8) for sample in range(2)]
    counter, found = shared_counter(), {}

    def replica(name, engine):
        found[name] = run_episodes(
            engine,
            Scheduler(SingleTurnRequests(Sampling(9), ""), episodes, StopPolicy(max_in_flight=2), counter),
            Replica(),
        )

    replica("slow", Counting(on_step=lambda: "fast" in found or replica("fast", Counting())))
    assert (found["slow"].groups.tolist(), sorted(found["fast"].prompts)) == ([0, 0], [*range(1, 8)])


@given(
    st.lists(st.sampled_from([1, 2, 3, 5, 40]), min_size=8, max_size=20),
    st.integers(1, 4),
    st.sampled_from([1.2, 2]),
    st.integers(1, 3),
    st.sampled_from([None, 2]),
)
def test_no_prompt_is_lost_starved_or_trained_twice(lengths, size, over_sampling, staleness, room):
    config = BASE.with_values(
        {
            "data.train_batch_size": size,
            f"{ROLLOUT}.partial.over_sampling": over_sampling,
            f"{ROLLOUT}.partial.max_staleness": staleness,
        }
    )
    order, engine = PromptOrder(len(lengths), config.data, config.trainer), Counting()

    def generate(episodes, sampling, stream, policy, name):
        scheduler = Scheduler(
            SingleTurnRequests(sampling, stream),
            episodes,
            StopPolicy(room, policy.min_complete_groups, policy.required_groups),
            shared_counter(),
        )
        return run_episodes(engine, scheduler, Replica())

    class Prompts(list):
        split, tokenizer, has_only_rules = "train", SimpleNamespace(stop_ids=()), True

        def encode(self, examples):
            return examples

        def identities(self, rows):
            return np.array(rows)

        def prompts(self, rows, examples):
            return [Prompt(group_id, np.array([self[row]]), row) for group_id, row in rows.items()]

    sampler = Sampler(
        SimpleNamespace(settings=EngineSettings.of(config, "hf"), sync_weights=bool, generate=generate), None
    )
    sampler.score = lambda batch, *_: batch
    backlog, trained = Backlog(), []
    for engine.version in range(order.total_steps):
        source = PartialRolloutSource(sampler, Prompts(lengths), order, lambda batch, *_: batch)
        source.backlog = backlog  # The source is new, as after a resume.
        batch, backlog = source.next(meter := Meter()), source.backlog
        assert len(batch) == 2 * size and engine.version - batch.weight_versions.min() <= staleness
        assert meter["partial/max_staleness"] <= staleness
        for group_id, tokens in zip(batch.groups, batch.split(batch.token_ids), strict=True):
            assert tokens.tolist() == list(range(lengths[order.row(group_id)]))
        trained += batch.prompts
    assert (sorted(trained), backlog.draws) == (list(range(order.total_steps * size)), [])
