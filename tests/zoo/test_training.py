"""Each family trains as stock transformers computes it, and comes out as it went in."""

import json
import os
import shutil
import subprocess
import sys

import peft
import pytest
import torch
import transformers as tf
from safetensors.torch import load_file

from config.schema import ModelConfig
from rollout.models.specs import MODEL_SPECS
from rollout.models.tiny_model import write_tiny_model
from tests.support import naive
from tests.support.launches import ACTOR, MODEL, job_of, letter_task, read_metrics, resumed_copy
from tests.support.peers import TRANSFORMERS_4
from tests.support.workers import RecordingWorker, local_workers
from tests.workers.test_gradient import TOLERANCE, expected_actor_gradient, training_batch
from tests.zoo.checkpoints import REFERENCE, stock_model
from tests.zoo.families import BYTES, FAMILIES
from trainer import export
from trainer.run.launch import launch

SHORT = ["data.max_prompt_length=1536", "data.train_batch_size=2", "trainer.val_before_train=false"]
TWO_STEPS = "trainer.total_training_steps=2"
READ_BOTH = """
import sys, torch, transformers as tf
assert tf.__version__.startswith("4.")
def logits(folder):
    architecture = tf.AutoConfig.from_pretrained(folder).architectures[0]
    model = getattr(tf, architecture).from_pretrained(folder, dtype="float32")
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    ids = tokenizer("What is two plus two?", return_tensors="pt").input_ids
    return model(ids).logits
for source, export in zip(sys.argv[1::2], sys.argv[2::2]):
    torch.testing.assert_close(logits(export), logits(source))
"""


def test_gradient(zoo, family, record_property):
    folder, batch = zoo(family), training_batch(vocabulary=BYTES)
    options = [
        f"{ACTOR}.ppo_max_token_len_per_gpu=60",
        f"{MODEL}.enable_gradient_checkpointing=true",
    ]
    with local_workers(folder, *options, worker_class=RecordingWorker, has_images=False) as workers:
        assert workers.models["actor"].info.unpackable_because is None
        workers.update_actor(batch, lr=0)
        [found] = workers.group.gradients("actor")[0]
    expected = expected_actor_gradient(stock_model(folder / REFERENCE), batch)
    assert not any(expected[name].any() for name in expected.keys() - found.keys())
    error = naive.relative_error(found, {name: expected[name] for name in found})
    record_property("figure", f"{error:.0e}")
    assert error < TOLERANCE


def short_run(folder, model, *overrides):
    """Train for a step with the start-up check, and return the folder of the checkpoint."""
    launch(
        job_of(*letter_task(folder, model), *SHORT, "trainer.total_training_steps=1", *overrides)
    )
    assert read_metrics(folder)[1]["rollout_corr/log_prob_abs_diff"] < 1e-3
    return folder / "run/global_step_1"


def log_probs(model):
    batch = naive.random_batch(vocabulary=BYTES)
    with torch.no_grad():
        return naive.log_probs_and_entropy(model, batch)[0] * naive.padded(batch, batch.mask)


def test_export(zoo, family, tmp_path):
    source = zoo(family)
    checkpoint = short_run(tmp_path, source)
    export.main([str(checkpoint), str(tmp_path / "again"), "--dtype=fp32"])
    out = checkpoint / "actor/huggingface"
    before, after, again = (
        load_file(folder / "model.safetensors") for folder in (source, out, tmp_path / "again")
    )
    torch.testing.assert_close(again, after, rtol=0, atol=0)

    scales = [name for name in before if name.endswith(("_scales", "_scale_inv"))]
    assert after.keys() == {name.removesuffix("_blocks") for name in before if name not in scales}
    plain = [name for name in after if name in before and before[name].itemsize > 1]
    assert all(after[name].shape == before[name].shape for name in plain)
    for name in plain:
        is_untrained = any(
            part in name for part in ("vis", "projector", "mtp.", "correction_bias", "layer_scalar")
        )
        is_untrained |= family == "glm4_5" and "layers.2." in name
        if is_untrained or name.endswith(("o_proj.weight", "head.weight")):
            assert torch.equal(after[name].float(), before[name].float()) == is_untrained, name

    for file in source.glob("*.json"):
        expected = json.loads(file.read_text())
        if file.name == "config.json":
            expected = {
                key: value for key, value in expected.items() if key != "quantization_config"
            }
            expected["torch_dtype"] = "float32"
        assert json.loads((out / file.name).read_text()) == expected, file.name
    with local_workers(source) as workers:
        workers.group.load_checkpoint(checkpoint, {"actor": ["model"]}, 1)
        batch = workers.with_old_log_probs(naive.random_batch(vocabulary=BYTES))
    torch.testing.assert_close(
        log_probs(stock_model(out)), naive.padded(batch, batch.old_log_probs), atol=1e-4, rtol=0
    )


