"""From a base model to a tuned one: whole runs of SFT, LoRA, a reward model and SDPO."""

import json
import shutil

import pytest
import torch
import transformers as tf

from config.errors import UserError
from tests.support import naive
from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
    RAY,
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    read_metrics,
    resumed_copy,
    series,
    sft_task,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import stock_adapted, stock_model, write_chat_model, write_classifier
from trainer import doctor, export

pytestmark = pytest.mark.usefixtures("ray_cluster")
SDPO = [f"{ACTOR}.policy_loss.loss_mode=sdpo", f"{ACTOR}.self_distillation.teacher_update_rate=0.5"]
REWARD_WITH_FEEDBACK = """
def compute_score(solution_str):
    letters = sum(character.isascii() and character.isalpha() for character in solution_str)
    return {"score": letters / 6, "feedback": "More letters!"}
"""


@pytest.mark.slow
def test_sft_resumes_and_its_model_goes_on_to_rl_with_a_reward_model(tmp_path):
    line = [
        "--entry=sft",
        *sft_task(tmp_path, write_chat_model(tmp_path / "base")),
        "trainer.save_freq=31",
        RAY,
        "trainer.n_gpus_per_node=2",
    ]
    train(*line)
    metrics = read_metrics(tmp_path)
    first, last = series(metrics, "val/loss")
    assert (max(metrics), first > 5, last < 0.3) == (36, True, True)
    again = resumed_copy(line, tmp_path, 31)
    for name in ("train/loss", "train/total_tokens(B)", "train/grad_norm"):
        assert series(again, name) == series(metrics, name)[30:]
    with pytest.raises(UserError, match="is of an SFT run"):
        train(*letter_task(tmp_path, tmp_path / "base"), "trainer.total_training_steps=40")

    (rl := tmp_path / "rl").mkdir()
    task = letter_task(rl, tmp_path / "run/global_step_36/actor/huggingface")
    classifier = write_classifier(tmp_path / "rm")
    rows = [
        verl_row(f"Say {n}") | ({"reward_model": {"style": "model"}} if n % 3 else {})
        for n in range(11, 18)
    ]
    write_parquet(rl / "train.parquet", rows)
    options = [
        "reward_model.enable=true",
        f"reward_model.model.path={classifier}",
        f"trainer.rollout_data_dir={rl}",
    ]
    train(*task, *options, "trainer.total_training_steps=1", "data.max_response_length=8")
    assert read_metrics(rl)[1]["response_length/clip_ratio"] < 0.2, "it stops with its turn"
    stock = tf.AutoModelForSequenceClassification.from_pretrained(classifier)
    tokenizer = tf.AutoTokenizer.from_pretrained(classifier)
    for record in map(json.loads, (rl / "1.jsonl").read_text().split("\n")[:-1]):
        question, output = record["input"].split("\n")[1], record["output"]
        chat = [{"role": "user", "content": question}, {"role": "assistant", "content": output}]
        by_model = stock(**tokenizer.apply_chat_template(chat, return_tensors="pt")).logits.item()
        by_rule = sum(character.isascii() and character.isalpha() for character in output) / 6
        expected = by_model if int(question[4:]) % 3 else by_rule
        assert record["score"] == pytest.approx(expected, abs=1e-4)


