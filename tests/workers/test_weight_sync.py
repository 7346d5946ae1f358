"""The engine samples from the trainer's weights."""

from dataclasses import replace

import numpy as np
import pytest

from rollout.batch import Prompt
from rollout.engines.base import Sampling
from rollout.episodes import Episode
from tests.support.launches import MODEL, ROLLOUT, needs_vllm
from tests.support.versions import assert_each_version_has_its_log_probs
from tests.support.workers import local_workers, open_workers
from trainer.algorithms.metrics import policy_metrics
from trainer.episodes.agent_setup import service_settings

LIMIT = {"fp32": 1e-3, "bf16": 0.1}
# Longer than a block of the prefix cache, so that a stale entry would be used.
EPISODES = [
    Episode(Prompt(group_id, np.arange(10 + group_id, 50 + 2 * group_id)), sample)
    for group_id in range(3)
    for sample in range(3)
]


@pytest.fixture(
    scope="module",
    params=[
        ("hf", 1),
        pytest.param(("vllm", 1), marks=[needs_vllm, pytest.mark.slow]),
        pytest.param(("vllm", 2), marks=[needs_vllm, pytest.mark.slow]),
    ],
    ids=lambda pair: "{}-tp{}".format(*pair),
)
def load(request, ray_cluster):
    name, parallel = request.param
    with open_workers(2) as load:
        yield lambda *arguments: load(
            *arguments,
            f"{ROLLOUT}.name={name}",
            f"{ROLLOUT}.tensor_model_parallel_size={parallel}",
            f"{ROLLOUT}.temperature=0.8",
        )


def sample(workers):
    batch = workers.with_old_log_probs(
        workers.generator.sample(EPISODES, Sampling(12, temperature=0.8), "test")
    )
    return batch, policy_metrics(batch, workers.config.correction)["rollout_corr/log_prob_abs_diff"]


def large_update(workers, batch):
    advantages = np.random.default_rng(0).normal(size=len(batch.mask)).astype(np.float32)
    workers.update_actor(batch.with_columns(advantages=advantages), lr=0.02)


@pytest.mark.parametrize(
    ("family", "precision", "rank"),
    [
        pytest.param("llama", "bf16", 0, marks=pytest.mark.slow),
        ("llama", "fp32", 0),
        pytest.param("qwen2", "bf16", 4, marks=pytest.mark.slow),
        pytest.param("qwen2", "fp32", 4, marks=pytest.mark.slow),
        pytest.param("qwen3_moe", "bf16", 0, marks=pytest.mark.slow),
        pytest.param("mixtral", "bf16", 0, marks=pytest.mark.slow),
    ],
)
def test_the_gap_stays_at_its_level_after_large_updates(load, tiny_model, family, precision, rank):
    workers = load(
        tiny_model(family), f"trainer.precision={precision}", f"{MODEL}.lora_rank={rank}"
    )
    batch, before = sample(workers)
    assert before < LIMIT[precision]
    for version in (1, 2):
        large_update(workers, batch)
        batch, after = sample(workers)
        assert after < min(LIMIT[precision], 4 * before + 1e-5)
        assert set(batch.weight_versions) == {version}


@pytest.mark.slow
def test_the_gap_over_turns_that_arrive_at_their_own_pace(load, tiny_model, tmp_path):
    (tmp_path / "agent.py").write_text(
        "import asyncio\n"
        "async def run(row, talk):\n"
        "    for turn in range(3):\n"
        "        text = (await talk.generate()).text\n"
        "        await asyncio.sleep(len(text) % 4 / 100)\n"
        "        if turn == 1:\n"
        "            talk.restart([{'role': 'user', 'content': text}])\n"
        "        else:\n"
        "            talk.add('user', 'More')\n"
    )
    workers = load(
        tiny_model(), f"{ROLLOUT}.agent.path={tmp_path}/agent.py", "data.max_response_length=160"
    )
    workers.generator.start_agents(service_settings(workers.config, None))
    row = {"messages": [{"role": "user", "content": "Go"}], "extra_info": {}, "uses_tools": False}
    episodes = [replace(episode, row=row) for episode in EPISODES]
    batch = workers.with_old_log_probs(
        workers.generator.sample(episodes, Sampling(160, tuple(range(50)), 0.8), "test")
    )
    assert [(trace.replies, trace.failure) for trace in batch.traces] == [(3, None)] * len(EPISODES)
    assert abs(batch.old_log_probs - batch.sampler_log_probs).max() < LIMIT["fp32"]


