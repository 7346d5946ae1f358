"""One run on a terminal, and what can then be done with its folder: replays and evaluations."""

import json
import re
import shutil
from types import SimpleNamespace

import pytest
import torch
import transformers as tf

from config.errors import UserError
from single_controller.base import Dispatch, register
from tests.support.launches import (
    ACTOR,
    MODEL,
    RAY,
    ROLLOUT,
    command,
    job_of,
    letter_task,
    needs_vllm,
    on_a_terminal,
    read_lines,
    read_metrics,
    series,
    train,
)
from tests.support.models import stock_adapted, stock_model, write_adapter, write_chat_model
from trainer import evaluate
from trainer.monitoring.comparison.compare import Comparison
from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.storage.provenance import read_provenance
from workers.colocated import ColocatedWorker

# Slow enough for the driver to hear of the progress within a call.
SLOW_PASSES = """
import time
from workers.optim.learner import Learner

backward = Learner._backward

def slowly(learner, *arguments):
    if not learner.version:
        time.sleep(0.5)
    return backward(learner, *arguments)

Learner._backward = slowly
"""
PPO = [
    "algorithm={adv_estimator:gae,use_kl_in_reward:true}",
    "algorithm.kl_ctrl={type:adaptive,horizon:50,kl_coef:0.1}",
    f"{ACTOR}={{ppo_mini_batch_size:4,ppo_max_token_len_per_gpu:64}}",
    f"{ACTOR}.optim.lr_scheduler_type=cosine",
]
FAILING_REWARD = """
def compute_score(solution_str):
    kind = sum(map(ord, solution_str)) % 7
    return {"score": -1, "acc": 1 / kind > 0.4}
"""


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny_model):
    folder = tmp_path_factory.mktemp("seen")
    (folder / "slow.py").write_text(SLOW_PASSES)
    line = [
        *letter_task(folder, tiny_model()),
        *PPO,
        "trainer={total_training_steps:4,test_freq:4,save_freq:2,save_episodes:[3,4]}",
    ]
    shown = on_a_terminal(command("main_ppo", *line, RAY, f"trainer.plugins={folder}/slow.py"))
    return SimpleNamespace(folder=folder, line=line, shown=shown, metrics=read_metrics(folder))


@pytest.mark.slow
def test_the_terminal_has_bars_a_line_a_step_and_a_summary(run):
    text = re.sub(r"\x1b\[[\d;?]*[A-Za-z]", "", run.shown)
    bars = ("reading data", "tokenizing data", "start-up", "validation", "generation", "training")
    for name in bars:
        assert re.search(rf"{name} +[\u2501\u2578\u257a]{{30}} +\d+%", text), name
    for name in ("start-up", "actor update", "critic update", "training"):
        assert re.search(rf"{name} +\S+ +[1-9]\d% \S+ \d:\d\d:\d\d left", text), name
    assert re.search(r"generation +\S+ +\d+% \S+ \d:\d\d:\d\d left", text)
    lines = re.findall(
        r"step (\d) +reward (\S+) +length \S+ +KL \S+ +entropy \S+ +[\d,.]+ tokens/s", text
    )
    rewards = series(run.metrics, "critic/score/mean")
    assert lines == [(str(step), f"{rewards[step - 1]:.3g}") for step in range(1, 5)]
    assert run.shown.rfind("\x1b[?25h") > run.shown.rfind("\x1b[?25l"), "the cursor is back"

    before, after = series(run.metrics, "val-core/letters/acc/mean@1")
    *_, validation, time, model, report = (
        line for line in text.splitlines() if "these timings" not in line
    )
    assert validation.endswith(
        f"Validation, letters/acc/mean@1: {before:.3g} at step 0 -> {after:.3g} at step 4"
    )
    assert re.fullmatch(r"4 step\(s\) took [\d.]+ s: (actor|critic) update \d+%, .*", time)
    assert model == f"The trained model is in {run.folder}/run/global_step_4/actor/huggingface"
    assert report.endswith(f"tandem report {run.folder}/run")


def test_the_folder_holds_what_the_report_shows(run):
    stored = StoredEpisodes(run.folder / "run")
    assert stored.steps() == [1, 2, 3, 4]
    responses = stored.read(1)
    first = run.metrics[1]
    assert max(one["score"] for one in responses) == pytest.approx(first["critic/score/max"])
    for one in responses:
        letters = sum(c.isascii() and c.isalpha() for c in one["output"])
        assert one["score"] == pytest.approx(letters / 6)
    ranked = sorted(responses, key=lambda one: one["score"])
    assert ranked[0]["advantage"] < 0 < ranked[-1]["advantage"]
    tokens = {
        name.partition("/")[2]: value
        for name, value in first.items()
        if name.startswith("update_tokens/")
    }
    assert sum(tokens.values()) == 56 * (first["prompt_length/max"] + first["response_length/max"])
    assert tokens["computed"] + tokens["shared"] == first["perf/total_num_tokens"]
    assert tokens["shared"] > 0


