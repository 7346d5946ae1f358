"""A run that has gone wrong stops and says why, and a resume knows what has changed."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.torch import load_file, save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from config.errors import DivergedError, StopError, UserError
from tandem_internal.paths import by_step
from tests.support.launches import (
    ACTOR,
    MODEL,
    ROLLOUT,
    letter_task,
    read_lines,
    read_metrics,
    series,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import stock_model, stopping_often, write_adapter
from trainer import export, report
from trainer.monitoring.recorder import Recorder
from trainer.storage.episode_files import SavedStep

EACH_STEP = "trainer={save_freq:1,max_actor_ckpt_to_keep:2}"
REWARD_WITH_ODD_FIELDS = r"""
import fractions

def compute_score(solution_str):
    return {
        "score": len(solution_str),
        "nested": [{1: b"x"}, {2}],
        "z": 1j,
        "inf": float("inf"),
        "pred": int("1" * 400),
        "vast": 10**5000,
        "q": fractions.Fraction(10**400),
        "text": "\ud800",
    }
"""
REWARD_THAT_LEAKS = """
def compute_score(solution_str, **options):
    text = str([options[name] for name in ("a", "accessToken", "url")])
    if len(solution_str) % 2:
        raise ValueError(text)
    nested = [{"key": options["accessToken"]}]
    return {"score": len(solution_str), "feedback": text, "nested": nested}
