"""QLoRA against stock transformers, bitsandbytes and peft."""

import json
import math
import shutil
import sys

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file, save_file

from config.errors import UserError
from config.schema import ModelConfig
from rollout.models.meta_model import build_meta_model, read_architecture
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, ROLLOUT, config_with, needs_vllm
from tests.support.models import (
    byte_tokenizer,
    stock_adapted,
    stock_critic,
    stock_model,
    write_adapter,
)
from tests.support.workers import RecordingWorker, config_for, local_workers, open_workers
from tests.workers.test_gradient import TOLERANCE, expected_actor_gradient, training_batch
from tests.workers.test_weight_sync import large_update, sample
from trainer.algorithms.registry import roles_of
from trainer.checks.quantization import quantization_findings
from workers.models.loading import file_weights
from workers.models.merged_adapters import FILE
from workers.models.nf4 import Nf4Linear
from workers.models.quantizer import Quantizer

FOUR_BIT = f"{MODEL}.load_in_4bit=true"
QLORA = [FOUR_BIT, f"{MODEL}.lora_rank=4"]
WARM = f"{ROLLOUT}.temperature=0.8"
BUDGET = f"{ACTOR}.ppo_max_token_len_per_gpu=45"
RESHARDED = f"{ACTOR}.fsdp_config.reshard_after_forward=true"
CHECKPOINTED = f"{MODEL}.enable_gradient_checkpointing=true"
LIMIT = {"fp32": 2e-4, "fp16": 0.005, "bf16": 0.02}
CPU = torch.device("cpu")
slow = pytest.mark.slow


def stock_4bit(folder, auto_class=tf.AutoModelForCausalLM, num_labels=2, **settings):
    """With TRL's defaults. In training mode, bitsandbytes repacks no weight."""
    defaults = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": torch.float32}
    return auto_class.from_pretrained(
        folder,
        quantization_config=tf.BitsAndBytesConfig(load_in_4bit=True, **defaults | settings),
        dtype=torch.float32,
        attn_implementation="eager",
        attention_dropout=0.0,
        device_map="cpu",
        num_labels=num_labels,
    ).train()


def stock_qlora(folder, adapter):
    return stock_adapted(stock_4bit(folder), adapter).train()


def gap(batch, found, model):
    expected = naive.log_probs_and_entropy(model, batch)[0]
    return ((naive.padded(batch, found) - expected) * naive.padded(batch, batch.mask)).abs().max()


def from_files(folder, is_4bit=True):
    """What an engine without a trainer gets."""
    network = build_meta_model(read_architecture(folder, ModelConfig()), torch.float32)
    quantizer = Quantizer(network, folder, CPU) if is_4bit else None
    return dict(file_weights(network, folder, None, False, quantizer))


def dequantized_by_stock(model):
    return {name: weight.detach() for name, weight in model.dequantize().named_parameters()}


def findings(folder, *overrides):
    role = roles_of(config_for(folder, *overrides))["actor"]
    return " ".join(finding.text for finding in quantization_findings(role, runs_here=True))


def assert_trains_as_stock(workers, base, adapter, tmp_path):
    """Log-probs, a backward pass, an export, and all of that again."""
    batch, stock, quantized = training_batch(), stock_qlora(base, adapter), stock_4bit(base)
    assert gap(batch, workers.with_old_log_probs(batch).old_log_probs, stock_model(base)) > 0.01
    for step in range(2):
        assert gap(batch, workers.with_old_log_probs(batch).old_log_probs, stock) < 1e-4
        assert gap(batch, workers.with_ref_log_probs(batch).ref_log_probs, quantized) < 1e-4
        workers.update_actor(batch, lr=0.01)
        found = workers.group.gradients("actor")[0][-1]
        assert naive.relative_error(found, expected_actor_gradient(stock, batch)) < TOLERANCE

        def write_adapter_of(worker, target=tmp_path / f"adapter{step}"):
            actor = worker.training.models["actor"]
            weights = actor.full_adapter()
            if worker.rank == 0:
                actor.adapter.write(weights, target)

        workers.group.run(write_adapter_of)
        stock = stock_qlora(base, tmp_path / f"adapter{step}")
        workers.models.actor.export(merged := tmp_path / f"merged{step}")
        trained = workers.with_old_log_probs(batch).old_log_probs
        assert gap(batch, trained, stock_model(merged)) < 1e-4


