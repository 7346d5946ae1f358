"""The update uses the experts chosen earlier, at the right positions, and the router learns."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from rollout.batch import Batch, Finish, RoutedExperts, objects
from rollout.engines.base import Sampling
from rollout.episodes import completions_of
from rollout.replica import Slice
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT, needs_vllm
from tests.support.models import architecture, stock_model
from tests.support.workers import open_workers
from tests.workers.test_gradient import TOLERANCE, training_batch
from tests.workers.test_weight_sync import EPISODES
from trainer.episodes.agent_setup import service_settings
from trainer.storage.archives import row_arrays, with_row_arrays

MODE = f"{ACTOR}.router_replay.mode"
REPLAYED, DIFFERING = "actor/router_replay/replayed_ratio", "actor/router_replay/differing_ratio"
SLOW = pytest.mark.slow
EXPERTS = {"qwen3_moe": 4, "gpt_oss": 4, "qwen3_5_moe": 8, "glm4_moe": 8}


@pytest.fixture(scope="module")
def load(ray_cluster):
    with open_workers(2) as load:
        yield load


def with_random_choices(batch, family):
    random, blocks = np.random.default_rng(0), architecture(family).num_hidden_layers

    def choices(positions):
        return (
            random.random((positions, blocks, EXPERTS[family])).argsort()[..., :2].astype(np.uint8)
        )

    prompts = {
        group_id: choices(len(prompt.token_ids)) for group_id, prompt in batch.prompts.items()
    }
    rows = [
        RoutedExperts(
            np.concatenate([prompts[group_id][-1:], choices(length - 1)]), prompts[group_id][:-1]
        )
        for group_id, length in zip(batch.groups, batch.lengths, strict=True)
    ]
    return batch.with_columns(routed_experts=objects(rows))


def forced_log_probs(model, family, row):
    """Run one row through stock transformers, with each family's router weights written out."""
    [stored] = row.routed_experts
    by_position = np.concatenate([stored.prompt, stored.response, stored.response[-1:]])
    choices = torch.tensor(by_position).long()

    def force(number):
        def hook(router, inputs, outputs):
            logits, indices = outputs[0], choices[:, number]
            if family == "gpt_oss":
                return logits, logits.gather(1, indices).softmax(1), indices
            weights = (logits.sigmoid() if family == "glm4_moe" else logits.softmax(1)).gather(
                1, indices
            )
            return (
                logits,
                weights if family == "qwen3_moe" else weights / weights.sum(1, keepdim=True),
                indices,
            )

        return hook

    routers = {
        n: getattr(b.mlp, "gate", getattr(b.mlp, "router", None))
        for n, b in enumerate(model.model.layers)
    }
    hooks = [
        router.register_forward_hook(force(number)) for number, router in routers.items() if router
    ]
    log_probs = naive.log_probs_and_entropy(model, row)[0][0]
    for hook in hooks:
        hook.remove()
    return log_probs


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("qwen3_moe", f"{MODEL}.enable_gradient_checkpointing=true"),
        ("glm4_moe", f"{ACTOR}.ulysses_sequence_parallel_size=2"),
        ("gpt_oss", f"{ACTOR}.fsdp_config.expert_parallel_size=2"),
        pytest.param("qwen3_5_moe", f"{ACTOR}.ppo_max_token_len_per_gpu=20", marks=SLOW),
        pytest.param("gpt_oss", f"{ACTOR}.use_torch_compile=true", marks=SLOW),
    ],
)
def test_the_gradient_is_that_of_the_given_experts(load, tiny_model, family, option):
    workers, stock = load(tiny_model(family), f"{MODE}=R3", option), stock_model(tiny_model(family))
    batch = with_random_choices(training_batch(), family)
    metrics = workers.update_actor(batch, lr=0)
    log_probs = torch.cat(
        [forced_log_probs(stock, family, batch.take([row])) for row in range(len(batch))]
    )
    expected = naive.gradients(
        stock, -(log_probs * torch.tensor(batch.advantages))[batch.mask].mean()
    )
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE
    assert all(
        tensor.any()
        for name, tensor in expected.items()
        if name.endswith((".gate.weight", ".router.weight"))
    )
    assert metrics[DIFFERING] == pytest.approx(1 - 2 / EXPERTS[family], abs=0.1), (
        "random choices agree by chance"
    )
    scored = workers.with_old_log_probs(batch).old_log_probs
    np.testing.assert_allclose(scored[batch.mask], log_probs.detach()[batch.mask], atol=1e-4)


@pytest.mark.parametrize("has_own_pass", [False, True])
def test_r2_keeps_the_choices_of_the_old_log_probs_through_all_mini_batches(
    load, tiny_model, has_own_pass
):
    options = [f"{MODE}=R2", f"{ACTOR}.ppo_mini_batch_size=2", f"{ACTOR}.ppo_epochs=2"]
    workers = load(
        tiny_model("qwen3_moe"),
        *options,
        f"{ACTOR}.ulysses_sequence_parallel_size={1 + has_own_pass}",
    )
    batch = workers.with_old_log_probs(training_batch()) if has_own_pass else training_batch()
    unchanged, changed = workers.update_actor(batch, lr=0), workers.update_actor(batch, lr=0.02)
    assert unchanged[DIFFERING] == 0 < 0.1 < changed[DIFFERING]
    assert unchanged[REPLAYED] > (0.95 if has_own_pass else 0.6), (
        "the first mini-batch finds its own in the update"
    )


