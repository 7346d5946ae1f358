"""In fp16 the gradient is that of stock transformers, however small or large the loss is."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from config.errors import DivergedError
from tests.support import naive
from tests.support.launches import ACTOR, MODEL
from tests.support.models import FAMILIES, stock_model
from tests.support.workers import RecordingWorker, local_workers, open_workers
from tests.workers.test_gradient import expected_actor_gradient, training_batch
from workers.losses.aggregation import Totals
from workers.losses.objectives import actor_loss
from workers.optim import loss_scale

FP16 = "trainer.precision=fp16"
SPLIT = f"{ACTOR}.ppo_max_token_len_per_gpu=37"
TOLERANCE = 0.01
SLOW = pytest.mark.slow


def in_fp16(folder, *overrides):
    return local_workers(folder, FP16, SPLIT, *overrides, worker_class=RecordingWorker)


def batch_with(factor):
    batch = training_batch()
    return batch.with_columns(advantages=batch.advantages * np.float32(factor))


def loss_of(workers):
    return partial(actor_loss, config=workers.config.actor, correction=workers.config.correction)


def last_gradient(workers, role="actor"):
    return workers.group.gradients(role)[0][-1]


def with_autocast_and_scaler(model, batch):
    """Return the loss and the gradient of torch's own recipe for fp16."""
    scaler, optimizer = torch.amp.GradScaler("cpu"), torch.optim.SGD(model.parameters())
    with torch.autocast("cpu", torch.float16):
        logits = naive.logits(model, batch)
    tokens = naive.padded(batch, batch.token_ids).long()
    log_probs = logits.float().log_softmax(-1).gather(-1, tokens[..., None])[..., 0]
    old, advantages, mask = (
        naive.padded(batch, column)
        for column in (batch.old_log_probs, batch.advantages, batch.mask)
    )
    loss = naive.average(naive.ppo_losses(log_probs, old, advantages), mask)
    scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    return loss.item(), {name: weight.grad for name, weight in model.named_parameters()}


def test_a_small_gradient_is_that_of_torchs_recipe_and_is_lost_without_the_scale(tiny_model):
    """Each token weighs 1e-6, as it does in a mini-batch of a million."""
    batch, model = batch_with(1e-4), stock_model(tiny_model())
    exact = expected_actor_gradient(model, batch)
    log_probs = naive.log_probs_and_entropy(model, batch)[0].detach()
    rows = [row[:length] for row, length in zip(log_probs, batch.lengths, strict=True)]
    batch = batch.with_columns(old_log_probs=torch.cat(rows).numpy())
    stock_loss, stock = with_autocast_and_scaler(stock_model(tiny_model()), batch)
    with in_fp16(tiny_model()) as workers:
        metrics = workers.update_actor(batch, lr=0)
        scaled = last_gradient(workers)
        workers.group.worker.training.learners["actor"].loss_scale = None
        workers.update_actor(batch, lr=0)
        unscaled = last_gradient(workers)
    assert (metrics["actor/loss_scale"], metrics["actor/overflows"]) == (2**16, 0)
    assert metrics["actor/pg_loss"] == pytest.approx(stock_loss, abs=1e-7)
    assert {tensor.dtype for tensor in scaled.values()} == {torch.float32}
    assert naive.relative_error(scaled, stock) < TOLERANCE
    assert 1e-4 < naive.relative_error(scaled, exact) < 2 * naive.relative_error(stock, exact)
    assert naive.relative_error(unscaled, exact) > 10 * TOLERANCE


def check_an_overflow_loses_nothing(workers, folder, tolerance=TOLERANCE):
    """Only one row overflows, so on several ranks only one of them sees it."""
    actor, batch = workers.models.actor, training_batch()
    factors = batch.spread(np.where(np.arange(len(batch)) == 3, 300, 1).astype(np.float32))
    batch = batch.with_columns(advantages=batch.advantages * factors)
    parts = list(batch.cut([0, 1, 6, 6, len(batch)]))
    for part in parts:
        actor.forward_backward(part, loss_of(workers), Totals.of(*parts))
    metrics = actor.optim_step(lr=0)

    expected = expected_actor_gradient(stock_model(folder), batch)
    assert naive.relative_error(last_gradient(workers), expected) < tolerance
    norm = torch.nn.utils.get_total_norm(expected.values()).item()
    assert metrics["actor/grad_norm"] == pytest.approx(norm, rel=tolerance)
    assert metrics["actor/pg_loss"] == pytest.approx(-batch.advantages[batch.mask].mean(), rel=1e-4)
    assert metrics["actor/overflows"] > 0 and metrics["actor/skipped_updates"] == 0
    scales = workers.group.run(lambda worker: worker.training.learners["actor"].loss_scale.value)
    assert {*scales} == {metrics["actor/loss_scale"]} == {2 ** (16 - metrics["actor/overflows"])}