"""


@pytest.fixture
def run(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), "data.train_batch_size=2", f"{ROLLOUT}.n=4"]

    def run(steps, *options):
        train(*line, f"trainer.total_training_steps={steps}", *options)
        return read_metrics(tmp_path)

    return run


@pytest.mark.parametrize(
    ("lr", "symptom"), [(1e30, "is NaN, infinite or huge"), (1e13, "log-probs are NaN")]
)
def test_a_run_that_diverges_keeps_its_sound_checkpoints(run, tmp_path, lr, symptom):
    run(2, EACH_STEP)
    with pytest.raises(
        DivergedError, match=rf"{symptom}.*\n.*last sound checkpoint is .*global_step_2"
    ):
        run(3, EACH_STEP, f"{ACTOR}.optim.lr={lr}")
    assert list(by_step(tmp_path / "run")) == [2, 1]


def test_a_gradient_that_is_never_finite_fails_the_run(run, tmp_path):
    (tmp_path / "plugin.py").write_text(
        "from trainer.plugins import register_policy_loss\n"
        "register_policy_loss('nan')(lambda inputs, config: (inputs.log_probs * float('nan'), {}))"
    )
    with pytest.raises(
        StopError, match="gradient was NaN or infinite in every update of the last 2 step"
    ):
        run(2, f"trainer.plugins={tmp_path}/plugin.py", f"{ACTOR}.policy_loss.loss_mode=nan")


def test_a_starting_model_with_one_nan_is_named(run, tmp_path, tiny_model):
    model = shutil.copytree(tiny_model(), tmp_path / "model")
    name = "model.layers.1.mlp.up_proj.weight"
    index = json.loads((model / "model.safetensors.index.json").read_text())
    file = model / index["weight_map"][name]
    weights = {key: tensor.clone() for key, tensor in load_file(file).items()}
    weights[name][3, 5] = np.nan
    save_file(weights, file, {"format": "pt"})
    with pytest.raises(UserError, match=f"{name} of {model} holds NaN"):
        run(1, f"{MODEL}.path={model}")


def test_no_field_ends_a_run_and_a_crash_of_the_driver_saves_it(run, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(REWARD_WITH_ODD_FIELDS)
    keep_step = Recorder.keep_step
    monkeypatch.setattr(
        Recorder, "keep_step", lambda *call: keep_step(*call) if call[-1] != 2 else 1 / 0
    )
    options = [
        "trainer={save_episodes:[3],logger:[tensorboard]}",
        f"trainer.rollout_data_dir={tmp_path}/dumps",
        f"{ROLLOUT}.val_kwargs.n=2",
    ]
    with pytest.raises(ZeroDivisionError):
        run(3, *options)
    assert list(by_step(tmp_path / "run")) == [2]
    monkeypatch.undo()
    metrics = run(3, *options)
    assert read_lines(tmp_path / "dumps/1.jsonl")[0]["pred"] == "1" * 400
    assert [step for step in metrics if "val-aux/reward/failures" in metrics[step]] == [0, 3]
    # The weight versions go on counting, and TensorBoard shows each step once after a rewind.
    assert set(SavedStep.read(tmp_path / "run/episodes/step_3.npz").episodes.weight_versions) == {2}
    run(
        4,
        *options,
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={tmp_path}/run/global_step_2",
    )
    events = EventAccumulator(str(tmp_path / "run/tensorboard")).Reload()
    assert [event.step for event in events.Scalars("training/global_step")] == [1, 3, 4]


@pytest.mark.slow
def test_rows_keep_their_side_and_paused_responses_their_prompt(
    run, tmp_path, tiny_model, messages
):
    rows = [verl_row(f"Say {n}", index=n) for n in range(40)]
    write_parquet(tmp_path / "train.parquet", rows)
    options = [
        f"{MODEL}.path={stopping_often(tmp_path, tiny_model())}",
        "data={val_files:[],val_fraction:0.25,max_response_length:24}",
        f"{ROLLOUT}.partial={{enable:true,over_sampling:2}}",
        f"trainer={{validation_data_dir:{tmp_path}/val,rollout_data_dir:{tmp_path}/dumps}}",
        EACH_STEP,
    ]

    def prompts(file):
        return {record["input"] for record in read_lines(tmp_path / file)}

    run(2, *options)
    shutil.copytree(tmp_path / "run", tmp_path / "first")
    second, held_out = prompts("dumps/2.jsonl"), prompts("val/0.jsonl")
    gone = next(n for n in range(40) if not any(f"Say {n}\n" in text for text in held_out | second))
    kept = [
        verl_row(f"Say {n}", index=index)
        for index, n in enumerate(n for n in range(40) if n != gone)
    ]
    write_parquet(tmp_path / "train.parquet", kept)
    again = [
        "trainer.resume_mode=resume_path",
        f"trainer.resume_from_path={tmp_path}/run/global_step_1",
    ]
    run(2, *options, *again)
    assert "training data has changed since the checkpoint (30 rows" in messages.text
    assert prompts("val/2.jsonl") == held_out and prompts("dumps/2.jsonl") == second

    run(2, *options, *again, "data.system_prompt=Hi")
    assert "0 are dropped since their rows are gone, and 2 start again" in messages.text

    metrics = run(
        3,
        *options,
        *again,
        f"{ROLLOUT}.partial.enable=false",
        "algorithm.filter_groups.enable=true",
    )
    assert len(series(metrics, "train/num_gen_batches")) == 2


def test_a_finished_run_does_not_ignore_a_changed_line(run, tmp_path, messages, monkeypatch):
    monkeypatch.setenv("MODE", "grpo")
    from_environment = "algorithm.adv_estimator=${oc.env:MODE}"
    run(1, from_environment)
    moved = shutil.copy(tmp_path / "train.parquet", tmp_path / "moved.parquet")
    run(1, from_environment, "trainer.logger=[]", f"data.train_files={moved}")
    assert messages.messages[-1].startswith("This run has finished")
    write_parquet(tmp_path / "train.parquet", [verl_row("Other")] * 5)
    (tmp_path / "reward.py").write_text("def compute_score(): return 1")
    monkeypatch.setenv("MODE", "rloo")
    with pytest.raises(UserError, match="resume_mode=disable") as refusal:
        run(1, from_environment, f"{ACTOR}.optim.lr=0.5")
    changed = {problem.split(": ")[1] for problem in refusal.value.problems[1:]}
    assert changed == {
        f"{ACTOR}.optim.lr",
        "algorithm.adv_estimator",
        "the training data",
        "the file of reward.custom_reward_function.path",
    }


@pytest.mark.slow
def test_values_that_are_not_stored_are_compared_all_the_same(run, tmp_path, monkeypatch):
    (tmp_path / "reward.py").write_text(
        "def compute_score(solution_str, **options): return len(solution_str)"
    )
    (tmp_path / "plugin.py").touch()
    monkeypatch.setenv("LAYERS", "all-linear")
    monkeypatch.setenv("JUDGE", "first-credential")
    kwargs = "reward.custom_reward_function.reward_kwargs"
    line = [
        f"{MODEL}.lora_rank=2",
        f"{kwargs}.auth=${{oc.env:JUDGE}}",
        f"trainer.plugins={tmp_path}/plugin.py",
    ]
    for steps in (1, 2):
        run(steps, *line, f"{MODEL}.target_modules=${{oc.env:LAYERS}}", f"{kwargs}.answer_key=a")
    monkeypatch.setenv("JUDGE", "renewed-credential")
    run(2, *line, f"{kwargs}.answer_key=a", f"trainer.rollout_data_dir={tmp_path}/dumps")
    (tmp_path / "plugin.py").write_text("CHANGED = True")
    with pytest.raises(UserError) as refusal:
        run(2, *line, f"{kwargs}.answer_key=b")
    changed = {problem.split(": ")[1] for problem in refusal.value.problems[1:]}
    assert changed == {f"{kwargs}.answer_key", "the file of trainer.plugins"}


def test_no_secret_is_stored_and_a_model_from_the_environment_exports(
    run, tmp_path, tiny_model, monkeypatch
):
    import wandb

    wandb.teardown()  # It reads the environment and the command line once.
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setattr("sys.argv", ["tandem", "accessToken=hunter2"])
    monkeypatch.setenv("JUDGE", "from-the-environment")
    monkeypatch.setenv("BASE", str(tiny_model()))
    (tmp_path / "reward.py").write_text(REWARD_THAT_LEAKS)
    options = "{a:${oc.env:JUDGE},accessToken:hunter2,url:'http://j/v1?key=hunter3'}"
    run(
        1,
        f"custom_reward_function.reward_kwargs={options}",
        f"{MODEL}={{path:${{oc.env:BASE}},lora_rank:2}}",
        "reward.max_failure_ratio=1",
        f"trainer={{logger:[wandb],rollout_data_dir:{tmp_path}/run/dumps}}",
    )
    wandb.teardown()
    assert list(tmp_path.glob("run/wandb/offline-run-*/*.wandb"))
    report.main([str(tmp_path / "run"), "--out", str(tmp_path / "run/report.html")])
    assert "ValueError" in (tmp_path / "run/warnings.json").read_text()
    for file in filter(Path.is_file, (tmp_path / "run").rglob("*.*")):
        assert not re.search(b"from-the-env|hunter", file.read_bytes()), file
    assert "${oc.env:BASE}" in (tmp_path / "run/run.json").read_text()
    export.main([str(tmp_path / "run"), str(tmp_path / "merged")])
    assert stock_model(tmp_path / "merged").config.model_type == "llama"


def test_the_starting_adapter_can_be_the_reference(run, tmp_path, tiny_model):
    options = [
        f"{MODEL}.lora_adapter_path={write_adapter(tmp_path / 'adapter', tiny_model())}",
        f"{ACTOR}.use_kl_loss=true",
    ]
    assert run(1, *options)[1]["actor/kl_loss"] > 0.01
    assert "keep_adapter=true" in (tmp_path / "run/warnings.json").read_text()
    options += ["actor_rollout_ref.ref.keep_adapter=true", EACH_STEP]
    straight = series(run(3, *options, "trainer.resume_mode=disable"), "actor/kl_loss")
    assert straight[0] == pytest.approx(0, abs=1e-7) and straight[1] > 1e-4
    shutil.rmtree(tmp_path / "run/global_step_3")
    assert series(run(3, *options), "actor/kl_loss") == straight


@pytest.mark.parametrize("start", ["pissa", "olora"])
def test_an_adapter_that_changed_its_base_model_is_refused(run, tmp_path, tiny_model, start):
    adapter = write_adapter(tmp_path / "adapter", tiny_model(), init_lora_weights=start)
    with pytest.raises(UserError, match=f"initialised with {start}"):
        run(1, f"{MODEL}.lora_adapter_path={adapter}")


def test_truncated_responses_can_leave_the_loss_and_its_divisor(run, tmp_path, tiny_model):
    options = [
        f"{MODEL}.path={stopping_often(tmp_path, tiny_model())}",
        f"{ROLLOUT}.n=8",
        "trainer.save_episodes=[1]",
    ]
    loss = run(1, *options, f"{ACTOR}.mask_truncated_responses=true")[1]["actor/pg_loss"]
    episodes = SavedStep.read(tmp_path / "run/episodes/step_1.npz").episodes
    scores, is_whole = episodes.scores.reshape(2, 8), episodes.finish == 0
    spreads = scores.std(1, ddof=1, keepdims=True) + 1e-6
    advantages = ((scores - scores.mean(1, keepdims=True)) / spreads).ravel()
    assert 0 < is_whole.sum() < 16
    expected = -np.average(advantages[is_whole], weights=episodes.lengths[is_whole])
    assert loss == pytest.approx(expected, abs=1e-5)
