"""The whole model as a session's policy, against stock transformers."""

import shutil

import numpy as np
import pytest

from config.errors import UserError
from tests.support.launches import ACTOR
from tests.support.policies import (
    ADAM,
    Stock,
    assert_identical,
    assert_trains_like,
    log_probs,
    session_roles,
    session_workers,
    step,
    weighted_batch,
)
from tests.support.simulated_cuda import simulated_cuda
from tests.support.workers import open_workers
from tests.trainer.cluster.test_adapters import nan_gradient
from trainer.cluster.policies import FullPolicy

BATCH = weighted_batch(9, group_sizes=(2, 1))


def after_a_step(policy):
    step(policy, BATCH)
    return log_probs(policy, BATCH)


def assert_goes_on_alike(policy, folder):
    """It must do so after a load, and after failures that leave it as it was."""
    policy.save(folder / "state", with_optimizer=True)
    expected = after_a_step(policy)
    damaged = folder / "damaged"
    policy.save(damaged, with_optimizer=True)
    shard = max(damaged.glob("shards/*.distcp"))
    shard.write_bytes(shard.read_bytes()[:-2000] + bytes(2000))
    policy.load(folder / "state", with_optimizer=True)
    with pytest.raises(UserError, match="corrupted"):
        policy.load(damaged, with_optimizer=True)
    policy.forward_backward(BATCH, nan_gradient)
    with pytest.raises(UserError, match="gradient is NaN"):
        policy.optim_step(ADAM)
    assert_identical(after_a_step(policy), expected)


def test_steps_equal_those_of_transformers_and_go_on_after_a_load(tiny_model, tmp_path):
    with session_workers(tiny_model()) as workers:
        policy, stock = FullPolicy(workers.models), Stock(tiny_model())
        assert_trains_like(policy, stock, steps=2, between=workers.generator.load)
        trained = log_probs(policy, BATCH)
        policy.save(tmp_path / "weights", with_optimizer=False)
        np.testing.assert_allclose(Stock(tmp_path / "weights").log_probs(BATCH), trained, atol=1e-4)
        assert_goes_on_alike(policy, tmp_path)
        with pytest.raises(UserError, match="no optimizer state"):
            policy.load(tmp_path / "weights", with_optimizer=True)
        with pytest.raises(UserError, match="holds no whole model"):
            policy.load(tmp_path, with_optimizer=False)

        policy.load(tiny_model(), with_optimizer=False)
        assert_trains_like(policy, Stock(tiny_model()), steps=1)
        workers.generator.load()
        engine = workers.group.worker.generation.engine
        assert engine.version == policy.version == workers.models.actor.version == 7


@pytest.mark.slow
@pytest.mark.parametrize(
    "overrides",
    [
        ["trainer.precision=bf16"],
        ["trainer.precision=bf16", f"{ACTOR}.fsdp_config.model_dtype=bf16"],
        ["trainer.precision=fp16"],
    ],
)
def test_16_bits_go_on_alike(published, tmp_path, overrides):
    with session_workers(published, *overrides) as workers:
        policy = FullPolicy(workers.models)
        first = after_a_step(policy)
        assert_goes_on_alike(policy, tmp_path)
        policy.load(published, with_optimizer=False)
        assert_identical(after_a_step(policy), first)


@pytest.mark.slow
def test_the_gradient_leaves_the_gpu_while_the_engine_is_awake(tiny_model, tmp_path):
    offload = [f"{ACTOR}.fsdp_config.{part}_offload=true" for part in ("param", "optimizer")]
    with (
        simulated_cuda(),
        session_workers(tiny_model(), "trainer.device=cuda", *offload) as workers,
    ):
        module = workers.group.worker.training.models["actor"].module

        def generate():
            assert all(one.grad.is_cuda for one in module.parameters())
            workers.generator.load()
            assert not any(one.is_cuda or one.grad is not None for one in module.parameters())

        policy = FullPolicy(workers.models)
        assert_trains_like(policy, Stock(tiny_model()), steps=2, between=generate)
        assert_goes_on_alike(policy, tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_two_ranks_save_what_one_goes_on_from(tiny_model, tmp_path, ray_cluster, family):
    model = tiny_model(family)
    overrides = [f"{ACTOR}.fsdp_config.expert_parallel_size=2"] * (family != "llama")
    with open_workers(2) as load:
        policy = FullPolicy(load(model, *overrides, declare=session_roles).models)
        assert_trains_like(policy, Stock(model), steps=2)
        saved = log_probs(policy, BATCH)
        assert_goes_on_alike(policy, tmp_path)
        expected = log_probs(policy, BATCH)
        plain = tmp_path / "plain"
        shutil.copytree(tmp_path / "state", plain, ignore=shutil.ignore_patterns("shards"))
        policy.load(plain, with_optimizer=False)
        assert_identical(log_probs(policy, BATCH), saved)
    with session_workers(model) as workers:
        policy = FullPolicy(workers.models)
        policy.load(tmp_path / "state", with_optimizer=True)
        np.testing.assert_allclose(after_a_step(policy), expected, atol=1e-3)
