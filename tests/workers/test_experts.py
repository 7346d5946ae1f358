"""Expert parallelism and adapters on experts change neither the gradient nor what is stored."""

import numpy as np
import pytest
import torch

from config.errors import UserError
from config.schema import ModelConfig
from rollout.batch import Batch
from rollout.models.meta_model import build_meta_model
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT, needs_vllm
from tests.support.models import architecture, stock_adapted, stock_model, write_adapter
from tests.support.workers import open_workers
from tests.workers import test_post_training as post_training
from tests.workers.test_gradient import (
    TOLERANCE,
    check_several_backward_calls,
    expected_actor_gradient,
    training_batch,
)
from tests.workers.test_weight_sync import LIMIT, large_update, sample
from workers.experts.adapter import ExpertAdapter
from workers.models.adapter import Adapter

SIZE = f"{ACTOR}.fsdp_config.expert_parallel_size"
STACKS = ["gate_up_proj", "down_proj"]
SLOW = pytest.mark.slow


@pytest.fixture(scope="module", params=[pytest.param(2, marks=SLOW), 4], ids="{}-workers".format)
def load(request, ray_cluster):
    with open_workers(request.param) as load:
        load.count = request.param
        yield load


def log_prob_gap(workers, model, batch, column="old_log_probs"):
    add = workers.with_old_log_probs if column == "old_log_probs" else workers.with_ref_log_probs
    expected = naive.log_probs_and_entropy(model, batch)[0] * naive.padded(batch, batch.mask)
    return (naive.padded(batch, getattr(add(batch), column)) - expected).abs().max()


