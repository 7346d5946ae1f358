"""An adapter from peft computes in Tandem what it did where it was trained, or is refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers as tf
from peft.tuners.lora import astra, corda, loraga
from peft.tuners.lora.config import AstraConfig, CordaConfig, LoraGAConfig
from safetensors.torch import load_file, save_file

from config.errors import UserError
from config.schema import ModelConfig
from rollout.models.meta_model import build_meta_model, read_architecture, stored_tensors
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, job_of, letter_task
from tests.support.models import stock_adapted, stock_model, write_adapter
from tests.support.workers import local_workers
from tests.workers.test_gradient import training_batch
from trainer.run.launch import launch
from workers.models.adapter import Adapter
from workers.models.loading import file_weights

TOKENS = torch.arange(2, 200)[None]
SLOW = pytest.mark.slow


def merged_by_tandem(folder, adapter):
    config = ModelConfig(str(folder), lora_adapter_path=str(adapter))
    network = build_meta_model(read_architecture(folder, config), torch.float32)
    return dict(file_weights(network, folder, Adapter(network, config), checkpoint_names=False))


def assert_same_weights(found, model):
    torch.testing.assert_close(
        found, {name: weight.detach() for name, weight in stored_tensors(model).items()}
    )


@pytest.mark.parametrize(
    "start",
    [
        "gaussian",
        "orthogonal",
        "mica",
        "nora",
        "olora",
        "pissa_niter_2",
        "corda",
        "astra",
        "lora_ga",
    ],
)
def test_an_adapter_is_refused_exactly_if_peft_has_changed_its_base(tiny_model, tmp_path, start):
    model = stock_model(tiny_model())
    extras = {"corda": CordaConfig, "astra": AstraConfig, "lora_ga": LoraGAConfig}
    extra = {f"{start}_config": extras[start]()} if start in extras else {}
    config = peft.LoraConfig(r=4, target_modules=["v_proj"], init_lora_weights=start, **extra)
    if start == "lora_ga":
        loraga.preprocess_loraga(
            model, config, lambda: model(TOKENS, labels=TOKENS).loss.backward()
        )
    elif extra:
        {"corda": corda.preprocess_corda, "astra": astra.preprocess_astra}[start](
            model, config, lambda: model(TOKENS)
        )
    published = model.model.layers[0].self_attn.v_proj.weight.clone()
    adapted = peft.get_peft_model(model, config)
    for weight in (weight for name, weight in adapted.named_parameters() if ".lora_" in name):
        weight.data += 0.1 * torch.randn_like(weight)
    adapted.save_pretrained(tmp_path)
    if model.model.layers[0].self_attn.v_proj.base_layer.weight.equal(published):
        assert_same_weights(merged_by_tandem(tiny_model(), tmp_path), adapted.merge_and_unload())
    else:
        with pytest.raises(UserError, match=f"initialised with {start}"):
            merged_by_tandem(tiny_model(), tmp_path)


@pytest.mark.parametrize(
    "family",
    ["qwen3_moe", pytest.param("mixtral", marks=SLOW), pytest.param("glm4_moe", marks=SLOW)],
)
def test_pefts_all_linear_adapts_experts_and_routers_and_trains_as_in_peft(
    tiny_model, tmp_path, family
):
    model, batch = tiny_model(family), training_batch()
    adapter = write_adapter(tmp_path / "peft", model)
    expected = stock_adapted(stock_model(model), adapter)

    def gap(found, other):
        log_probs = naive.log_probs_and_entropy(other, batch)[0]
        return (
            ((naive.padded(batch, found) - log_probs) * naive.padded(batch, batch.mask)).abs().max()
        )

    options = [
        f"{MODEL}.lora_adapter_path={adapter}",
        f"{MODEL}.enable_gradient_checkpointing=true",
    ]
    with local_workers(model, *options, "algorithm.use_kl_in_reward=true") as workers:
        actor = workers.group.worker.training.models["actor"]
        assert gap(workers.with_old_log_probs(batch).old_log_probs, expected) < 1e-4
        assert gap(workers.with_ref_log_probs(batch).ref_log_probs, stock_model(model)) < 1e-4
        before = actor.full_adapter()
        workers.update_actor(batch, lr=0.01)
        assert not any(weight.equal(before[name]) for name, weight in actor.full_adapter().items())
        trained = workers.with_old_log_probs(batch).old_log_probs
        actor.adapter.write(actor.full_adapter(), tmp_path / "trained")
        workers.models.actor.export(tmp_path / "merged")
    assert gap(trained, stock_adapted(stock_model(model), tmp_path / "trained")) < 1e-4
    assert gap(trained, stock_model(tmp_path / "merged")) < 1e-4

    log_probs = naive.log_probs_and_entropy(expected, batch)[0]
    (log_probs * naive.padded(batch, batch.advantages * batch.mask)).sum().backward()
    stepped = load_file(tmp_path / "trained/adapter_model.safetensors")
    for name, weight in expected.named_parameters():
        if ".gate.lora_" in name:  # Adam's first step follows the gradient's sign.
            step = stepped["base_model.model." + name.replace(".default", "")] - weight
            agrees = step.sign() == weight.grad.sign()
            assert agrees[weight.grad.abs() > 1e-6].float().mean() > 0.95


def test_an_adapter_on_routers_reaches_the_engine_in_bf16_with_replay(tiny_model):
    adapter = f"{MODEL}={{lora_rank:2,target_modules:[],target_parameters:[gate.weight]}}"
    options = [adapter, "trainer.precision=bf16", f"{ACTOR}.router_replay.mode=R2"]
    with local_workers(tiny_model("qwen3_moe"), *options) as workers:
        actor = workers.group.worker.training.models["actor"]
        before = {name: weight.clone() for name, weight in actor.full_weights(False)}
        workers.update_actor(training_batch(), lr=1e-4)
        changed = {
            name for name, weight in actor.full_weights(False) if not weight.equal(before[name])
        }
    assert changed == {f"model.layers.{number}.mlp.gate.weight" for number in (0, 1)}


class Published(torch.nn.Module):
    """A linear layer for each matrix in a model's files, named as transformers 4 names it."""

    def __init__(self, tensors):
        super().__init__()
        for name, tensor in tensors.items():
            if tensor.ndim == 2 and "embed" not in name and "lm_head" not in name:
                parent, (*path, last, _) = self, name.split(".")
                for part in path:
                    if part not in parent._modules:
                        parent.add_module(part, torch.nn.Module())
                    parent = parent._modules[part]
                parent.add_module(
                    last, layer := torch.nn.Linear(*reversed(tensor.shape), bias=False)
                )
                layer.weight.data = tensor.clone()


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("qwen3_moe", {"target_modules": "all-linear"}),
        ("mixtral", {"target_modules": "all-linear", "use_rslora": True}),
        ("qwen3_moe", {"target_modules": ["up_proj"], "rank_pattern": {"2.up_proj": 2}}),
        (
            "qwen3_moe",
            {"target_modules": r".*\.1\.mlp.*[03]\.\w+_proj", "alpha_pattern": {"gate_proj": 1}},
        ),
        (
            "qwen2_5_vl",
            {"target_modules": "all-linear", "alpha_pattern": {"^model.layers.0.mlp.up_proj": 1}},
        ),
    ],
)
def test_an_adapter_from_transformers_4_adds_the_same_to_the_weights(
    tiny_model, tmp_path, family, settings
):
    folder = tiny_model(family)
    tensors = {
        name: tensor
        for file in folder.glob("*.safetensors")
        for name, tensor in load_file(file).items()
    }
    assert not any(
        "gate_up_proj" in name or name.startswith("model.language_model") for name in tensors
    )
    adapted = peft.get_peft_model(
        Published(tensors), peft.LoraConfig(r=3, init_lora_weights=False, **settings)
    )
    adapted.save_pretrained(tmp_path / "adapter")
    merged = shutil.copytree(
        folder, tmp_path / "merged", ignore=shutil.ignore_patterns("*.safetensors*")
    )
    save_file(
        tensors | adapted.merge_and_unload().state_dict(),
        merged / "model.safetensors",
        {"format": "pt"},
    )
    kind = tf.AutoModelForImageTextToText if family == "qwen2_5_vl" else tf.AutoModelForCausalLM
    assert_same_weights(
        merged_by_tandem(folder, tmp_path / "adapter"), kind.from_pretrained(merged)
    )