@pytest.mark.parametrize(
    "family",
    [pytest.param(family, marks=() if family == "llama" else SLOW) for family in FAMILIES],
)
def test_an_overflow_loses_nothing(tiny_model, family):
    with in_fp16(tiny_model(family)) as workers:
        check_an_overflow_loses_nothing(workers, tiny_model(family))


@SLOW
def test_all_ranks_agree_on_an_overflow(tiny_model, ray_cluster):
    layouts = [
        ("llama", "fsdp_size=2"),
        ("llama", "offload_policy=true"),
        ("qwen3_5", "ulysses_sequence_parallel_size=2"),
        ("qwen3_moe", "expert_parallel_size=2"),
    ]
    with open_workers(4) as load:
        for family, layout in layouts:
            options = [
                f"{ACTOR}.fsdp_config.{layout}",
                f"{MODEL}.enable_gradient_checkpointing=true",
            ]
            workers = load(tiny_model(family), FP16, SPLIT, *options)
            check_an_overflow_loses_nothing(workers, tiny_model(family))


@SLOW
@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("llama", [f"{MODEL}.lora_rank=4"]),
        ("qwen3_moe", [f"{MODEL}={{lora_rank:4,target_parameters:[down_proj]}}"]),
        ("llama", [f"{ACTOR}.fsdp_config.model_dtype=bf16"]),
        ("llama", [f"{ACTOR}.entropy_coeff=0.1", f"{ACTOR}.use_kl_loss=true"]),
    ],
    ids=["lora", "lora with experts", "bf16 weights", "entropy and kl"],
)
@pytest.mark.parametrize("factor", [1e-3, 1e3])
def test_other_backward_passes_give_the_gradient_of_fp32(tiny_model, family, options, factor):
    def scaled_loss(loss, *arguments):
        plain = loss(*arguments)
        return replace(plain, value=plain.value * factor)

    gradients = []
    for precision in ("fp32", "fp16"):
        with in_fp16(tiny_model(family), *options, f"trainer.precision={precision}") as workers:
            workers.models.actor.forward_backward(
                training_batch(), partial(scaled_loss, loss_of(workers))
            )
            workers.models.actor.optim_step(lr=0)
            gradients.append({name: one.float() for name, one in last_gradient(workers).items()})
    assert naive.relative_error(gradients[1], gradients[0]) < 2 * TOLERANCE


def test_the_scale_doubles_after_steps_without_an_overflow_up_to_a_limit():
    scale, seen = loss_scale.LossScale(), {}
    for step in range(1, 5000):
        if step == 300:
            scale.halve()
        scale.count_step()
        seen.setdefault(scale.value, step)
        if step == 698:
            assert scale.value == 2**15
    assert seen[2**17] == 299 + 2 * 400 and max(seen) == 2**24


def test_what_no_scale_can_mend_stops_the_run_with_its_cause_and_cure(tiny_model):
    cure = r".*\n.*computes in fp16.*trainer.precision=fp32"
    with (
        pytest.raises(DivergedError, match=f"gradient is NaN or infinite even without{cure}"),
        in_fp16(tiny_model()) as workers,
    ):
        workers.update_actor(batch_with(1e9).take([1]), lr=0)
    with (
        pytest.raises(DivergedError, match=f"actor's forward pass gives NaN or infinity{cure}"),
        in_fp16(tiny_model()) as workers,
    ):
        weights = workers.group.worker.training.models["actor"].changing_tensors()
        weights["model.layers.0.post_attention_layernorm.weight"].detach().fill_(1e4)
        workers.models.actor.forward_backward(training_batch().take([1]), loss_of(workers))
        workers.models.actor.optim_step(lr=0)