@pytest.mark.slow
def test_sdpo_under_lora_resumes_with_its_teacher_and_exports(tmp_path, tiny_model, capsys):
    base = shutil.copytree(tiny_model(), tmp_path / "base")
    line = [
        *letter_task(tmp_path, base, REWARD_WITH_FEEDBACK),
        *SDPO,
        f"{MODEL}.lora_rank=4",
        f"{MODEL}.lora_alpha=12",
        "trainer={total_training_steps:4,save_freq:2,launcher:ray,n_gpus_per_node:2}",
        f"{ACTOR}.optim.lr=1e-2",
    ]
    train(*line)
    metrics = read_metrics(tmp_path)
    assert series(metrics, "self_distillation/reprompt_sample_fraction") == [1] * 4
    assert max(series(metrics, GAP)) < 1e-3
    resumed = resumed_copy(line, tmp_path, 2)
    assert series(resumed, "actor/pg_loss") == series(metrics, "actor/pg_loss")[1:]
    with pytest.raises(UserError, match=r"was trained with .*lora_alpha=12"):
        train(*line, f"{MODEL}.lora_alpha=4", "trainer.total_training_steps=5")

    actor = tmp_path / "run" / "global_step_4" / "actor"
    reader = torch.distributed.checkpoint.FileSystemReader(actor / "shards")
    stored = reader.read_metadata().state_dict_metadata
    assert all("lora_" in key for key in stored)
    assert {key.split("/")[0] for key in stored} == {"model", "optimizer", "teacher"}
    export.main([f"{tmp_path}/run", f"{tmp_path}/adapter", "--adapter"])
    settings = json.loads((tmp_path / "adapter" / "adapter_config.json").read_text())
    assert settings["r"] == 4
    assert settings["lora_alpha"] == 12
    assert "The adapter" in capsys.readouterr().out
    base.rename(tmp_path / "moved")
    for flags, cause in (
        ([], "--base: there is no folder"),
        ([f"--base={tiny_model('qwen2')}"], "has other weights"),
    ):
        with pytest.raises(UserError, match=cause):
            export.main([f"{tmp_path}/run", f"{tmp_path}/merged", *flags])
    export.main(
        [f"{tmp_path}/run", f"{tmp_path}/merged", "--dtype=fp32", f"--base={tmp_path}/moved"]
    )
    start, adapted, *merged = (
        naive.logits(model, naive.random_batch())
        for model in (
            stock_model(tiny_model()),
            stock_adapted(stock_model(tiny_model()), tmp_path / "adapter"),
            stock_model(tmp_path / "merged"),
            stock_model(actor / "huggingface"),
        )
    )
    torch.testing.assert_close(merged, [adapted] * 2, atol=1e-4, rtol=0)
    assert (adapted - start).abs().max() > 0.1


@pytest.mark.slow
def test_ppo_learns_with_both_models_under_lora(tmp_path, tiny_model):
    options = [f"{section}.lora_rank=16" for section in (MODEL, "critic.model")]
    options += [
        "algorithm.adv_estimator=gae",
        "critic.optim.lr=1e-3",
        f"{ACTOR}.use_kl_loss=true",
        f"{ROLLOUT}.name=auto",
    ]
    train(
        *letter_task(tmp_path, tiny_model()),
        *options,
        f"{ACTOR}.optim.lr=1e-2",
        "trainer.total_training_steps=24",
    )
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert metrics[1]["actor/kl_loss"] < 1e-8 < 0.1 < metrics[24]["actor/kl_loss"]


@pytest.mark.slow
def test_a_student_comes_close_to_a_frozen_teacher_without_any_reward(tmp_path, tiny_model):
    task = letter_task(tmp_path, tiny_model())
    write_parquet(tmp_path / "train.parquet", [{"prompt": f"Say {n}"} for n in range(7)])
    teacher = [
        SDPO[0],
        f"{ACTOR}.self_distillation.teacher_path={tiny_model('mistral')}",
        f"{ACTOR}.optim.lr=1e-3",
    ]
    train(*task, *teacher, "custom_reward_function.path=null", "data.val_files=null")
    losses = series(read_metrics(tmp_path), "actor/pg_loss")
    assert losses[-1] < 0.7 * losses[0]


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sft", "sdpo"])
def test_rehearsals(tmp_path, tiny_model, capsys, kind):
    if kind == "sft":
        line = ["--entry=sft", *sft_task(tmp_path, tiny_model()), "model.lora_rank=8"]
    else:
        scored = [
            "reward_model.enable=true",
            f"reward_model.model.path={write_classifier(tmp_path / 'rm')}",
        ]
        line = [*letter_task(tmp_path, tiny_model()), *SDPO, *scored]
    doctor.main(["--rehearse", *line])
    assert "went through training, validation, save, resume" in capsys.readouterr().out