def starting_from(adapter):
    return [FOUR_BIT, f"{MODEL}.lora_adapter_path={adapter}", "algorithm.use_kl_in_reward=true"]


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen2", [CHECKPOINTED, RESHARDED]),
        pytest.param("llama", [], marks=slow),
        pytest.param("llama", [f"{ACTOR}.use_torch_compile=true"], marks=slow),
        pytest.param("llama", [f"{ACTOR}.fsdp_config.offload_policy=true"], marks=slow),
        pytest.param("qwen3_5", [], marks=slow),
        pytest.param("gemma2", [], marks=slow),
    ],
)
def test_one_rank_equals_stock(tiny_model, tmp_path, messages, family, options):
    base = tiny_model(family)
    adapter = write_adapter(tmp_path / "start", base)
    line = [*starting_from(adapter), BUDGET, *options]
    with local_workers(base, *line, worker_class=RecordingWorker) as workers:
        assert_trains_as_stock(workers, base, adapter, tmp_path)
    assert "without torch.compile" not in messages.text


@slow
@pytest.mark.parametrize(
    ("ranks", "family", "options"),
    [
        (2, "llama", []),
        (2, "llama", [f"{ACTOR}.ulysses_sequence_parallel_size=2"]),
        (2, "qwen3_moe", [f"{ACTOR}.fsdp_config.expert_parallel_size=2"]),
        (2, "qwen2", [f"{ACTOR}.fsdp_config.fsdp_size=1"]),
        (5, "qwen2", [CHECKPOINTED, RESHARDED]),  # Five ranks leave uneven shards of bytes.
    ],
)
def test_several_ranks_equal_stock(ray_cluster, tiny_model, tmp_path, ranks, family, options):
    base = tiny_model(family)
    adapter = write_adapter(tmp_path / "start", base, target_modules=["q_proj", "o_proj"])
    with open_workers(ranks) as load:
        workers = load(base, *starting_from(adapter), BUDGET, *options)
        assert_trains_as_stock(workers, base, adapter, tmp_path)


@pytest.mark.parametrize(
    "precision", ["bf16", pytest.param("fp16", marks=slow), pytest.param("fp32", marks=slow)]
)
def test_the_weights_stay_in_4_bits_and_the_engine_has_them(tiny_model, precision):
    line = [*QLORA, WARM, f"trainer.precision={precision}"]
    with local_workers(tiny_model(), *line) as workers:
        actor = workers.group.worker.training.models["actor"]
        start = {name: weight.clone() for name, weight in actor.full_weights(False)}
        for _ in range(2):
            batch, difference = sample(workers)
            assert difference < LIMIT[precision]
            large_update(workers, batch)
        frozen = [
            weight
            for name, weight in actor.module.named_parameters()
            if "_proj." in name and not weight.requires_grad
        ]
        token_flops = workers.models.actor.info.token_flops
    # The files are in fp32, and the codes do not depend on the precision of computation.
    expected = dequantized_by_stock(stock_4bit(tiny_model()))
    assert all(weight.equal(expected[name].to(weight.dtype)) for name, weight in start.items())
    count = sum(weight.numel() for name, weight in expected.items() if "_proj." in name)
    assert sum(weight.numel() * weight.itemsize for weight in frozen) == count * 4.5 / 8
    assert token_flops > 2 * count


@slow
@needs_vllm
@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_vllm_samples_from_the_trainers_weights(ray_cluster, tiny_model, precision):
    with open_workers(2) as load:
        line = [*QLORA, WARM, f"trainer.precision={precision}", f"{ROLLOUT}.name=vllm"]
        workers = load(tiny_model("qwen2"), *line)
        for _ in range(3):
            batch, difference = sample(workers)
            assert difference < LIMIT[precision]
            large_update(workers, batch)


@pytest.mark.parametrize("compiles", [False, pytest.param(True, marks=slow)])
def test_the_backward_pass_keeps_no_dequantized_weight(compiles):
    layers = torch.nn.Sequential(torch.nn.Linear(70, 33), torch.nn.Linear(33, 70))
    layers.requires_grad_(False)
    for layer in layers:
        Nf4Linear.convert(layer, torch.float32, CPU)
    inputs, saved = torch.randn(2, 70, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda one: saved.append(one) or one, lambda one: one
    ):
        outputs = (torch.compile(layers, fullgraph=True) if compiles else layers)(inputs)
    assert {tensor.dtype for tensor in saved} == {torch.uint8}
    [gradient] = torch.autograd.grad(outputs.sum(), inputs)
    torch.testing.assert_close(gradient[0], (layers[1].weight @ layers[0].weight).sum(0))


def test_transposed_layers_with_partial_blocks_equal_stock(tmp_path):
    sizes = {"vocab_size": 50, "n_embd": 18, "n_head": 2, "n_layer": 1}
    tf.GPT2LMHeadModel(tf.GPT2Config(**sizes)).save_pretrained(tmp_path)
    settings = tf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    stock = tf.GPT2LMHeadModel.from_pretrained(
        tmp_path, quantization_config=settings, device_map="cpu"
    )
    found = from_files(tmp_path)
    for name in ("attn.c_attn", "attn.c_proj", "mlp.c_fc"):
        layer = stock.transformer.h[0].get_submodule(name).train()
        expected = layer(torch.eye(18)) - layer.bias
        torch.testing.assert_close(found[f"transformer.h.0.{name}.weight"], expected)


