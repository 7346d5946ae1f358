"""Many adapters on one frozen base, against stock transformers with peft."""

import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from config.errors import UserError
from tandem_internal.session_values import Adam, NewAdapter
from tests.support import naive
from tests.support.launches import ACTOR, MODEL
from tests.support.models import write_adapter
from tests.support.policies import (
    ADAM,
    HOSTING,
    Stock,
    assert_identical,
    assert_trains_like,
    log_probs,
    saved_tensors,
    session_roles,
    session_workers,
    step,
    weighted_batch,
    weighted_loss,
)
from tests.support.simulated_cuda import simulated_cuda
from tests.support.workers import config_for, local_workers, open_workers
from trainer.cluster.adapters import LOADED_FOLDERS, Adapters
from trainer.memory.estimate import Hardware, ModelMemory
from trainer.memory.shape import shapes_of
from workers.losses.objectives import Loss

WHOLE = NewAdapter(rank=4, alpha=6, seed=1, head=True)
SMALL = NewAdapter(rank=2, alpha=2, seed=2, mlp=False)
BATCH = weighted_batch(9, group_sizes=(2, 1))
WEIGHTS = "adapter_model.safetensors"
pytestmark = pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")


def nan_gradient(outputs, batch, totals):
    """Its value is finite."""
    return Loss((outputs["log_probs"] * 0).abs().sqrt().sum())


def raising(outputs, batch, totals):
    if 0 in batch.ids:  # With several ranks, only one of them raises.
        raise KeyError("no such column")
    return weighted_loss(outputs, batch, totals)


def compare_with_peft(models, model, folder, shape=WHOLE, **options):
    adapters = Adapters(models)
    policy, other = adapters.create("policy", shape), adapters.create("other", SMALL)
    policy.save(folder / "start", with_optimizer=False)
    stock = Stock(model, folder / "start")
    assert_trains_like(policy, stock, between=lambda: step(other, BATCH), **options)
    return adapters, policy, stock


def assert_goes_on_alike(adapters, policy, folder):
    policy.save(folder / "state", with_optimizer=True)
    loaded = adapters.load("loaded", folder / "state", with_optimizer=True)
    assert step(policy, BATCH) == step(loaded, BATCH)
    assert_identical(saved_tensors(policy, folder / "a"), saved_tensors(loaded, folder / "b"))


@pytest.fixture(scope="class")
def workers(tiny_model):
    with session_workers(tiny_model(), HOSTING) as workers:
        yield workers


