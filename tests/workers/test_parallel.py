"""Sequence parallelism, hybrid sharding, offload and bf16 weights keep the stock gradient."""

import numpy as np
import pytest
import torch

from config.errors import UserError
from rollout.batch import Batch
from tests.support import naive
from tests.support.launches import ACTOR, MODEL
from tests.support.models import stock_adapted, stock_critic, stock_model, write_adapter
from tests.support.workers import open_workers
from tests.workers import test_post_training as post_training
from tests.workers.models import test_vision as vision
from tests.workers.test_gradient import TOLERANCE, expected_actor_gradient, training_batch

ULYSSES, EXPERTS = "ulysses_sequence_parallel_size", "expert_parallel_size"
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=[pytest.param(2, marks=SLOW), 4], ids="{}-workers".format)
def load(request, ray_cluster):
    with open_workers(request.param) as load:
        load.count = request.param
        yield load


def everywhere(**settings):
    sections = (f"{ACTOR}.fsdp_config", "actor_rollout_ref.ref.fsdp_config", "critic.fsdp")
    return [f"{section}.{name}={value}" for section in sections for name, value in settings.items()]


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        pytest.param("llama", {ULYSSES: 2}, marks=SLOW),
        ("qwen3", {ULYSSES: 4, "reshard_after_forward": True}),
        pytest.param("qwen3_moe", {ULYSSES: 2, "fsdp_size": 2}, marks=SLOW),
        ("qwen3_5", {ULYSSES: 2}),
        pytest.param("gpt_oss", {ULYSSES: 4}, marks=SLOW),
        ("qwen2", {"fsdp_size": 2, "reshard_after_forward": False}),
        pytest.param("qwen3_moe", {EXPERTS: 4}, marks=SLOW),
        ("qwen3_5_moe", {EXPERTS: 2, ULYSSES: 2, "reshard_after_forward": True}),
        ("gpt_oss", {EXPERTS: 2, "fsdp_size": 2}),
        pytest.param("glm4_moe", {EXPERTS: 2, "offload_policy": True}, marks=SLOW),
        ("mistral", {"fsdp_size": 1, "offload_policy": True}),
    ],
    ids=str,
)
def test_actor_reference_and_critic(load, tiny_model, tmp_path, family, settings):
    """The models have two key heads, so four ranks outnumber them."""
    settings = settings | {
        name: min(settings.get(name, 1), load.count) for name in (ULYSSES, EXPERTS)
    }
    actor, critic, batch = tiny_model(family), tiny_model(family, critic=True), training_batch()
    options = [
        f"{ACTOR}.ppo_max_token_len_per_gpu=19",
        "algorithm.use_kl_in_reward=true",
        "critic.cliprange_value=99",
    ]
    workers = load(
        actor,
        *everywhere(**settings),
        *options,
        f"{MODEL}.enable_gradient_checkpointing={family.startswith('qwen3')}",
        critic=critic,
    )
    mask, stock = naive.padded(batch, batch.mask), stock_model(actor)
    reference = naive.padded(batch, workers.with_ref_log_probs(batch).ref_log_probs)
    torch.testing.assert_close(
        reference, naive.log_probs_and_entropy(stock, batch)[0] * mask, atol=1e-4, rtol=0
    )

    workers.update_actor(batch, lr=0.01)
    error = naive.relative_error(
        workers.group.gradients("actor")[0][0], expected_actor_gradient(stock, batch)
    )
    assert error < TOLERANCE
    workers.models.actor.export(tmp_path / "model")
    trained = naive.padded(batch, workers.with_old_log_probs(batch).old_log_probs)
    exported = naive.log_probs_and_entropy(stock_model(tmp_path / "model"), batch)[0] * mask
    torch.testing.assert_close(exported, trained, atol=1e-4, rtol=0)

    metrics, stock = workers.update_critic(batch, lr=0), stock_critic(critic)
    loss = naive.average(
        (naive.values(stock, batch) - naive.padded(batch, batch.returns)) ** 2 / 2, mask
    )
    assert metrics["critic/vf_loss"] == pytest.approx(loss.item(), rel=1e-4)
    error = naive.relative_error(
        workers.group.gradients("critic")[0][0], naive.gradients(stock, loss)
    )
    assert error < TOLERANCE


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", TOLERANCE), ("bf16", 0.1)])
def test_sft_where_only_the_last_rank_predicts(load, tiny_model, tmp_path, precision, tolerance):
    batch = Batch.of_rows([(range(2, 30), [7, 8]), (range(3, 40), [9])])
    options = [
        f"{ACTOR}.{ULYSSES}={load.count}",
        f"{ACTOR}.ppo_max_token_len_per_gpu=1",
        f"trainer.precision={precision}",
    ]
    workers = load(tiny_model("qwen2"), *options, supervised=True)
    stock = stock_model(tiny_model("qwen2"))
    metrics = workers.update_actor(batch, lr=0)
    loss = naive.average(
        -naive.log_probs_and_entropy(stock, batch)[0], naive.padded(batch, batch.mask)
    )
    assert metrics["train/loss"] == pytest.approx(loss.item(), rel=tolerance)
    error = naive.relative_error(
        workers.group.gradients("actor")[0][0], naive.gradients(stock, loss)
    )
    assert error < tolerance