@pytest.mark.parametrize(("sleeps", "keeps"), [(True, True), (False, True), (False, False)])
def test_paused_episodes_go_on_under_new_weights(load, tiny_model, sleeps, keeps):
    workers = load(
        tiny_model(), f"{ROLLOUT}.free_cache_engine={sleeps}", f"{ROLLOUT}.keep_kv_cache={keeps}"
    )
    assert_each_version_has_its_log_probs(workers, EPISODES, Sampling(32, tuple(range(16)), 0.8))


def test_dynamic_dispatch_gives_the_same_samples(load, tiny_model):
    fixed, dynamic = (
        sample(load(tiny_model(), f"{ROLLOUT}.dynamic_dispatch={is_on}"))[0]
        for is_on in (False, True)
    )
    assert dynamic.ids.tolist() == fixed.ids.tolist()
    assert dynamic.token_ids.tolist() == fixed.token_ids.tolist()


def test_the_gap_shows_a_sync_that_was_left_out(load, tiny_model):
    def forget_the_update(worker):
        worker.training.learners["actor"].version = 0

    workers = load(tiny_model(), f"{ROLLOUT}.free_cache_engine=false")
    batch, before = sample(workers)
    large_update(workers, batch)
    workers.group.run(forget_the_update)
    assert before < LIMIT["fp32"] < LIMIT["bf16"] < sample(workers)[1]


def test_a_sync_that_lacks_a_parameter_is_refused(load, tiny_model):
    def load_without_a_norm(worker):
        worker.sync_weights()
        engine = worker.generation.engine
        weights = worker.training.models["actor"].full_weights(engine.uses_checkpoint_names)
        with pytest.raises(RuntimeError, match=r"left out 1 parameter.*model\.norm\.weight"):
            engine.load(
                ((name, tensor) for name, tensor in weights if name != "model.norm.weight"), 7
            )
        return engine.version

    assert load(tiny_model()).group.run(load_without_a_norm) == [None, None]


def test_engine_contract(load, tiny_model):
    from tests.support.engine_contract import check_contract

    assert load(tiny_model()).group.run(check_contract) == [True, True]


def test_an_error_outside_the_agent_is_raised_and_not_waited_for(tiny_model, tmp_path):
    (tmp_path / "agent.py").write_text("def run(row, talk): ...")
    with local_workers(tiny_model(), f"{ROLLOUT}.agent.path={tmp_path}/agent.py") as workers:
        workers.generator.start_agents(service_settings(workers.config, None))
        # These episodes have no row.
        with pytest.raises(RuntimeError, match="KeyError: 'extra_info"):
            workers.generator.sample(EPISODES, Sampling(8), "test")


@pytest.mark.parametrize(("caches", "prefilled"), [(True, 32 + 2 * 5), (False, 2 * 37)])
def test_a_rollout_reuses_nothing_from_the_one_before(tiny_model, caches, prefilled):
    """A resumed run must repeat a step bit for bit, also after one that changed no weight."""
    episodes = [
        Episode(Prompt(group_id, np.array([*range(36), 40 + group_id])), 0) for group_id in range(2)
    ]
    with local_workers(
        tiny_model(), f"{ROLLOUT}.name=hf", f"{ROLLOUT}.enable_prefix_caching={caches}"
    ) as workers:
        embeddings = workers.group.worker.generation.engine._model.get_input_embeddings()
        tokens = []
        embeddings.register_forward_pre_hook(lambda _, ids: tokens.append(ids[0].numel()))
        for _ in range(2):
            tokens.clear()
            workers.generator.sample(episodes, Sampling(1), "test")
            assert sum(tokens) == prefilled