def test_lora(zoo, family, tmp_path):
    source = zoo(family)
    torch.manual_seed(3)
    base = stock_model(source / REFERENCE)
    linears = [name for name, layer in base.named_modules() if isinstance(layer, torch.nn.Linear)]
    settings = peft.LoraConfig(r=4, target_modules=[name for name in linears if name != "lm_head"])
    settings.init_lora_weights, settings.lora_alpha = False, 2
    theirs = peft.get_peft_model(base, settings).eval()
    theirs.save_pretrained(tmp_path / "theirs")
    (tmp_path / "theirs/adapter_config.json").write_text(
        (tmp_path / "theirs/adapter_config.json").read_text().replace(f"/{REFERENCE}", "")
    )
    with local_workers(source, f"{MODEL}.lora_adapter_path={tmp_path}/theirs") as workers:
        batch = workers.with_old_log_probs(naive.random_batch(vocabulary=BYTES))
    torch.testing.assert_close(
        naive.padded(batch, batch.old_log_probs), log_probs(theirs), atol=1e-4, rtol=0
    )

    checkpoint = short_run(tmp_path, source, f"{MODEL}.lora_rank=4")
    adapter = checkpoint / "actor/lora_adapter"
    ours = peft.PeftModel.from_pretrained(stock_model(source / REFERENCE), adapter).eval()
    merged = log_probs(stock_model(checkpoint / "actor/huggingface"))
    torch.testing.assert_close(log_probs(ours), merged, atol=1e-4, rtol=0)
    assert (merged - log_probs(stock_model(source / REFERENCE))).abs().max() > 1e-2


def test_rehearsal(zoo, family, tmp_path):
    write_tiny_model(zoo(family), ModelConfig(), tmp_path, tf.AutoModelForCausalLM)
    assert type(stock_model(tmp_path)).__name__ == FAMILIES[family].architecture
    with local_workers(tmp_path) as workers:
        assert workers.update_actor(training_batch(vocabulary=BYTES), lr=0)["actor/grad_norm"] > 0


@pytest.mark.parametrize("rank", [0, 4])
def test_a_checkpoint_of_qwen3_5s_language_model_resumes_and_exports(
    zoo, tmp_path, monkeypatch, rank
):
    """Format 1 holds Qwen3.5 without its tower, and under the names of its class for text."""
    source, lora = zoo("qwen3_5"), f"{MODEL}.lora_rank={rank}"
    with monkeypatch.context() as earlier:
        earlier.delitem(MODEL_SPECS, "qwen3_5")
        checkpoint = short_run(tmp_path, source, lora)
        line = [*letter_task(tmp_path, source), *SHORT, lora, TWO_STEPS]
        expected = resumed_copy(line, tmp_path, 1)[2]
    export.main([str(checkpoint), str(tmp_path / "out"), "--dtype=fp32"])
    found, earlier = (
        load_file(out / "model.safetensors")
        for out in (tmp_path / "out", checkpoint / "actor/huggingface")
    )
    torch.testing.assert_close(found, earlier, check_dtype=False)
    launch(job_of(*letter_task(tmp_path, source), *SHORT, lora, TWO_STEPS))
    assert read_metrics(tmp_path)[2]["actor/grad_norm"] == pytest.approx(
        expected["actor/grad_norm"], rel=1e-4
    )
    found, earlier = (
        load_file(tmp_path / run / "global_step_2/actor/huggingface/model.safetensors")
        for run in ("run", "again/run")
    )
    torch.testing.assert_close(found, earlier, atol=1e-4, rtol=0, check_dtype=False)


def test_an_export_has_the_runs_own_overrides_and_template_and_needs_no_source(
    zoo, tmp_path, messages
):
    source = shutil.copytree(zoo("llama3"), tmp_path / "source")
    template = "Mine: {% for message in messages %}{{ message.content }}{% endfor %}"
    rope = "{rope_type:linear,factor:2.0,rope_theta:123.0}"
    overrides = [
        f"{MODEL}.override_config.rope_parameters={rope}",
        f"{MODEL}.custom_chat_template='{template}'",
    ]
    checkpoint = short_run(tmp_path, source, *overrides)
    shutil.rmtree(source)
    export.main([str(checkpoint), str(tmp_path / "out")])
    assert "transformers' default tensor names" in messages.text
    for out in (checkpoint / "actor/huggingface", tmp_path / "out"):
        assert stock_model(out).config.rope_parameters["rope_theta"] == 123
        assert tf.AutoTokenizer.from_pretrained(out).chat_template == template


@pytest.mark.slow
@pytest.mark.skipif(not TRANSFORMERS_4.is_dir(), reason="`make test-slow` installs it")
def test_transformers_4_reads_an_export_as_it_reads_the_source(zoo, tmp_path):
    families = ("qwen2_5", "qwen3_moe", "qwen3_vl_moe", "llama3", "gemma3")
    for family in families:
        with local_workers(zoo(family)) as workers:
            workers.models.actor.export(tmp_path / family)
    folders = [folder for family in families for folder in (zoo(family), tmp_path / family)]
    subprocess.run(
        [sys.executable, "-c", READ_BOTH, *folders],
        env=os.environ | {"PYTHONPATH": str(TRANSFORMERS_4)},
        check=True,
    )
