"""However the work is split, the gradient is that of one padded batch in stock transformers."""

from functools import partial

import numpy as np
import pytest
import torch

from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT
from tests.support.models import FAMILIES, UNPACKABLE, stock_critic, stock_model
from tests.support.workers import open_workers
from workers.losses.aggregation import Totals
from workers.losses.objectives import actor_loss

TOLERANCE = 1e-4
SLOW = pytest.mark.slow


@pytest.fixture(
    scope="module",
    params=[pytest.param(1, marks=SLOW), pytest.param(2, marks=SLOW), 3],
    ids="{}-workers".format,
)
def load(request, ray_cluster):
    with open_workers(request.param) as load:
        yield load


def training_batch(**options):
    """One whole group and one further row have no advantage."""
    batch, random = naive.random_batch(**options), np.random.default_rng(1)

    def noise(scale=1.0):
        return (scale * random.normal(size=len(batch.mask))).astype(np.float32)

    silent = batch.spread((batch.groups == 2) | (np.arange(len(batch)) == 0))
    return batch.with_columns(
        advantages=noise() * ~silent, values=noise(), returns=noise(), ref_log_probs=noise(0.5) - 6
    )


def expected_actor_gradient(model, batch, old=None, mode="token-mean"):
    log_probs, _ = naive.log_probs_and_entropy(model, batch)
    losses = naive.ppo_losses(
        log_probs, log_probs.detach() if old is None else old, naive.padded(batch, batch.advantages)
    )
    return naive.gradients(
        model, naive.average(losses, naive.padded(batch, batch.mask), mode, scale=32)
    )


def is_slow(family, budget):
    if budget == 37:  # test_parallel.py compares the same gradients for these.
        return family in ("qwen3", "qwen3_5", "mistral")
    return (family, budget) not in (("llama", 1), ("qwen3_moe", 4096))


@pytest.mark.parametrize(
    ("family", "budget"),
    [
        pytest.param(family, budget, marks=SLOW if is_slow(family, budget) else ())
        for family in FAMILIES
        for budget in (1, 37, 4096)
    ],
)
def test_actor_and_critic(load, tiny_model, family, budget):
    actor, critic = tiny_model(family), tiny_model(family, critic=True)
    checkpointing = [
        f"{section}.enable_gradient_checkpointing={budget == 37}"
        for section in (MODEL, "critic.model")
    ]
    # One model gathers its weights for each micro-batch and the other keeps them, in turns.
    reshard = f"{ACTOR}.fsdp_config" if budget == 1 else "critic.fsdp"
    options = [
        f"{ACTOR}.ppo_max_token_len_per_gpu={budget}",
        f"{reshard}.reshard_after_forward=true",
        *checkpointing,
    ]
    workers = load(actor, *options, critic=critic)
    assert [bool(model.info.unpackable_because) for model in workers.models.values()] == [
        family in UNPACKABLE
    ] * 2
    batch = training_batch()

    metrics = workers.update_actor(batch, lr=0)
    [found] = workers.group.gradients("actor")[0]
    expected = expected_actor_gradient(stock_model(actor), batch)
    assert naive.relative_error(found, expected) < TOLERANCE
    assert metrics["actor/skipped_rows_ratio"] == pytest.approx(4 / 13)
    assert metrics["actor/grad_norm"] == pytest.approx(
        torch.nn.utils.get_total_norm(expected.values()).item(), rel=1e-4
    )

    metrics = workers.update_critic(batch, lr=0)
    model = stock_critic(critic)
    values = naive.values(model, batch)
    old = naive.padded(batch, batch.values)
    returns = naive.padded(batch, batch.returns)
    losses = (
        torch.max((values - returns) ** 2, (old + (values - old).clamp(-0.5, 0.5) - returns) ** 2)
        / 2
    )
    loss = naive.average(losses, naive.padded(batch, batch.mask))
    [found] = workers.group.gradients("critic")[0]
    assert naive.relative_error(found, naive.gradients(model, loss)) < TOLERANCE
    assert metrics["critic/vf_loss"] == pytest.approx(loss.item(), rel=1e-4)