class TestOneWorker:
    @pytest.fixture
    def adapters(self, workers):
        return Adapters(workers.models)

    def test_steps_equal_those_of_peft_and_go_on_after_a_load(self, workers, tiny_model, tmp_path):
        adapters, policy, stock = compare_with_peft(workers.models, tiny_model(), tmp_path, steps=2)
        found = saved_tensors(policy, tmp_path / "end")
        torch.testing.assert_close(found, stock.adapter_tensors(), rtol=1e-2, atol=2e-4)
        assert_goes_on_alike(adapters, policy, tmp_path)
        base = log_probs(adapters.frozen(None), BATCH)
        np.testing.assert_allclose(base, Stock(tiny_model()).log_probs(BATCH), atol=1e-4)

    def test_others_and_their_faults_change_no_bit(self, workers, adapters, tmp_path):
        alone, shared = adapters.create("alone", WHOLE), adapters.create("shared", WHOLE)
        bad = adapters.create("bad", replace(WHOLE, rank=3))
        step(bad, BATCH)
        before = saved_tensors(bad, tmp_path / "bad")
        for _ in range(2):
            step(alone, BATCH)
        for _ in range(2):
            shared.forward_backward(BATCH, weighted_loss)
            bad.forward_backward(BATCH, nan_gradient)
            workers.generator.load()
            with pytest.raises(UserError, match="gradient is NaN"):
                bad.optim_step(ADAM)
            shared.optim_step(ADAM)
        assert_identical(*(saved_tensors(one, tmp_path / "x") for one in (alone, shared)))
        assert_identical(saved_tensors(bad, tmp_path / "bad"), before)
        assert (shared.version, bad.version, workers.models.actor.version) == (2, 1, 0)

    def test_a_bad_call_says_why(self, adapters, tmp_path):
        policy = adapters.create("policy", SMALL)
        with pytest.raises(UserError, match="KeyError: 'no such column'"):
            policy.forward_backward(BATCH, raising)
        with pytest.raises(UserError, match="gradient is NaN"):
            step(policy, BATCH.with_columns(advantages=BATCH.advantages + np.inf))
        with pytest.raises(UserError, match="no gradient"):
            policy.optim_step(ADAM)
        with pytest.raises(UserError, match="eps must be"):
            step(policy, BATCH, Adam(1e-3, eps=0))
        policy.save(tmp_path / "sound", with_optimizer=False)
        with pytest.raises(UserError, match="A step has made"):
            policy.optim_step(Adam(1e30))
        with pytest.raises(UserError, match="A step has made"):
            policy.save(tmp_path / "sound", with_optimizer=False)
        with pytest.raises(UserError, match="log-probs are NaN"):
            log_probs(policy, BATCH)
        policy.load(tmp_path / "sound", with_optimizer=False)
        step(policy, BATCH)
        with pytest.raises(UserError, match="other than a saved policy"):
            policy.save(tmp_path, with_optimizer=False)
        with pytest.raises(UserError, match="no layer"):
            adapters.create("empty", replace(SMALL, attention=False))
        adapters.remove("policy")
        with pytest.raises(UserError, match="has been removed"):
            step(policy, BATCH)

    def test_a_bad_folder_changes_nothing(self, adapters, tmp_path):
        policy = adapters.create("policy", SMALL)
        step(policy, BATCH)
        before = saved_tensors(policy, tmp_path / "sound")
        weights = load_file(tmp_path / "sound" / WEIGHTS)
        settings = json.loads((tmp_path / "sound" / "adapter_config.json").read_text())
        damages = [
            ("damaged", WEIGHTS, "nonsense"),
            ("NaN", WEIGHTS, {name: one * torch.nan for name, one in weights.items()}),
            ("another model", WEIGHTS, {name: one[:, :1].clone() for name, one in weights.items()}),
            ("damaged", "adapter_config.json", json.dumps(settings | {"r": 0})),
            ("damaged", "optimizer.safetensors", "nonsense"),
            ("another adapter", "optimizer.safetensors", weights),
            ("newer Tandem", "tandem_policy.json", '{"format": 99}'),
            ("no optimizer state", "tandem_policy.json", '{"format": 1, "has_optimizer": false}'),
        ]
        for number, (message, file, content) in enumerate(damages):
            folder = shutil.copytree(tmp_path / "sound", tmp_path / str(number))
            if isinstance(content, str):
                (folder / file).write_text(content)
            else:
                save_file(content, folder / file)
            with pytest.raises(UserError, match=message):
                policy.load(folder, with_optimizer=True)
        assert_identical(saved_tensors(policy, tmp_path / "after"), before)

    def test_saved_adapters_score_and_few_are_kept(self, workers, adapters, tiny_model, tmp_path):
        settings = {"use_rslora": True, "rank_pattern": {"q_proj": 7}}
        foreign = write_adapter(tmp_path / "foreign", tiny_model(), **settings)
        held = workers.group.worker.policies.adapters
        held_before = len(held)
        frozen = adapters.frozen(foreign)
        assert (frozen.rank, len(held)) == (7, held_before)
        scored = frozen.forward(BATCH, 3, old_log_probs="log_probs", listed_ids="top_ids")
        stock = Stock(tiny_model(), foreign)
        np.testing.assert_allclose(
            BATCH.trained(scored.old_log_probs), stock.log_probs(BATCH), atol=1e-4
        )
        likeliest = naive.logits(stock.model, BATCH).topk(3).indices
        expected = likeliest[naive.padded(BATCH, BATCH.mask)]
        assert BATCH.trained(scored.listed_ids).tolist() == expected.tolist()
        policy, folder = adapters.create("policy", SMALL), tmp_path / "replaced"
        for _ in range(LOADED_FOLDERS + 1):
            step(policy, BATCH)
            policy.save(folder, with_optimizer=False)
            assert_identical(log_probs(adapters.frozen(folder), BATCH), log_probs(policy, BATCH))
        assert len(held) == held_before + 1 + LOADED_FOLDERS


def test_the_memory_plan_counts_a_whole_adapter_on_each_rank(tiny_model, tmp_path):
    config = config_for(tiny_model(), HOSTING)
    roles = session_roles(config)
    memory = ModelMemory(roles["actor"], shapes_of(roles)["actor"], config, Hardware(8, 2**36))
    adapter = load_file(write_adapter(tmp_path, tiny_model(), r=8) / WEIGHTS)
    adapter_bytes = sum(one.nbytes for one in adapter.values())
    base_bytes = 2 * Stock(tiny_model()).model.num_parameters()
    assert (memory.weights, memory.optimizer) == (base_bytes / 8 + adapter_bytes, 2 * adapter_bytes)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_it_starts_and_steps_as_the_adapter_of_a_run(tiny_model, tmp_path, precision):
    settings = tiny_model(), HOSTING, f"trainer.precision={precision}", "trainer.seed=5"
    with local_workers(*settings, f"{MODEL}.lora_alpha=16") as run:
        start = run.group.worker.training.models["actor"].full_adapter()
        run.models.actor.forward_backward(BATCH, weighted_loss)
        norm = run.models.actor.optim_step(0)["actor/grad_norm"]
    with session_workers(*settings) as workers:
        policy = Adapters(workers.models).create("policy", NewAdapter(8, 16, seed=5))
        assert_identical(saved_tensors(policy, tmp_path / "start"), start)
        assert step(policy, BATCH) == pytest.approx(norm, rel=1e-5 if precision == "fp32" else 1e-2)