@pytest.mark.parametrize("k", [7, None])
def test_sdpo_under_lora(load, tiny_model, tmp_path, k):
    adapter, batch = write_adapter(tmp_path, tiny_model()), post_training.taught_batch()
    options = [
        f"{ACTOR}.{ULYSSES}=2",
        f"{MODEL}.lora_adapter_path={adapter}",
        f"{post_training.DISTIL}.distillation_topk={k}",
    ]
    workers = load(tiny_model(), *post_training.SDPO, *options, f"{ACTOR}.fsdp_config.fsdp_size=2")
    workers.update_actor(batch, lr=0)
    stock = stock_adapted(stock_model(tiny_model()), adapter)
    expected = post_training.expected_sdpo_gradient(
        stock, post_training.on_teacher_prompts(stock, batch), batch, k, 0.5
    )
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE


@pytest.mark.parametrize("family", ["qwen3_vl", "idefics3"])
def test_images_that_span_ranks(load, tiny_model, tmp_path, family):
    workers, prompts = vision.start(
        load, tiny_model(family), tmp_path, f"{ACTOR}.{ULYSSES}={load.count}"
    )
    batch = vision.responses_to(vision.drawn(prompts), (1, 2, 2))
    model = vision.stock_vision_model(tiny_model(family))
    workers.update_actor(batch, lr=0)
    log_probs = vision.stock_log_probs(model, tiny_model(family), batch)
    loss = -(log_probs * torch.tensor(batch.advantages)).mean()
    error = naive.relative_error(
        workers.group.gradients("actor")[0][0], naive.gradients(model, loss)
    )
    assert error < TOLERANCE


