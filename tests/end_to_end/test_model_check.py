"""Before step 1, a run proves its engine's model and its tokenizer."""

import json
import shutil

import pytest
import torch

from config.errors import RunError, UserError
from rollout.engines.base import Request
from rollout.models.specs import MODEL_SPECS
from tests.support.launches import ROLLOUT, letter_task, needs_vllm, read_metrics, train
from workers.models.sharded_model import ShardedModel

ONE_STEP = "trainer.total_training_steps=1"
SPEC_PLUGIN = """
from trainer.plugins import ModelSpec, register_model_spec

spec = ModelSpec(model_class="Qwen2ForCausalLM", unpackable_because="I say so")
register_model_spec("qwen2", spec)
"""


def lose_a_tensor(monkeypatch, suffix):
    """Leave one tensor's values out of the sync, although the engine counts it as loaded."""
    full_weights = ShardedModel.full_weights

    def without_it(model, checkpoint_names):
        for name, tensor in full_weights(model, checkpoint_names):
            yield name, torch.zeros_like(tensor) if name.endswith(suffix) else tensor

    monkeypatch.setattr(ShardedModel, "full_weights", without_it)


@pytest.mark.parametrize(
    ("engine", "precision"),
    [
        ("hf", "fp32"),
        ("hf", "bf16"),
        pytest.param("vllm", "bf16", marks=[needs_vllm, pytest.mark.slow]),
    ],
)
def test_a_tensor_that_the_sync_loses_stops_the_run(
    tmp_path, tiny_model, monkeypatch, engine, precision
):
    lose_a_tensor(monkeypatch, "layers.0.self_attn.o_proj.weight")
    line = [
        *letter_task(tmp_path, tiny_model()),
        ONE_STEP,
        f"{ROLLOUT}.name={engine}",
        f"trainer.precision={precision}",
    ]
    with pytest.raises(
        RunError, match=r"does not sample from the trainer's.*sync loses a tensor.*model_check=warn"
    ):
        train(*line)
    assert not list(tmp_path.glob("run/global_step_*"))


def test_kept_sets_that_the_engine_loses_stop_the_run(tmp_path, tiny_model, monkeypatch):
    monkeypatch.setattr(Request, "needs_kept_sets", False)
    with pytest.raises(RunError, match=r"They agree without .*top_p"):
        train(*letter_task(tmp_path, tiny_model()), ONE_STEP, f"{ROLLOUT}.top_p=0.7")


def test_the_run_can_go_on_regardless_and_then_warns_of_its_gap(
    tmp_path, tiny_model, monkeypatch, messages
):
    lose_a_tensor(monkeypatch, "layers.1.mlp.down_proj.weight")
    train(
        *letter_task(tmp_path, tiny_model()),
        ONE_STEP,
        "trainer.model_check=warn",
        f"{ROLLOUT}.top_p=0.95",
    )
    assert "does not sample from" in messages.text and "is large from the start" in messages.text
    assert 1 in read_metrics(tmp_path)


def test_the_check_changes_no_number_of_the_run(tmp_path, tiny_model, messages):
    norms = []
    for mode in ("skip", "stop"):
        (folder := tmp_path / mode).mkdir()
        train(*letter_task(folder, tiny_model()), ONE_STEP, f"trainer.model_check={mode}")
        assert ("log-probs are the trainer's" in messages.text) == (mode == "stop")
        norms.append(read_metrics(folder)[1]["actor/grad_norm"])
    assert norms[0] == norms[1]


def test_a_tokenizer_that_loses_spaces_is_refused(tmp_path, tiny_model):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    tokenizer["normalizer"] = {"type": "Replace", "pattern": {"String": " "}, "content": ""}
    (model / "tokenizer.json").write_text(json.dumps(tokenizer))
    with pytest.raises(UserError, match=r"into 'Whatistwoplus.*trainer.model_check=warn"):
        train(*letter_task(tmp_path, model), ONE_STEP)


def test_a_plugins_spec_reaches_the_doctor_and_the_workers(
    tmp_path, tiny_model, monkeypatch, messages
):
    monkeypatch.setitem(MODEL_SPECS, "qwen2", None)  # This undoes the registration afterwards.
    (tmp_path / "plugin.py").write_text(SPEC_PLUGIN)
    line = [
        *letter_task(tmp_path, tiny_model("qwen2")),
        ONE_STEP,
        f"trainer.plugins={tmp_path}/plugin.py",
    ]
    train(*line)
    assert "one row at a time, since I say so" in messages.text
    with pytest.raises(UserError, match="cannot be packed, since I say so"):
        train(
            *line,
            "trainer.launcher=ray",
            "actor_rollout_ref.actor.ulysses_sequence_parallel_size=2",
        )