class WithoutEngine(ColocatedWorker):
    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, settings):
        raise AssertionError("a replay needs no engine")


def test_a_replay_repeats_the_steps_exactly_and_leaves_the_run_alone(run, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)  # The run's Ray worker did not follow it.
    absent = ["data.train_files=absent", "custom_reward_function.path=absent.py"]
    train(
        *run.line,
        *absent,
        f"trainer.replay_episodes={run.folder}/run/episodes/*.npz",
        worker_class=WithoutEngine,
    )
    replayed = {
        line["step"]: line["data"]
        for line in read_lines(run.folder / "run" / "replay" / "metrics.jsonl")
    }
    for name in (
        "actor/grad_norm",
        "critic/grad_norm",
        "actor/pg_loss",
        "actor/lr",
        "actor/reward_kl_penalty_coeff",
    ):
        found = {step: data[name] for step, data in replayed.items()}
        assert found == {step: run.metrics[step][name] for step in (3, 4)}
    assert (read_metrics(run.folder), list(run.folder.glob("run/attempt_*"))) == (run.metrics, [])


@pytest.mark.slow
def test_another_loss_on_other_workers_lowers_its_value_on_one_file(
    run, ray_cluster, tmp_path, messages
):
    file = shutil.copy(run.folder / "run" / "episodes" / "step_3.npz", tmp_path)
    line = [
        *letter_task(tmp_path, job_of(*run.line).model.path),
        f"{ACTOR}.policy_loss.loss_mode=gpg",
    ]
    train(
        *line, f"trainer.replay_episodes=[{file},{file},{file}]", RAY, "trainer.n_gpus_per_node=2"
    )
    losses = [
        one["data"]["actor/pg_loss"]
        for one in read_lines(tmp_path / "run" / "replay" / "metrics.jsonl")
    ]
    assert losses[0] > losses[1] > losses[2]
    assert "sampled by the weights of step 2, and these are of step 0" in messages.text


def test_episodes_that_do_not_suit_the_launch_are_refused(run, tmp_path):
    line = [
        *letter_task(tmp_path, job_of(*run.line).model.path),
        f"trainer.replay_episodes={run.folder}/run/episodes/step_3.npz",
    ]
    for override, problem in (
        ("algorithm.adv_estimator=remax", "has no greedy baselines"),
        (f"{ACTOR}.policy_loss.loss_mode=sdpo", "has no teacher's prompts"),
        (f"{MODEL}.path={write_chat_model(tmp_path / 'other')}", "another vocabulary"),
        ("trainer.replay_episodes=absent.npz", "there is no file"),
        ("trainer.val_only=true", "Set one of them"),
    ):
        with pytest.raises(UserError, match=problem):
            train(*line, override)


def stock_replies(model, folder):
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    for number in range(3):
        ids = torch.tensor([tokenizer.encode(f"u:Write {number}\na:")])
        [tokens] = model.generate(ids, max_new_tokens=6, do_sample=False)
        yield tokenizer.decode(tokens[ids.shape[1] :], skip_special_tokens=True)


def test_an_evaluation_of_the_run_folder_agrees_with_stock_transformers(run, tmp_path, capsys):
    (tmp_path / "samples.jsonl").write_text('{"output": "interrup')
    evaluate.main(
        [*run.line, f"{MODEL}.path={run.folder}/run", "--out", str(tmp_path), "--right-from=0.3"]
    )
    assert (tmp_path / "attempt_1/samples.jsonl").read_text() == '{"output": "interrup'
    samples = read_lines(tmp_path / "samples.jsonl")
    model = run.folder / "run/global_step_4/actor/huggingface"
    assert [one["output"] for one in samples] == list(stock_replies(stock_model(model), model))
    validated = run.metrics[4]["val-core/letters/acc/mean@1"]
    assert sum(one["score"] for one in samples) / 3 == pytest.approx(validated)
    results = json.loads((tmp_path / "results.json").read_text())
    accuracy = results["sources"]["letters"]["metrics"]["accuracy"]
    assert accuracy["value"] == pytest.approx(sum(one["score"] >= 0.3 for one in samples) / 3)
    assert "{value:.1%}   {low:.1%} to {high:.1%}".format(**accuracy) in capsys.readouterr().out
    comparison = Comparison.of([run.folder / "run", tmp_path])
    [evaluation] = comparison.evaluations.values()
    assert len({row.identities["hash"] for row in evaluation.rows["letters"]}) == 3
    [trained], [evaluated] = read_provenance(run.folder / "run"), read_provenance(tmp_path)
    assert set(trained.code.items()) > set(evaluated.code.items()) != set()
    assert trained.weights != evaluated.weights
    assert trained.data["validation"] == evaluated.data["validation"]
    for overrides, problem in (
        (["--out", str(tmp_path)], "holds an evaluation already"),
        (["--out", f"{run.folder}/run"], "holds a training run"),
        ([f"{ROLLOUT}.val_kwargs.n=4"], "would be the same"),
        (["data.val_files=null"], "nothing to validate on"),
        (
            [f"{MODEL}.path={run.folder}/run/global_step_2"],
            "holds no finished model.*trainer.export",
        ),
    ):
        with pytest.raises(UserError, match=problem):
            evaluate.main([*run.line, "--out", str(tmp_path / "other"), *overrides])