@SLOW
def test_activations_fall_in_proportion(load, tiny_model):
    def saved_bytes(worker, tokens):
        storages = {}

        def note(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            # Short rows, since the CPU's kernel alone keeps a square mask for each, on every rank.
            output = worker.training.models["actor"].forward(
                Batch.of_rows([([1], [n] * 16) for n in range(tokens // 16)])
            )
        output["log_probs"].sum().backward()
        return sum(storages.values())

    def growth(ranks):
        """Without the weights, which the backward pass keeps too."""
        group = load(tiny_model(), f"{ACTOR}.{ULYSSES}={ranks}").group
        return max(group.run(lambda worker: saved_bytes(worker, 256) - saved_bytes(worker, 128)))

    # Four ranks hold each of the two key heads twice, which adds a fifth.
    margin = 0.25 if load.count == 4 else 0.15
    assert growth(load.count) == pytest.approx(growth(1) / load.count, rel=margin)


@SLOW
def test_bf16_weights_keep_small_updates_and_resume(load, tiny_model, tmp_path):
    def small_steps(worker):
        from workers.checkpoint.shards import restore, state_of

        learner = worker.training.learners["actor"]
        weight = worker.training.models["actor"].module.network.model.norm.weight

        def step(count):
            for _ in range(count):
                weight.grad = torch.ones_like(weight)
                learner.optimizer.adamw.param_groups[0] |= {"lr": 1e-4, "weight_decay": 0}
                learner.optimizer.adamw.step()
            return weight.full_tensor().float().mean().item()

        step(60)
        torch.distributed.checkpoint.save(
            state_of(learner, ["model", "optimizer"]), checkpoint_id=tmp_path / "shards"
        )
        undisturbed = step(60)
        learner.optimizer.adamw.state.clear()
        restore(learner, tmp_path, ["model", "optimizer"])
        return weight.dtype, undisturbed, step(60)

    workers = load(tiny_model(), f"{ACTOR}.fsdp_config.model_dtype=bf16", "trainer.precision=bf16")
    dtype, undisturbed, resumed = workers.group.run(small_steps)[0]
    # Each step is a twentieth of what bf16 can show beside 1.
    assert dtype == torch.bfloat16
    assert undisturbed == pytest.approx(1 - 120e-4, abs=2e-3)
    assert resumed == undisturbed
    workers = load(
        tiny_model(),
        f"{ACTOR}.fsdp_config.model_dtype=bf16",
        "trainer.precision=bf16",
        post_training.BUDGET,
    )
    workers.update_actor(batch := training_batch(), lr=0.01)
    found = {
        name: tensor.float() for name, tensor in workers.group.gradients("actor")[0][0].items()
    }
    error = naive.relative_error(found, expected_actor_gradient(stock_model(tiny_model()), batch))
    assert error < 0.1
    assert np.isfinite(workers.with_old_log_probs(batch).old_log_probs).all()


def test_hybrid_sharding_reduces_across_replicas_once_per_mini_batch(load, tiny_model):
    def count_all_reduces(worker):
        from unittest import mock

        worker.spy = mock.patch("torch.distributed.all_reduce", wraps=torch.distributed.all_reduce)
        worker.all_reduce = worker.spy.start()

    counts = []
    for rows in (13, 1):
        settings = everywhere(fsdp_size=load.count // 2, reshard_after_forward=True)
        workers = load(tiny_model(), *settings, f"{ACTOR}.ppo_micro_batch_size_per_gpu={rows}")
        workers.group.run(count_all_reduces)
        workers.update_actor(training_batch(), lr=0)
        counts += workers.group.run(
            lambda worker: (worker.spy.stop(), worker.all_reduce.call_count)[1]
        )
        expected = expected_actor_gradient(stock_model(tiny_model()), training_batch())
        assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE
    assert set(counts) == {4}, (
        "one for each of the two blocks, one for the rest, and one to check the weights"
    )


@SLOW
def test_compiled_parts_under_sequence_parallelism(load, tiny_model):
    workers = load(tiny_model("qwen3"), *everywhere(**{ULYSSES: 2, "use_torch_compile": True}))
    workers.update_actor(training_batch(), lr=0)
    expected = expected_actor_gradient(stock_model(tiny_model("qwen3")), training_batch())
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE
    assert all(
        workers.group.run(
            lambda worker: worker.device.compiler.variants and not worker.device.compiler.failure
        )
    )


def test_a_model_that_cannot_be_packed_is_refused(load, tiny_model):
    """Last, since it ends the workers."""
    with pytest.raises(UserError, match=f"soft-caps its attention. Set {ULYSSES}=1"):
        load(tiny_model("gemma2"), f"{ACTOR}.{ULYSSES}=2")
