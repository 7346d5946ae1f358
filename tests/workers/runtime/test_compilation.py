"""The compiled path gives the stock gradient, compiles once, and falls back to eager execution."""

import numpy as np
import pytest
import torch

from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT
from tests.support.models import FAMILIES, stock_adapted, stock_model, write_adapter
from tests.support.workers import local_workers
from tests.workers.test_gradient import TOLERANCE, expected_actor_gradient, training_batch
from workers.runtime import compilation

COMPILED = f"{ACTOR}.use_torch_compile=true"


def gradient(workers, batch):
    """Run an update at a learning rate of zero, and return its gradient by parameter name."""
    learner, gradients = workers.group.worker.training.learners["actor"], {}
    trained = {
        name: p for name, p in learner.model.module.network.named_parameters() if p.requires_grad
    }
    hook = learner.optimizer.adamw.register_step_pre_hook(
        lambda *_: gradients.update(
            {name: p.grad.full_tensor().clone() for name, p in trained.items()}
        )
    )
    with hook:
        workers.update_actor(batch, lr=0)
    return gradients


def compiled_workers(folder, *options):
    return local_workers(folder, COMPILED, f"{ACTOR}.grad_clip=1e9", *options)


def graphs():
    return torch._dynamo.utils.counters["stats"]["unique_graphs"]


@pytest.mark.slow
def test_every_part_is_compiled_once_and_gives_the_stock_gradient(tiny_model):
    folder = tiny_model("qwen3")
    options = [f"{MODEL}.enable_gradient_checkpointing=true", f"{ACTOR}.entropy_coeff=0.3"]
    model, counts = stock_model(folder), [graphs()]
    with compiled_workers(folder, *options, f"{ROLLOUT}.temperature=0.7") as workers:
        for seed, sizes in enumerate([(4, 1, 3, 2, 3), (3, 2), (8, 8, 8, 8), (2,), (9, 7)]):
            batch = naive.random_batch(seed, sizes)
            batch = batch.with_columns(
                advantages=np.random.default_rng(0).normal(size=len(batch.mask)).astype("f4")
            )
            log_probs, entropy = naive.log_probs_and_entropy(model, batch, temperature=0.7)
            losses = naive.ppo_losses(
                log_probs, log_probs.detach(), naive.padded(batch, batch.advantages)
            )
            expected = naive.gradients(
                model, naive.average(losses - 0.3 * entropy, naive.padded(batch, batch.mask))
            )
            assert naive.relative_error(gradient(workers, batch), expected) < TOLERANCE
            counts.append(graphs())
        parts = {
            variant[0].__qualname__ for variant in workers.group.worker.device.compiler._verified
        }
    assert parts == {
        "Qwen3RMSNorm.forward",
        "Qwen3MLP.forward",
        "apply_rotary_pos_emb",
        "_statistics",
        "_gradient",
    }
    assert counts[0] < counts[1] == counts[-1]


@pytest.mark.slow
@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(tiny_model, messages, family):
    with compiled_workers(tiny_model(family)) as workers:
        actual = gradient(workers, training_batch())
        assert workers.group.worker.device.compiler.variants
        assert "without torch.compile" not in messages.text
    expected = expected_actor_gradient(stock_model(tiny_model(family)), training_batch())
    assert naive.relative_error(actual, expected) < TOLERANCE


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", TOLERANCE), ("bf16", 0.1)])
def test_an_adapter_and_the_reference_forward_pass_without_it(
    tiny_model, tmp_path, messages, precision, tolerance
):
    adapter, batch = write_adapter(tmp_path, tiny_model()), training_batch()
    options = [f"{MODEL}.lora_adapter_path={adapter}", f"trainer.precision={precision}"]
    # A KL term in the reward asks for a reference, and leaves the actor's loss as it is.
    options += [f"{MODEL}.enable_gradient_checkpointing=true", "algorithm.use_kl_in_reward=true"]
    with compiled_workers(tiny_model(), *options) as workers:
        actual = gradient(workers, batch)
        reference = workers.with_ref_log_probs(batch).ref_log_probs
    expected = expected_actor_gradient(stock_adapted(stock_model(tiny_model()), adapter), batch)
    assert naive.relative_error(actual, expected) < tolerance
    assert "without torch.compile" not in messages.text
    plain = naive.log_probs_and_entropy(stock_model(tiny_model()), batch)[0] * naive.padded(
        batch, batch.mask
    )
    torch.testing.assert_close(naive.padded(batch, reference), plain, atol=tolerance, rtol=0)


def without_a_compiler(monkeypatch):
    from torch._inductor import config, cpp_builder

    monkeypatch.setattr(config.cpp, "cxx", ("/absent/g++",))
    monkeypatch.setattr(config, "force_disable_caches", True)
    cpp_builder.cpp_compiler_search.cache_clear()
    torch._dynamo.reset()


def with_a_wrong_gradient(monkeypatch):
    def compiled(function):
        def call(*args):
            output = function(*args)
            return (
                output + 0.01 * (output - output.detach())
                if "MLP" in function.__qualname__
                else output
            )

        return call

    monkeypatch.setattr(compilation, "_compiled", compiled)


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(without_a_compiler, "C++ compiler"), (with_a_wrong_gradient, "differs from eager")],
)
def test_after_a_failure_it_trains_eagerly_and_says_so_once(
    tiny_model, monkeypatch, messages, fault, cause
):
    fault(monkeypatch)
    options = [
        f"{MODEL}.enable_gradient_checkpointing=true",
        f"{ACTOR}.ppo_max_token_len_per_gpu=60",
    ]
    with compiled_workers(tiny_model(), *options) as workers:
        actual = gradient(workers, training_batch())
        assert workers.group.worker.device.compiler.variants == 0
    expected = expected_actor_gradient(stock_model(tiny_model()), training_batch())
    assert naive.relative_error(actual, expected) < TOLERANCE
    [warning] = [message for message in messages.messages if "without torch.compile" in message]
    assert cause in warning
