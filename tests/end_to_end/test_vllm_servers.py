"""Teachers and reward models behind a real vLLM server, against the same models loaded here."""

import json
import subprocess

import pytest
import torch
import transformers as tf

from config.errors import UserError
from tests.support.launches import (
    MODEL,
    ROLLOUT,
    command,
    letter_task,
    needs_vllm,
    read_lines,
    read_metrics,
    run_command,
    series,
    train,
    verl_row,
    wait_until,
    write_parquet,
)
from tests.support.models import write_classifier, write_model
from tests.support.servers import VllmServer
from trainer import evaluate

pytestmark = [pytest.mark.slow, needs_vllm]
TEACHER, LOSS = "distillation.teacher_models.teacher_model", "distillation.distillation_loss"
KEY = "key-of-the-test-8d1c"


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    log = tmp_path_factory.mktemp("teacher") / "vllm.log"
    with VllmServer(tiny_model("qwen2"), log, "--max-model-len=64", f"--api-key={KEY}") as server:
        yield server.wait()


@pytest.fixture
def served(server, monkeypatch):
    monkeypatch.setenv("TEACHER_KEY", KEY)
    return [f"{TEACHER}.url={server.url}/v1", f"{TEACHER}.api_key_env=TEACHER_KEY"]


def distillation(folder, model, steps=3):
    folder.mkdir(exist_ok=True)
    task = letter_task(folder, model)
    return [*task, "distillation.enabled=true", f"trainer.total_training_steps={steps}"]


@pytest.mark.parametrize(
    "settings",
    [
        [],
        [f"{LOSS}.loss_mode=k1", f"{LOSS}.use_policy_gradient=true", f"{ROLLOUT}.temperature=0.7"],
        [f"{LOSS}.loss_mode=forward_kl_topk", f"{LOSS}.topk=20", f"{LOSS}.use_task_rewards=false"],
    ],
    ids=["k3", "k1", "top_k"],
)
def test_the_loss_is_that_of_the_teacher_loaded_here(tmp_path, tiny_model, served, settings):
    runs = {"served": served, "local": [f"{TEACHER}.model_path={tiny_model('qwen2')}"]}
    for name, teacher in runs.items():
        train(*distillation(tmp_path / name, tiny_model()), *teacher, *settings)
    for metric in ("distillation/loss", "actor/grad_norm"):
        found, expected = (series(read_metrics(tmp_path / name), metric) for name in runs)
        print(metric, max(abs(a / b - 1) for a, b in zip(found, expected, strict=True)))
        assert len(found) == 3 and found == pytest.approx(expected, rel=1e-4)


def test_what_does_not_suit_the_server_is_refused_before_step_1(tmp_path, tiny_model, served):
    # Two bytes that are no characters decode alike, and only they have changed places.
    student = write_model(tmp_path / "student", "llama")
    tokenizer = json.loads((student / "tokenizer.json").read_text())
    ids = tokenizer["model"]["vocab"]
    ids["¡"], ids["¢"] = ids["¢"], ids["¡"]
    (student / "tokenizer.json").write_text(json.dumps(tokenizer))
    for override, message in {
        f"{MODEL}.path={student}": "another vocabulary than the student: '¡' has the id",
        f"{LOSS}.loss_mode=forward_kl_topk": "Start it with --max-logprobs 32",
        "data.max_response_length=32": "Start it with --max-model-len 65",
        f"{TEACHER}.model_path=org/other": "and not 'org/other'",
        f"{TEACHER}.api_key_env=null": "status 401.*Check the API key",
    }.items():
        with pytest.raises(UserError, match=message):
            train(*distillation(tmp_path, tiny_model()), *served, override)
    assert not (tmp_path / "run").exists()


def test_a_killed_server_saves_the_run_and_the_same_command_resumes(
    tmp_path, tiny_model, server, served
):
    line = [*distillation(tmp_path, tiny_model(), 12), *served]
    line += ["distillation.requests.outage_timeout_s=2"]
    metrics = tmp_path / "run" / "metrics.jsonl"
    with subprocess.Popen(command("main_ppo", *line), stderr=subprocess.PIPE, text=True) as run:
        wait_until(lambda: metrics.exists() and metrics.read_text().count("\n") > 2, 300)
        server.kill()
        shown = run.communicate(timeout=100)[1]
    step = max(read_metrics(tmp_path))
    assert run.returncode == 1 and "has been failing for" in shown, shown
    assert 1 < step < 12
    assert (tmp_path / f"run/global_step_{step}/checkpoint.json").exists()

    server.start()
    resumed = run_command("main_ppo", *line)
    shown += resumed.stdout + resumed.stderr
    assert resumed.returncode == 0 and "does not answer yet" in shown, shown
    train(*distillation(tmp_path / "whole", tiny_model(), 12), *served)
    losses = [
        series(read_metrics(one), "distillation/loss") for one in (tmp_path, tmp_path / "whole")
    ]
    assert losses[0] == pytest.approx(losses[1], rel=1e-3)
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert KEY not in shown and not [file for file in files if KEY.encode() in file.read_bytes()]


def test_a_served_reward_model_gives_the_scores_of_transformers(tmp_path, tiny_model):
    # Its template ends each turn with its pad token, which transformers skips.
    folder = write_classifier(tmp_path / "classifier", pad_token_id=259, initializer_range=0.2)
    stock = tf.AutoModelForSequenceClassification.from_pretrained(folder).eval()
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    assert tokenizer.convert_ids_to_tokens(259) == "<|im_end|>"
    rows = [verl_row(f"Say {n}") | {"reward_model": {"style": "model"}} for n in range(7)]
    file = write_parquet(tmp_path / "rows.parquet", rows)
    task = [one for one in letter_task(tmp_path, tiny_model()) if "custom_reward" not in one]
    task += [f"data.train_files={file}", f"data.val_files={file}", "trainer.total_training_steps=2"]
    task += ["reward.reward_model.enable=true", f"reward.reward_model.model_path={folder}"]

    with VllmServer(folder, tmp_path / "vllm.log", "--runner=pooling") as server:
        url = f"reward.reward_model.url={server.wait().url}"
        train(*task, url)
        evaluate.main([*task, url, f"--out={tmp_path}/evaluation"])
    train(*task, f"trainer.default_local_dir={tmp_path}/local/run")

    served, local = read_metrics(tmp_path), read_metrics(tmp_path / "local")
    for step, metrics in local.items():
        scores = {name: metrics[name] for name in metrics if "score/" in name or "val-" in name}
        assert {name: served[step][name] for name in scores} == pytest.approx(scores, abs=1e-4)
    samples = read_lines(tmp_path / "evaluation" / "samples.jsonl")
    for row, sample in zip(rows, samples, strict=True):
        messages = [*row["prompt"], {"role": "assistant", "content": sample["output"]}]
        with torch.no_grad():
            score = stock(**tokenizer.apply_chat_template(messages, return_tensors="pt")).logits
        print(abs(sample["score"] - score.item()))
        assert sample["score"] == pytest.approx(score.item(), abs=1e-4)