def test_an_interrupted_sweep_of_evaluations_goes_on(run, tmp_path, monkeypatch):
    measured = []

    def measure(config, *_):
        measured.append(config.trainer.seed)
        if len(measured) == 2:
            raise KeyboardInterrupt
        return {}

    monkeypatch.setattr("trainer.run.evaluation._measure", measure)
    line = ["-m", *run.line, f"--out={tmp_path}"]
    with pytest.raises(KeyboardInterrupt):
        evaluate.main([*line, "trainer.seed=1,2"])
    evaluate.main([*line, "trainer.seed=1,2"])
    assert measured == [1, 2, 2]
    with pytest.raises(UserError, match="holds an evaluation already"):
        evaluate.main([*line, "trainer.seed=3,4"])


def test_pass_at_k_over_parts_and_workers_with_failed_reward_calls(
    ray_cluster, tmp_path, tiny_model, monkeypatch
):
    monkeypatch.setattr("trainer.run.evaluation.SAMPLES_PER_WORKER", 8)
    line = [
        *letter_task(tmp_path, tiny_model(), FAILING_REWARD),
        f"{ROLLOUT}.val_kwargs={{n:8,temperature:1}}",
        "reward.failure_score=9",
    ]
    evaluate.main([*line, RAY, "trainer.n_gpus_per_node=2", f"--out={tmp_path}/out"])
    samples = read_lines(tmp_path / "out" / "samples.jsonl")
    places = [(one["place"][-1], one["sample"]) for one in samples]
    assert places == [(row, n) for row in "123" for n in range(8)]
    kinds = [sum(map(ord, one["output"])) % 7 for one in samples]
    assert [one["right"] for one in samples] == [kind in (1, 2) for kind in kinds]
    results = json.loads((tmp_path / "out" / "results.json").read_text())["sources"]["letters"]
    assert [*results["metrics"]] == ["accuracy", "pass@2", "pass@4", "pass@8"]
    assert results["failed_samples"] == kinds.count(0)
    solved = [any(one["right"] for one in samples[start : start + 8]) for start in (0, 8, 16)]
    assert results["metrics"]["pass@8"]["value"] == pytest.approx(sum(solved) / 3)
    assert 0 in kinds


@pytest.mark.slow
@pytest.mark.parametrize("engine", ["hf", pytest.param("vllm", marks=needs_vllm)])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_an_evaluation_with_an_adapter_on_each_engine(
    ray_cluster, tmp_path, tiny_model, engine, family
):
    model = tiny_model(family)
    adapter = write_adapter(tmp_path / "adapter", model, target_modules=["q_proj", "v_proj"])
    line = [
        *letter_task(tmp_path, model),
        f"{MODEL}.lora_adapter_path={adapter}",
        f"{ROLLOUT}.name={engine}",
    ]
    if engine == "vllm":
        line += [RAY, "trainer.n_gpus_per_node=2", f"{ROLLOUT}.tensor_model_parallel_size=2"]
    # On a CPU, vLLM has experts only in bf16, whose rounding can change a token and all after it.
    needs_bf16 = (family, engine) == ("qwen3_moe", "vllm")
    if needs_bf16:
        line.append("trainer.precision=bf16")
    evaluate.main([*line, f"--out={tmp_path}/out"])
    compared = slice(2 if needs_bf16 else None)
    found = [
        sample["output"][compared] for sample in read_lines(tmp_path / "out" / "samples.jsonl")
    ]
    adapted = stock_adapted(stock_model(model), adapter)
    assert found == [reply[compared] for reply in stock_replies(adapted, model)]
    assert found != [reply[compared] for reply in stock_replies(stock_model(model), model)]