@pytest.mark.parametrize(
    "mode", ["token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"]
)
def test_entropy_bonus_and_kl_loss_at_a_temperature(load, tiny_model, mode):
    options = [
        "entropy_coeff=0.3",
        "use_kl_loss=true",
        "kl_loss_coef=0.2",
        f"loss_agg_mode={mode}",
        "ppo_micro_batch_size_per_gpu=2",
    ]
    workers = load(
        tiny_model(), f"{ROLLOUT}.temperature=0.7", *(f"{ACTOR}.{option}" for option in options)
    )
    batch, model = training_batch(), stock_model(tiny_model())
    metrics = workers.update_actor(batch, lr=0)

    log_probs, entropy = naive.log_probs_and_entropy(model, batch, temperature=0.7)
    gap = naive.padded(batch, batch.ref_log_probs) - log_probs
    losses = naive.ppo_losses(log_probs, log_probs.detach(), naive.padded(batch, batch.advantages))
    losses = losses - 0.3 * entropy + 0.2 * (gap.exp() - gap - 1).clamp(-10, 10)
    expected = naive.gradients(
        model, naive.average(losses, naive.padded(batch, batch.mask), mode, scale=32)
    )
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE
    assert metrics["actor/skipped_rows_ratio"] == 0


def test_several_backward_calls_give_the_gradient_of_one(load, tiny_model):
    check_several_backward_calls(load(tiny_model()), tiny_model())


def check_several_backward_calls(workers, folder):
    actor, batch = workers.models.actor, training_batch()
    loss = partial(actor_loss, config=workers.config.actor, correction=workers.config.correction)
    parts = list(batch.cut([0, 1, 6, 6, len(batch)]))  # One cuts a group, and one is empty.

    for part in parts:
        actor.forward_backward(part, loss, Totals.of(*parts))
        actor.forward(batch, old_log_probs="log_probs")
    in_parts = actor.optim_step(lr=0)
    actor.forward_backward(batch, loss)
    at_once = actor.optim_step(lr=0)

    expected = expected_actor_gradient(stock_model(folder), batch)
    [first, second] = workers.group.gradients("actor")[0]
    assert naive.relative_error(first, expected) < TOLERANCE
    assert naive.relative_error(second, expected) < TOLERANCE
    assert in_parts["actor/pg_loss"] == pytest.approx(at_once["actor/pg_loss"], rel=1e-4)


@pytest.mark.parametrize("separate_pass", [False, True])
def test_mini_batches_and_epochs_follow_stock_adamw(load, tiny_model, separate_pass):
    """The third mini-batch has no signal at all, and must still move the weights by momentum."""
    workers = load(
        tiny_model("qwen3"),
        f"{ACTOR}.ppo_mini_batch_size=1",
        f"{ACTOR}.ppo_epochs=2",
        f"{ACTOR}.grad_clip=0.5",
    )
    batch, model = training_batch(), stock_model(tiny_model("qwen3"))
    metrics = workers.update_actor(
        workers.with_old_log_probs(batch) if separate_pass else batch, lr=1e-3
    )
    found = workers.group.gradients("actor")[0]

    parts = [batch.take(batch.groups == group) for group in range(5)]
    old = [naive.log_probs_and_entropy(model, part)[0].detach() for part in parts]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    assert len(found) == 10
    for number, gradient in enumerate(found):
        expected = expected_actor_gradient(model, parts[number % 5], old[number % 5])
        if number % 5 == 2:
            assert not any(tensor.any() for tensor in gradient.values())
        else:
            assert naive.relative_error(gradient, expected) < 20 * TOLERANCE, number
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
    assert metrics["actor/pg_clipfrac"] > 0


