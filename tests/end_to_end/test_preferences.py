"""`tandem dpo` and `tandem rm` as users run them: resumed, exported and handed on."""

import json
import math
import re

import pytest
import torch
import transformers

import tandem
from config.errors import UserError
from rollout.models.specs import MODEL_SPECS, ModelSpec
from tests.support.launches import (
    job_of,
    letter_task,
    read_metrics,
    series,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import write_chat_model, write_classifier
from tests.support.preference_runs import (
    gradient_gap,
    labelled_rows,
    pair_rows,
    preference_task,
    tandem_steps,
)
from trainer import doctor, export, report

HELD_OUT = "data.val_fraction=0.2"
LORA = "model.lora_rank=4"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def learned(metrics):
    """The metrics of training and validation, without those of time."""
    return {
        (step, name): value
        for step, data in metrics.items()
        for name, value in data.items()
        if name.startswith(("train/", "val/")) and name not in ("train/mfu", "train/time(s)")
    }


@pytest.mark.parametrize(
    ("entry", "rows", "settings"),
    [
        ("dpo", pair_rows(15), []),
        pytest.param("dpo", pair_rows(15), [LORA], marks=pytest.mark.slow),
        pytest.param("dpo", labelled_rows(15), ["preference.loss=kto"], marks=pytest.mark.slow),
        pytest.param("rm", pair_rows(15), [LORA], marks=pytest.mark.slow),
        pytest.param("rm", pair_rows(15), [], marks=pytest.mark.slow),
    ],
)
def test_a_run_learns_and_resumes_exactly(tmp_path, model, messages, entry, rows, settings):
    common = [HELD_OUT, "trainer={total_epochs:2,test_freq:2}", *settings]
    train(*preference_task(tmp_path / "whole", model, rows, entry), *common)
    whole = read_metrics(tmp_path / "whole")
    assert series(whole, "val/accuracy")[::3] == [0.5, 1]
    assert whole[1]["train/loss"] == pytest.approx(0.5 if "label" in rows[0] else math.log(2))
    assert whole[6]["val/margin"] > 0 if "label" not in rows[0] else whole[6]["val/loss"] < 0.5

    task = [*preference_task(tmp_path, model, rows, entry), *common]
    for steps in (2, 4):
        train(*task, f"trainer.total_training_steps={steps}")
    assert (entry == "dpo") == bool(re.search(r"and [1-9]\d* were stored", messages.text))
    # Without the stored log-probs, the starting weights must give them, not the checkpoint's.
    (tmp_path / "run/reference_log_probs.npz").write_text("damaged")
    train(*task)
    assert learned(read_metrics(tmp_path)) == pytest.approx(learned(whole), rel=1e-4, abs=1e-6)
    assert read_metrics(tmp_path)[4]["train/grad_norm"] == whole[4]["train/grad_norm"]

    report.main([str(tmp_path / "run")])
    assert '"accuracy"' in (tmp_path / "run/report.html").read_text()
    other = "dpo" if entry == "rm" else "rm"
    with pytest.raises(UserError, match=f"is of a run of `tandem {entry}`"):
        train(*preference_task(tmp_path, model, pair_rows(15), other), "trainer.total_epochs=9")


def test_the_reference_is_computed_only_for_the_coming_rows_and_for_this_model(
    tmp_path, model, messages
):
    task = [*preference_task(tmp_path, model, pair_rows(20)), "trainer.total_training_steps=1"]
    train(*task)
    assert "8 replies were computed" in messages.text
    trained = (tmp_path / "run/global_step_1/actor/huggingface").rename(tmp_path / "trained")
    train(*task, f"model.path={trained}", "trainer.resume_mode=disable")
    assert read_metrics(tmp_path)[1]["train/loss"] == pytest.approx(math.log(2))


def stock_scores(folder, conversations):
    """Score a padded batch as a user of transformers would."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    classifier, report = transformers.AutoModelForSequenceClassification.from_pretrained(
        folder, output_loading_info=True
    )
    assert not any(report.values())
    inputs = tokenizer.apply_chat_template(conversations, padding=True, return_tensors="pt")
    with torch.no_grad():
        return classifier(**inputs).logits[:, 0]


def as_conversation(row, side):
    if isinstance(row["prompt"], list):
        return row["prompt"] + row[side]
    return [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row[side]}]


@pytest.mark.parametrize(
    ("as_text", "settings"),
    [
        pytest.param(False, [LORA], marks=pytest.mark.slow),
        pytest.param(False, ["data.system_prompt=Judge"], marks=pytest.mark.slow),
        (True, []),
    ],
)
def test_a_reward_model_scores_alike_in_training_in_transformers_and_in_rl(
    tmp_path, model, as_text, settings
):
    rows = pair_rows(8, as_text)
    task = preference_task(tmp_path, model, rows, "rm")
    train(*task, f"data.val_files={tmp_path}/rows.jsonl", *settings)
    last = read_metrics(tmp_path)[2]
    export.main([str(tmp_path / "run"), str(tmp_path / "exported"), "--dtype=fp32"])
    for folder in (tmp_path / "run/global_step_2/actor/huggingface", tmp_path / "exported"):
        for side in ("chosen", "rejected"):
            scores = stock_scores(folder, [as_conversation(row, side) for row in rows])
            assert scores.mean().item() == pytest.approx(last[f"val/{side}_reward"], abs=1e-5)
    assert last["val/margin"] > 0.01

    (rl := tmp_path / "rl").mkdir()
    task = [one for one in letter_task(rl, model) if "custom_reward" not in one]
    prompts = [verl_row(f"Say {n}") | {"reward_model": {"style": "model"}} for n in range(7)]
    write_parquet(rl / "train.parquet", prompts)
    train(
        *task,
        f"reward.reward_model={{enable:true,model_path:{tmp_path}/run}}",
        "data.val_files=[]",
        f"trainer={{total_training_steps:1,rollout_data_dir:{rl}/dump}}",
    )
    episodes = list(map(json.loads, (rl / "dump/1.jsonl").read_text().splitlines()))
    plain = [one for one in episodes if one["output"].isascii() and "<" not in one["output"]]
    scores = stock_scores(folder, [one["messages"] for one in plain])
    assert scores.tolist() == pytest.approx([one["score"] for one in plain], abs=1e-5)


@pytest.mark.slow
def test_peft_loads_a_reward_models_adapter_with_its_head_and_tandem_goes_on_from_it(
    tmp_path, model
):
    import peft

    rows = pair_rows(8)
    held_out = f"data.val_files={tmp_path}/rows.jsonl"
    train(*preference_task(tmp_path, model, rows, "rm"), held_out, LORA)
    expected = read_metrics(tmp_path)[2]["val/chosen_reward"]
    adapter = tmp_path / "run/global_step_2/actor/lora_adapter"
    classifier = peft.AutoPeftModelForSequenceClassification.from_pretrained(adapter, num_labels=1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(model)
    chats = [as_conversation(row, "chosen") for row in rows]
    inputs = [tokenizer.apply_chat_template(chat, return_tensors="pt") for chat in chats]
    scores = [classifier(**one).logits.item() for one in inputs]
    assert sum(scores) / 8 == pytest.approx(expected, abs=1e-5)

    start = f"model.lora_adapter_path={adapter}"
    train(*preference_task(tmp_path / "next", model, rows, "rm"), held_out, start)
    assert read_metrics(tmp_path / "next")[0]["val/chosen_reward"] == pytest.approx(expected)
    with pytest.raises(UserError, match="it is a reward model's"):
        train(*preference_task(tmp_path / "policy", model, rows), start)


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"family": "bert"}, "Name a decoder"), ({"num_labels": 3}, "has 3 labels")],
)
def test_a_classifier_that_cannot_be_a_reward_model_is_refused(tmp_path, changes, message):
    start = write_classifier(tmp_path / "classifier", **changes)
    with pytest.raises(UserError, match=message):
        train(*preference_task(tmp_path, start, pair_rows(4), "rm"))


@pytest.mark.parametrize(
    ("entry", "override", "message"),
    [
        ("sft", "preference.beta=1", "a setting of `tandem dpo`, which `tandem sft` does not"),
        ("rm", "preference.loss=ipo", "a setting of `tandem dpo`, which `tandem rm` does not"),
        ("dpo", "data.margin_key=m", "a setting of `tandem rm`, which `tandem dpo` does not"),
        ("dpo", "critic.optim.lr=1", "an RL setting, which `tandem dpo` does not read"),
        ("dpo", "preference.label_smoothing=0.5", "0.49"),
        ("dpo", "preference.betta=1", "Did you mean preference.beta"),
    ],
)
def test_a_command_refuses_the_settings_of_another(entry, override, message):
    with pytest.raises(UserError, match=message):
        job_of(f"--entry={entry}", "model.path=m", "data.train_files=f", override)


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["dpo", "rm"])
def test_the_doctor_checks_and_rehearses_it(tmp_path, model, capsys, entry):
    task = [*preference_task(tmp_path, model, pair_rows(15), entry), HELD_OUT]
    doctor.main(task)
    doctor.main([*task, "--only", "data"])
    assert "[[" in capsys.readouterr().out
    doctor.main([*task, "--gpu-memory", "24"])
    assert "GiB" in capsys.readouterr().out
    doctor.main([*task, "--rehearse"])
    assert "went through training, validation, save, resume" in capsys.readouterr().out


@pytest.mark.slow
@pytest.mark.parametrize("call", [tandem.dpo, tandem.rm])
def test_python_trains_in_bf16_and_a_validation_alone_repeats_the_last(tmp_path, model, call):
    settings = [
        f"model.path={model}",
        "data.train_batch_size=4",
        "data.max_length=128",
        "optim.lr=3e-3",
        "trainer={device:cpu,launcher:local,precision:bf16,test_freq:3,best_metric:val/accuracy}",
        f"trainer.default_local_dir={tmp_path}/run",
    ]
    data = {"train_data": pair_rows(12), "val_data": pair_rows(16)[12:]}
    last = call(settings, **data).metrics[-1]
    assert last["val/accuracy"] == 1 and (tmp_path / "run/best_step_3").is_dir()
    again = call([*settings, "trainer.val_only=true"], **data).metrics[-1]
    assert again["val/margin"] == pytest.approx(last["val/margin"], rel=0.05)


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["dpo", "rm"])
def test_a_model_that_cannot_be_packed_has_the_gradient_of_one_that_can(
    tmp_path, model, monkeypatch, entry
):
    _, expected = tandem_steps(tmp_path / "packed", model, pair_rows(8), entry)
    monkeypatch.setitem(MODEL_SPECS, "llama", ModelSpec(unpackable_because="the test says so"))
    metrics, gradients = tandem_steps(tmp_path, model, pair_rows(8), entry)
    assert metrics[-1]["train/divided_pairs"] == 4
    assert max(map(gradient_gap, gradients, expected)) < 1e-4