def test_a_refusal_names_the_true_cause(tiny_model, tmp_path):
    adapter = write_adapter(tmp_path / "head", tiny_model("qwen2"), target_modules=["lm_head"])
    file = adapter / "adapter_model.safetensors"
    save_file({name: weight for name, weight in load_file(file).items() if ".lora_" in name}, file)
    with pytest.raises(UserError, match=r"is not plain LoRA.*it adapts lm_head"):
        merged_by_tandem(tiny_model("qwen2"), adapter)
    settings = json.loads((adapter / "adapter_config.json").read_text())
    for start in ("loftq", "invented_next_year"):
        (adapter / "adapter_config.json").write_text(
            json.dumps(settings | {"init_lora_weights": start})
        )
        with pytest.raises(UserError, match=f"initialised with {start}"):
            merged_by_tandem(tiny_model("qwen2"), adapter)


def test_a_resume_that_would_drop_trained_matrices_is_refused(tiny_model, tmp_path):
    line = [
        *letter_task(tmp_path, tiny_model("qwen3_moe")),
        "data.train_batch_size=1",
        f"{MODEL}.lora_rank=2",
    ]
    launch(
        job_of(*line, f"{MODEL}.target_parameters=[down_proj]", "trainer.total_training_steps=1")
    )
    with pytest.raises(UserError, match=r"was trained with .*target_parameters"):
        launch(job_of(*line))