@pytest.mark.parametrize(
    "family",
    [
        "gpt_oss",
        *(pytest.param(name, marks=SLOW) for name in ("qwen3_moe", "qwen3_5_moe", "glm4_moe")),
    ],
)
def test_ranks_and_experts_without_tokens_and_the_clipped_norm(load, tiny_model, tmp_path, family):
    """Only one rank has a row.

    The others run filler, and a bias keeps every token from the last rank's experts.
    """
    stock, batch = stock_model(tiny_model(family)), Batch.of_rows([([5], [6, 7])])
    for name, tensor in stock.state_dict().items():
        if name.endswith(("router.bias", "e_score_correction_bias")):
            tensor[len(tensor) // 2 :] = -100
    stock.save_pretrained(tmp_path)
    for file in tiny_model(family).glob("tokenizer*"):
        (tmp_path / file.name).write_bytes(file.read_bytes())
    options = [
        f"{SIZE}={load.count}",
        f"{ACTOR}.grad_clip=0.01",
        f"{MODEL}.enable_gradient_checkpointing=true",
    ]
    workers = load(tmp_path, *options)
    batch = batch.with_columns(advantages=np.array([1, -2], np.float32))
    metrics, expected = workers.update_actor(batch, lr=0), expected_actor_gradient(stock, batch)
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE
    norm = torch.stack([tensor.norm() for tensor in expected.values()]).norm()
    assert metrics["actor/grad_norm"] == pytest.approx(norm.item(), rel=1e-4)
    assert metrics["actor/experts/idle_ratio"] >= (0.5 if family != "qwen3_moe" else 0.125)

    def first_moments(worker):
        network = worker.training.models["actor"].module.network
        optimizer = worker.training.learners["actor"].optimizer
        return {
            name: optimizer.state_of(weight)["exp_avg"].full_tensor()
            for name, weight in network.named_parameters()
        }

    clipped = {name: (1 - 0.9) * tensor * 0.01 / norm for name, tensor in expected.items()}
    assert naive.relative_error(workers.group.run(first_moments)[0], clipped) < TOLERANCE


def test_several_backward_calls_divide_the_experts_gradients_once(load, tiny_model):
    folder = tiny_model("qwen3_moe")
    check_several_backward_calls(load(folder, f"{SIZE}=2"), folder)


@SLOW
def test_a_checkpoint_resumes_at_any_other_size(load, tiny_model, tmp_path):
    def save(worker):
        from workers.checkpoint.shards import ShardFiles, state_of

        state = state_of(worker.training.learners["actor"], ["model", "optimizer"])
        torch.distributed.checkpoint.async_save(
            state, storage_writer=ShardFiles(folder / "actor/shards")
        ).result()

    def step(workers):
        workers.update_actor(training_batch(), lr=0.01)
        return workers.group.run(
            lambda worker: dict(worker.training.models["actor"].full_weights(False))
        )[0]

    expected, folder = None, None
    for number, size in enumerate((2, load.count, 1, 2)):
        workers = load(tiny_model("gpt_oss"), f"{SIZE}={size}")
        if folder:
            workers.group.load_checkpoint(folder, {"actor": ["model", "optimizer"]}, 0)
            assert naive.relative_error(step(workers), expected) < 1e-3
        else:
            step(workers)
        folder = tmp_path / str(number)
        workers.group.run(save)
        expected = step(workers)


@pytest.mark.parametrize(
    ("family", "size", "modules"),
    [
        ("gpt_oss", 2, ["q_proj"]),
        ("qwen3_moe", 1, []),
        pytest.param("glm4_moe", 2, ["o_proj"], marks=SLOW),
        pytest.param("qwen3_5_moe", 2, ["q_proj"], marks=SLOW),
    ],
)
def test_an_adapter_on_experts_is_pefts(load, tiny_model, tmp_path, family, size, modules):
    model, batch = tiny_model(family), training_batch()
    adapter = write_adapter(
        tmp_path / "peft", model, r=3, target_modules=modules, target_parameters=STACKS
    )
    workers = load(
        model,
        f"{SIZE}={size}",
        f"{MODEL}.lora_adapter_path={adapter}",
        "algorithm.use_kl_in_reward=true",
    )
    assert log_prob_gap(workers, stock_model(model), batch, "ref_log_probs") < 1e-4
    workers.update_actor(batch, lr=0.01)
    found = {}
    for name, gradient in workers.group.gradients("actor")[0][0].items():
        experts, side, stack = name.rsplit(".", 2)
        if stack in STACKS:
            name = f"{experts}{'.base_layer' * (stack == STACKS[0])}.{side}.default.weight"
            gradient = ExpertAdapter.in_peft_layout(side, gradient)
        found[name] = gradient
    expected = expected_actor_gradient(stock_adapted(stock_model(model), adapter), batch)
    assert naive.relative_error(found, expected) < TOLERANCE

    def write(worker):
        actor = worker.training.models["actor"]
        actor.adapter.write(actor.full_adapter(), tmp_path / f"adapter_{worker.rank}")

    workers.group.run(write)
    workers.models.actor.export(tmp_path / "merged")
    assert (
        log_prob_gap(workers, stock_adapted(stock_model(model), tmp_path / "adapter_0"), batch)
        < 1e-4
    )
    assert log_prob_gap(workers, stock_model(tmp_path / "merged"), batch) < 1e-4


def test_a_new_adapter_on_experts_and_routers_trains_in_bf16_and_reaches_the_engine(
    load, tiny_model
):
    adapter = [
        f"{MODEL}.lora_rank=4",
        f"{MODEL}.target_modules=[]",
        f"{MODEL}.target_parameters=[down_proj,gate.weight]",
    ]
    workers = load(
        tiny_model("qwen3_moe"),
        f"{SIZE}=2",
        *adapter,
        "trainer.precision=bf16",
        f"{ROLLOUT}.temperature=0.8",
    )
    batch, _ = sample(workers)
    workers.update_actor(
        batch.with_columns(advantages=np.ones(len(batch.mask), np.float32)), lr=0.05
    )
    moved = np.abs(workers.with_old_log_probs(batch).old_log_probs - batch.old_log_probs).mean()
    assert sample(workers)[1] < LIMIT["bf16"] < moved


def test_sdpo_with_a_teacher_that_follows(load, tiny_model):
    workers = load(tiny_model("qwen3_moe"), *post_training.SDPO, f"{SIZE}=2")
    batch = post_training.taught_batch()
    workers.update_actor(batch, lr=0.01)
    stock, settings = stock_model(tiny_model("qwen3_moe")), workers.config.sdpo
    teacher = post_training.on_teacher_prompts(stock, batch)
    expected = post_training.expected_sdpo_gradient(
        stock, teacher, batch, settings.distillation_topk, 0.5
    )
    assert naive.relative_error(workers.group.gradients("actor")[0][0], expected) < TOLERANCE


@SLOW
@needs_vllm
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_weights_reach_the_expert_parallelism_of_vllm(load, tiny_model, family):
    engine = [
        f"{ROLLOUT}.{key}"
        for key in ("name=vllm", "tensor_model_parallel_size=2", "expert_parallel_size=2")
    ]
    workers = load(
        tiny_model(family),
        f"{SIZE}=2",
        *engine,
        "trainer.precision=bf16",
        f"{ROLLOUT}.temperature=0.8",
    )
    batch, before = sample(workers)
    large_update(workers, batch)
    assert max(before, sample(workers)[1]) < LIMIT["bf16"]

    def experts_held(worker):
        model = worker.generation.engine._engine.collective_rpc(lambda inner: inner.get_model())[0]
        return {
            len(weight) for name, weight in model.named_parameters() if name.endswith("w2_weight")
        }

    assert workers.group.run(experts_held)[0] == {2}


@pytest.mark.parametrize(
    ("family", "message"), [("llama", "has none"), ("qwen3_moe", "has gate_up_proj, down_proj")]
)
def test_target_parameters_that_match_nothing(family, message):
    network = build_meta_model(architecture(family), torch.float32)
    with pytest.raises(UserError, match=f"up_proj matches no matrix of fused experts.*{message}"):
        Adapter(network, ModelConfig("model", lora_rank=2, target_parameters=["up_proj"]))