@slow
def test_a_critic_equals_stock(tiny_model):
    critic, batch = tiny_model(critic=True), training_batch()
    line = [
        "algorithm.adv_estimator=gae",
        f"critic.model={{path:'{critic}',lora_rank:4,load_in_4bit:true}}",
        "critic.cliprange_value=99",
    ]
    with local_workers(tiny_model(), *line, worker_class=RecordingWorker) as workers:
        start = workers.group.worker.training.models["critic"].full_adapter()
        workers.update_critic(batch, lr=0)
        found = workers.group.gradients("critic")[0][-1]
    stock = stock_4bit(critic, tf.AutoModel)
    settings = peft.LoraConfig(r=4, lora_alpha=16, target_modules=r".*_proj")
    peft.set_peft_model_state_dict(peft.get_peft_model(stock, settings), start)
    stock.score = stock_critic(critic).score
    losses = (naive.values(stock, batch) - naive.padded(batch, batch.returns)) ** 2 / 2
    expected = naive.gradients(stock, naive.average(losses, naive.padded(batch, batch.mask)))
    assert naive.relative_error(found, expected) < TOLERANCE


def test_later_stages_start_from_what_was_trained(tiny_model, tmp_path):
    """The updates are so small that quantizing an export again would round them away."""
    batch, folder, trained = training_batch(), tiny_model(), None
    for stage, is_4bit in enumerate((True, False, True)):
        line = [f"{MODEL}.lora_rank=4", f"{MODEL}.load_in_4bit={is_4bit}"]
        with local_workers(folder, *line) as workers:
            start = workers.with_old_log_probs(batch).old_log_probs
            assert trained is None or abs(start - trained).max() < 1e-4
            workers.update_actor(batch, lr=1e-3)
            trained = workers.with_old_log_probs(batch).old_log_probs
            assert abs(start - trained).max() > 0.01
            workers.models.actor.export(folder := tmp_path / str(stage))
    torch.testing.assert_close(from_files(folder), dict(stock_model(folder).named_parameters()))

    (folder / FILE).write_bytes(b"cut")
    with pytest.raises(UserError, match=r"would undo that training.*load_in_4bit=false"):
        findings(folder, *QLORA)
    (folder / FILE).unlink()
    with pytest.raises(UserError, match="it is missing"):
        from_files(folder)


@pytest.mark.parametrize(
    "settings",
    [
        {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "1.mlp.up_proj"]},
        pytest.param({"bnb_4bit_quant_storage": "bfloat16"}, marks=slow),
    ],
)
def test_files_in_nf4_keep_their_weights(tiny_model, tmp_path, settings):
    stock, folder = stock_4bit(tiny_model("qwen2"), **settings), tmp_path / "nf4"
    stock.save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    batch = training_batch()
    with local_workers(folder, *QLORA) as workers:
        found = workers.with_old_log_probs(batch).old_log_probs
        workers.models.actor.export(tmp_path / "export")
    assert gap(batch, found, stock) < 1e-4
    assert gap(batch, found, stock_model(tmp_path / "export")) < 1e-4
    assert "To keep it in 4 bits" in findings(folder)
    assert "dequantized" not in findings(folder, *QLORA)


@pytest.mark.parametrize("settings", [{"load_in_8bit": True}, {"load_in_4bit": True}])
def test_files_in_bitsandbytes_other_forms_are_refused(tmp_path, settings):
    stored = tf.BitsAndBytesConfig(**settings).to_dict()
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": stored}))
    with pytest.raises(UserError, match=r"NF4 can be dequantized.*full-precision release"):
        findings(tmp_path)


def test_a_nan_is_not_quantized_away(tiny_model, tmp_path):
    folder, name = shutil.copytree(tiny_model(), tmp_path / "model"), "layers.1.mlp.up_proj.weight"
    for file in folder.glob("*.safetensors"):
        if f"model.{name}" in (tensors := load_file(file)):
            tensors = {key: tensor.clone() for key, tensor in tensors.items()}
            tensors[f"model.{name}"][3, 5] = math.nan
            save_file(tensors, file)
    with pytest.raises(UserError, match=f"{name} holds NaN"):
        from_files(folder)


def test_the_checks_say_what_is_missing_and_what_is_not_quantized(tiny_model, monkeypatch):
    for section in (MODEL, "critic.model"):
        with pytest.raises(UserError, match=rf"only an adapter can learn. Set {section}.lora_rank"):
            config_with(f"{section}.load_in_4bit=true")
    assert "fused experts, which have" in findings(tiny_model("qwen3_moe"), *QLORA)
    monkeypatch.setitem(sys.modules, "bitsandbytes.functional", None)
    with pytest.raises(UserError, match="pip install bitsandbytes"):
        findings(tiny_model(), *QLORA)