CHECKPOINTING = f"{MODEL}.enable_gradient_checkpointing=true"
GATHERING = f"{ACTOR}.fsdp_config.reshard_after_forward=true"
SETUPS = {
    "head_alone": ("qwen2", replace(WHOLE, attention=False, mlp=False), GATHERING),
    "checkpointing": ("qwen3", WHOLE, CHECKPOINTING, GATHERING),
    "compiled": ("llama", WHOLE, f"{ACTOR}.use_torch_compile=true", CHECKPOINTING),
    "unpacked": ("gemma2", WHOLE),
    "hybrid": ("qwen3_5", WHOLE),
    "experts": ("qwen3_5_moe", WHOLE),
    "multimodal": ("qwen2_5_vl", WHOLE),
}


@pytest.mark.slow
@pytest.mark.parametrize("setup", SETUPS)
def test_each_kind_of_model_trains_as_under_peft(tiny_model, tmp_path, setup):
    family, shape, *overrides = SETUPS[setup]
    with session_workers(tiny_model(family), HOSTING, *overrides) as workers:
        adapters, *_ = compare_with_peft(workers.models, tiny_model(family), tmp_path, shape)
        if setup == "compiled":
            compiler = workers.group.worker.device.compiler
            assert compiler.variants and not compiler.failure
            # Another adapter of the same rank runs the same graphs, with its own numbers.
            graphs = torch._dynamo.utils.counters["stats"]["unique_graphs"]
            second = adapters.create("second", replace(shape, alpha=3, seed=7))
            second.save(tmp_path / "second", with_optimizer=False)
            assert_trains_like(second, Stock(tiny_model(family), tmp_path / "second"))
            assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == graphs


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_16_bits_are_close_to_peft(published, tmp_path, precision):
    with session_workers(published, HOSTING, f"trainer.precision={precision}") as workers:
        tolerance = {"bf16": 0.05, "fp16": 0.01}[precision]
        adapters, policy, _ = compare_with_peft(
            workers.models, published, tmp_path, steps=2, tolerance=tolerance
        )
        assert_goes_on_alike(adapters, policy, tmp_path)


@pytest.mark.slow
def test_a_4_bit_base_trains_as_its_dequantized_weights(tiny_model, tmp_path):
    with session_workers(tiny_model(), HOSTING, f"{MODEL}.load_in_4bit=true") as workers:
        assert workers.models.actor.export(tmp_path / "base")
        compare_with_peft(workers.models, tmp_path / "base", tmp_path)


@pytest.mark.slow
def test_only_the_last_adapter_is_on_the_gpu(tiny_model, tmp_path):
    offload = f"{ACTOR}.fsdp_config.param_offload=true"
    overrides = HOSTING, "trainer.device=cuda", offload
    with simulated_cuda(), session_workers(tiny_model(), *overrides) as workers:
        adapters, policy, _ = compare_with_peft(workers.models, tiny_model(), tmp_path)
        assert_goes_on_alike(adapters, policy, tmp_path)
        policy.forward_backward(BATCH, weighted_loss)
        for key, learner in workers.group.worker.policies.adapters.items():
            matrices = list(learner.adapter.parameters())
            state = [one for own in learner.optimizer.adamw.state.values() for one in own.values()]
            assert {one.is_cuda for one in matrices + state} == {key == policy.key}


@pytest.mark.slow
def test_two_ranks_train_as_peft_does(tiny_model, tmp_path, ray_cluster):
    setups = [
        ("llama", GATHERING, CHECKPOINTING),
        ("llama", f"{ACTOR}.fsdp_config.fsdp_size=1"),
        ("qwen3_5", f"{ACTOR}.ulysses_sequence_parallel_size=2"),
        ("qwen3_moe", f"{ACTOR}.fsdp_config.expert_parallel_size=2"),
    ]
    with open_workers(2) as load:
        for family, *overrides in setups:
            models = load(tiny_model(family), HOSTING, *overrides, declare=session_roles).models
            adapters, policy, _ = compare_with_peft(models, tiny_model(family), tmp_path)
            with pytest.raises(UserError, match="no such column"):
                policy.forward_backward(BATCH, raising)
            assert_goes_on_alike(adapters, policy, tmp_path)