ENGINES = [
    pytest.param(("hf", 1), id="hf"),
    pytest.param(("vllm", 1), marks=[SLOW, needs_vllm], id="vllm"),
    pytest.param(("vllm", 2), marks=[SLOW, needs_vllm], id="vllm-tp2"),
]


@pytest.fixture(params=ENGINES)
def load_engine(request, load, tiny_model):
    name, size = request.param
    engine = [
        f"{ROLLOUT}.name={name}",
        f"{ROLLOUT}.tensor_model_parallel_size={size}",
        f"{MODE}=R3",
    ]
    engine += [
        f"{ROLLOUT}.max_num_batched_tokens=64",
        f"trainer.precision={'fp32' if name == 'hf' else 'bf16'}",
    ]
    return lambda *options: load(tiny_model("glm4_moe"), *engine, *options)


def assert_the_trainer_would_choose_the_same(workers, batch):
    """A choice that is off by one position agrees only by chance, one time in four."""
    metrics = workers.update_actor(
        batch.with_columns(advantages=np.ones(len(batch.mask), np.float32)), lr=0
    )
    assert metrics[REPLAYED] == 1
    assert metrics[DIFFERING] < (1e-3 if workers.config.rollout.name == "hf" else 0.05)


def test_an_engine_returns_its_choices_also_after_a_pause_and_a_checkpoint(load_engine):
    workers, sampling = load_engine(), Sampling(12, tuple(range(20)))
    batch = workers.generator.sample(EPISODES, sampling, "test")
    assert {row.response.dtype for row in batch.routed_experts} == {np.dtype(np.uint8)}
    assert len({id(row.prompt) for row in batch.routed_experts}) == len(batch.prompts)
    assert_the_trainer_would_choose_the_same(workers, batch)

    def pause_after_some_steps(worker):
        from rollout.episodes import SingleTurnRequests
        from rollout.replica import ReplicaRollout

        worker.sync_weights()
        rollout = ReplicaRollout(
            worker.generation.engine, SingleTurnRequests(Sampling(32), "paused")
        )
        rollout.run(Slice(sampling, "paused", EPISODES, seconds=0))
        rollout.requests.apply(rollout._source.take_changes(0))
        for _ in range(2):
            for _ in range(8):
                rollout.requests.step()
            rollout.requests.pause()
        return rollout.run(Slice(sampling, "paused", seconds=0, pauses=True)).paused

    paused = workers.group.run(pause_after_some_steps)[0]
    assert set(paused.finish) == {Finish.PAUSED}
    assert paused.lengths.max() > 8
    stored = with_row_arrays(paused.with_columns(routed_experts=None), row_arrays(paused))
    earlier = completions_of(stored)
    episodes = [replace(episode, earlier=earlier[episode.id]) for episode in EPISODES]
    assert_the_trainer_would_choose_the_same(
        workers, workers.generator.sample(episodes, Sampling(32), "paused")
    )

    workers.update_actor(training_batch(), lr=0.05)
    resumed = workers.generator.sample(episodes, Sampling(32), "paused")
    for before, after in zip(paused.routed_experts, resumed.routed_experts, strict=True):
        assert not before or np.array_equal(after.response[: len(before.response)], before.response)


@pytest.mark.slow
def test_an_agent_that_restarts_and_stops_at_a_text(load_engine, tmp_path):
    (tmp_path / "agent.py").write_text(
        "async def run(row, talk):\n"
        "    for turn in range(4):\n"
        "        await talk.generate(stop=list('abcdefgh'), max_tokens=12)\n"
        "        if turn == 1:\n"
        "            talk.restart([{'role': 'user', 'content': 'Anew'}])\n"
        "        else:\n"
        "            talk.add('user', 'More')\n"
    )
    workers = load_engine(
        f"{ROLLOUT}.agent.path={tmp_path}/agent.py", "data.max_response_length=160"
    )
    workers.generator.start_agents(service_settings(workers.config, None))
    row = {"messages": [{"role": "user", "content": "Go"}], "extra_info": {}, "uses_tools": False}
    batch = workers.generator.sample(
        [replace(one, row=row) for one in EPISODES[:4]], Sampling(160), "test"
    )
    assert [(trace.replies, trace.failure) for trace in batch.traces] == [(4, None)] * 4
    assert_the_trainer_would_choose_the_same(workers, batch)


def test_rows_without_choices_join_those_with():
    known = with_random_choices(naive.random_batch(), "qwen3_moe")
    joined = Batch.concat([known.take([0]).with_columns(routed_experts=None), known.take([1])])
    assert joined.routed_experts.tolist() == [None, known.routed_experts[1]]