def test_passes_without_gradient(load, tiny_model):
    critic = tiny_model(critic=True)
    workers = load(
        tiny_model(),
        f"{ACTOR}.use_kl_loss=true",
        f"{ACTOR}.ppo_max_token_len_per_gpu=30",
        critic=critic,
    )
    batch = workers.with_ref_log_probs(workers.with_old_log_probs(naive.random_batch()))
    batch = workers.models["critic"].forward(batch, values="values")
    log_probs, entropy = naive.log_probs_and_entropy(stock_model(tiny_model()), batch)
    expected = {"old_log_probs": log_probs, "ref_log_probs": log_probs, "entropy": entropy}
    mask = naive.padded(batch, batch.mask)
    for name, column in (expected | {"values": naive.values(stock_critic(critic), batch)}).items():
        torch.testing.assert_close(
            naive.padded(batch, getattr(batch, name)), column * mask, atol=1e-4, rtol=0
        )


def test_bf16_is_close(load, tiny_model):
    workers = load(tiny_model(), "trainer.precision=bf16", f"{ACTOR}.ppo_max_token_len_per_gpu=37")
    workers.update_actor(training_batch(), lr=0)
    [found] = workers.group.gradients("actor")[0]
    assert {tensor.dtype for tensor in found.values()} == {torch.float32}
    assert (
        1e-4
        < naive.relative_error(
            found, expected_actor_gradient(stock_model(tiny_model()), training_batch())
        )
        < 0.1
    )


def test_a_layer_that_never_runs_in_bf16(load, tiny_model):
    def add_idle_layer(_):
        from workers.models import sharded_model

        add_head = sharded_model.add_value_head

        def add_both(network):
            sharded_model.add_value_head = add_head
            add_head(network)
            network.tower = torch.nn.Linear(4, 4)

        sharded_model.add_value_head = add_both

    load(tiny_model()).group.run(add_idle_layer)
    options = ["trainer.precision=bf16", f"{ACTOR}.ppo_max_token_len_per_gpu=1"]
    workers = load(tiny_model(), *options, critic=tiny_model(critic=True))
    assert workers.update_critic(training_batch(), lr=0)["critic/grad_norm"] > 0
    assert not workers.group.gradients("critic")[0][0]["tower.weight"].any()


def test_a_non_finite_gradient_on_one_rank_skips_the_update_on_all(load, tiny_model):
    workers, batch = load(tiny_model()), training_batch()
    before = workers.with_old_log_probs(batch).old_log_probs
    batch.advantages[-1] = np.inf
    metrics = workers.update_actor(batch, lr=0.1)
    assert metrics["actor/skipped_updates"] == 1
    np.testing.assert_array_equal(workers.with_old_log_probs(batch).old_log_probs, before)


@pytest.mark.parametrize("family", ["llama", "qwen3_moe", "mixtral"])
def test_the_export_is_the_trained_model(load, tiny_model, family, tmp_path):
    workers, batch = load(tiny_model(family)), training_batch()
    workers.group.run(
        lambda _: setattr(
            __import__("workers.checkpoint.export").checkpoint.export, "SHARD_BYTES", 100_000
        )
    )
    workers.update_actor(batch, lr=0.01)
    workers.models.actor.export(tmp_path / "model")
    trained = naive.padded(batch, workers.with_old_log_probs(batch).old_log_probs)
    mask = naive.padded(batch, batch.mask)
    exported, start = (
        naive.log_probs_and_entropy(stock_model(f), batch)[0] * mask
        for f in (tmp_path / "model", tiny_model(family))
    )
    torch.testing.assert_close(exported, trained, atol=1e-4, rtol=0)
    assert (exported - start).abs().max() > 0.5
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 1


def test_loading_never_holds_more_than_a_shard_and_a_block(load, tiny_model):
    def most_whole_blocks(worker):
        from unittest import mock

        from workers.models import loading
        from workers.models.sharded_model import ShardedModel

        held, convert = [], loading.convert_and_load_state_dict_in_model

        def convert_and_count(network, *arguments):
            report = convert(network, *arguments)
            whole = [
                name
                for name, p in network.named_parameters()
                if type(p) is torch.nn.Parameter and not p.is_meta
            ]
            held.append(len({loading.block_number(name) for name in whole}))
            return report

        with mock.patch.object(loading, "convert_and_load_state_dict_in_model", convert_and_count):
            ShardedModel(worker.training.roles["actor"], worker.device)
        return held

    assert load(tiny_model()).group.run(most_whole_blocks)[0] == [1, 1, 1]
