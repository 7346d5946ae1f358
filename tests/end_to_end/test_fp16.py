"""Whole runs in fp16: they resume exactly, export what they computed with, and suit older GPUs."""

import json
import shutil

import pytest
import torch
from safetensors.torch import save_file
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from config.errors import UserError
from tests.end_to_end.test_bf16 import SDPO, share_seen, weights
from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
    RAY,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    needs_vllm,
    read_metrics,
    resumed_copy,
    series,
    sft_task,
    train,
)
from tests.support.models import write_chat_model, write_classifier
from tests.support.preference_runs import gradient_gap, pair_rows, preference_task, tandem_steps
from tests.support.simulated_cuda import simulated_cuda
from tests.support.workers import local_workers
from trainer import doctor, export
from trainer.cluster import node_checks
from workers.optim import loss_scale

FP16 = "trainer.precision=fp16"
SHORT = ["data.train_batch_size=2", f"{ROLLOUT}.n=4", "trainer.val_before_train=false"]
ON_A_GPU = ["trainer.device=cuda", "trainer.precision=auto"]
T4, V100 = (7, 5), (7, 0)
SLOW = pytest.mark.slow


def shards(checkpoint, tmp_path):
    dcp_to_torch_save(checkpoint / "shards", tmp_path / "shards.pt")
    return torch.load(tmp_path / "shards.pt")


def recipe_line(recipe, folder, model):
    if recipe == "sft":
        return ["--entry=sft", *sft_task(folder, model), "data.train_batch_size=2"]
    if recipe in ("dpo", "rm"):
        rows = pair_rows(16, as_text=True)
        return [*preference_task(folder, model, rows, recipe), "optim.lr=1e-4"]
    options = {
        "lora": [f"{MODEL}.lora_rank=4", f"{ACTOR}.use_kl_loss=true"],
        "sdpo": SDPO,
        "ppo": [
            "algorithm.adv_estimator=gae",
            f"{ACTOR}.use_kl_loss=true",
            "reward_model.enable=true",
            f"reward_model.model.path={write_classifier(folder / 'rm')}",
            "custom_reward_function.path=null",
            "data.reward_style_key=null",
        ],
    }
    return [*letter_task(folder, model), *SHORT, *options[recipe]]


@pytest.mark.parametrize(
    "recipe",
    ["sft", *(pytest.param(name, marks=SLOW) for name in ("ppo", "lora", "sdpo", "dpo", "rm"))],
)
def test_a_resume_is_exact_across_an_overflow_and_a_growth(
    published, tmp_path, monkeypatch, messages, recipe
):
    monkeypatch.setattr(loss_scale, "GROWTH_INTERVAL", 2)
    first_scale = 2.0**32 if recipe == "sdpo" else 2.0**22  # Its teacher starts as its student.
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", first_scale)
    monkeypatch.setattr(loss_scale, "LARGEST_SCALE", 2.0**40)
    line = recipe_line(recipe, tmp_path, published)
    line += [FP16, "trainer={total_training_steps:4,save_freq:1,max_actor_ckpt_to_keep:4}"]
    train(*line)
    whole, resumed = read_metrics(tmp_path), resumed_copy(line, tmp_path, step=1)
    assert "warning" not in messages.text

    for role in ("actor", "critic") if recipe == "ppo" else ["actor"]:
        scales, overflows = (series(whole, f"{role}/{one}") for one in ("loss_scale", "overflows"))
        assert any(overflows) and not any(series(whole, f"{role}/skipped_updates"))
        assert scales[-1] * 2 ** sum(overflows) > first_scale, "it has grown"
        assert series(resumed, f"{role}/loss_scale")[-3:] == scales[1:]
        assert series(resumed, f"{role}/overflows")[-3:] == overflows[1:]
        first, second = (
            shards(folder / "run/global_step_4" / role, tmp_path)
            for folder in (tmp_path, tmp_path / "again")
        )
        torch.testing.assert_close(second, first, rtol=0, atol=0)
    assert max(series(whole, GAP), default=0) < 0.005

    export.main([str(tmp_path / "run"), str(tmp_path / "out")])
    final = weights(tmp_path / "run/global_step_4/actor/huggingface")
    torch.testing.assert_close(weights(tmp_path / "out"), final, rtol=0, atol=0)
    assert {tensor.dtype for tensor in final.values()} == {torch.float16}
    assert json.loads((tmp_path / "out/config.json").read_text())["dtype"] == "float16"


@SLOW
@pytest.mark.parametrize(
    ("entry", "settings"),
    [
        *(("dpo", [f"preference.loss={loss}"]) for loss in ("dpo", "ipo", "simpo", "orpo", "kto")),
        ("dpo", ["model.lora_rank=4"]),
        ("dpo", ["data.max_token_len_per_gpu=80", "data.max_length=80"]),
        ("rm", []),
        ("rm", ["model.lora_rank=4"]),
    ],
    ids=str,
)
def test_preferences_give_the_gradients_of_fp32_also_after_an_overflow(
    tmp_path, monkeypatch, entry, settings
):
    monkeypatch.setattr(loss_scale, "FIRST_SCALE", 2.0**28)
    model = write_chat_model(tmp_path / "model")

    def steps(precision):
        line = [f"trainer.precision={precision}", "optim.lr=1e-4", *settings]
        return tandem_steps(tmp_path / precision, model, pair_rows(8), entry, *line)

    (exact_metrics, exact), (metrics, gradients) = steps("fp32"), steps("fp16")
    assert metrics[0]["actor/overflows"] > 0
    for step in range(2):
        expected = exact_metrics[step]["train/loss"]
        assert metrics[step]["train/loss"] == pytest.approx(expected, rel=0.005)
        assert gradient_gap(gradients[step], exact[step]) < 0.02


@SLOW
def test_small_updates_show_in_fp16_and_survive_each_change_of_precision(published, tmp_path):
    """A typical weight of the tiny model is 1e-5 away from rounding to another value."""

    def trained(name, precision, *overrides, step=2):
        run = f"trainer={{default_local_dir:{tmp_path / name},total_training_steps:{step}}}"
        train(*line, run, f"trainer.precision={precision}", *overrides)
        return weights(tmp_path / name / f"global_step_{step}/actor/huggingface")

    line = ["--entry=sft", *sft_task(tmp_path, published), "optim.lr=1e-6"]
    start, exact = weights(published), trained("exact", "fp32")
    assert share_seen({name: one.half() for name, one in exact.items()}, exact, start) < 0.5
    assert share_seen(trained("half", "fp16"), exact, start) == pytest.approx(1, abs=0.1)
    export.main([str(tmp_path / "exact"), str(tmp_path / "out"), "--dtype=fp16"])
    assert share_seen(weights(tmp_path / "out"), exact, start) == pytest.approx(1, abs=0.1)
    for step, precision in enumerate(("fp16", "fp32", "fp16", "bf16", "fp16"), 3):
        resumed = trained("exact", precision, "optim.lr=0", step=step)
        assert share_seen(resumed, exact, start) == pytest.approx(1, abs=0.5 if step > 5 else 0.1)


def test_a_model_that_overflows_is_refused_with_the_cure(published, tiny_model, tmp_path):
    model = shutil.copytree(published, tmp_path / "model")
    tensors = weights(published)
    tensors["model.layers.0.post_attention_layernorm.weight"] *= 1e4
    save_file(tensors, model / "model.safetensors")
    with (
        pytest.raises(UserError, match=r"forward pass .* overflows in fp16.*precision=fp32"),
        local_workers(model, FP16),
    ):
        pass
    with pytest.raises(UserError, match=r"family whose activations overflow.*precision=fp32"):
        train("--entry=sft", *sft_task(tmp_path, tiny_model("gemma2")), FP16)


def test_a_t4_gets_fp16_and_an_attention_kernel_that_it_has(tiny_model, tmp_path, messages):
    line = ["--entry=sft", *sft_task(tmp_path, tiny_model()), "data.train_batch_size=2"]
    with simulated_cuda(gib=15, capability=T4):
        train(*line, *ON_A_GPU, "engine.offload_policy=true", "trainer.total_training_steps=1")
    assert "computing in float16" in messages.text and "on the sdpa kernel" in messages.text
    assert "warning" not in messages.text and "probe" not in messages.text
    assert 0 < read_metrics(tmp_path)[1]["train/grad_norm"] < 100
    assert read_metrics(tmp_path)[1]["actor/loss_scale"] > 1


@SLOW
def test_a_t4_gets_fp32_if_any_model_would_overflow(tiny_model, messages):
    critic = ["algorithm.adv_estimator=gae", f"critic.model.path={tiny_model('gemma2', True)}"]
    with simulated_cuda(capability=T4), local_workers(tiny_model(), *ON_A_GPU, *critic):
        assert "computing in float32" in messages.text


def test_what_an_older_gpu_cannot_do_is_said_before_a_model_loads(tiny_model, monkeypatch):
    def refusal(capability, *overrides):
        with (
            simulated_cuda(capability=capability),
            pytest.raises(UserError) as error,
            local_workers(tiny_model(), *ON_A_GPU, *overrides),
        ):
            pass
        return str(error.value)

    assert "build of torch needs 7.5. Install torch's build for CUDA 12.6" in refusal(V100)
    monkeypatch.setattr(node_checks, "nodes_have_vllm", lambda _: True)
    assert "vLLM needs 8.0 for bf16" in refusal(
        T4, "trainer.precision=bf16", f"{ROLLOUT}.name=vllm"
    )


@SLOW
@pytest.mark.parametrize("engine", ["hf", pytest.param("vllm", marks=needs_vllm)])
def test_verls_keys_give_a_run_that_learns_on_both_engines(tiny_model, tmp_path, messages, engine):
    keys = [f"+{ACTOR}.fsdp_config.mixed_precision.param_dtype=fp16", f"{ROLLOUT}.dtype=float16"]
    line = [*letter_task(tmp_path, tiny_model()), "trainer.precision=auto", *keys]
    train(*line, f"{ROLLOUT}.name={engine}", *([RAY] if engine == "vllm" else []))
    assert "computing in float16" in messages.text
    assert_reward_rises(read_metrics(tmp_path))
    assert 1e-5 < max(series(read_metrics(tmp_path), GAP)) < 0.005


@SLOW
def test_a_cpu_rehearses_the_fp16_of_a_launch_for_gpus(tiny_model, tmp_path, capsys):
    doctor.main(["--rehearse", *letter_task(tmp_path, tiny_model()), "trainer.device=cuda", FP16])
    shown = capsys.readouterr().out
    assert ", float16, " in shown and "went through training, validation, save, resume" in shown
