"""Runs of several environments, as users start them."""

import json
import shutil
from collections import Counter

import pytest

import tandem
from config.errors import UserError
from tests.support.launches import (
    GAP,
    RAY,
    ROLLOUT,
    letter_task,
    needs_vllm,
    read_lines,
    read_metrics,
    series,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import write_chat_model, write_classifier
from trainer import doctor, evaluate, report
from trainer.storage.sample_files import read_sample

slow = pytest.mark.slow
AGENT = """
import os, time

def run(row, conversation):
    with open(os.path.join(row["extra_info"]["folder"], "log"), "a", buffering=1) as log:
        print("+", file=log)
        first = conversation.generate(max_tokens=3)
        conversation.add("user", "again")
        second = conversation.generate(max_tokens=3)
        print("-", file=log)
    return {"score": 10 + len(set(first.text + second.text)), "turns": 2}
"""
DIGITS = """
def digits(completions, **_):
    return [-1 - sum(map(ord, reply[-1]["content"])) % 7 for reply in completions]
"""
SAMPLER = """
class EveryOther:
    def __init__(self, rows):
        self.row = 0

    def choose(self, count):
        self.row += 2 * count
        return list(range(self.row - 2 * count, self.row, 2))
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_chat_model(tmp_path_factory.mktemp("chat"))


def own(name, *overrides):
    return [f"environments.{name}.{override}" for override in overrides]


def three_environments(folder, model):
    """The run's own task, an agent, and a function with other sampling. A fourth only validates."""
    (folder / "agent.py").write_text(AGENT)
    (folder / "digits.py").write_text(DIGITS)
    rows = [verl_row(f"Play {n}", folder=str(folder)) for n in range(5)]
    counts = [{"question": [{"role": "user", "content": f"Count {n}"}]} for n in range(10)]
    return [
        *letter_task(folder, model),
        *own("letters", "weight=2"),
        *own(
            "agent",
            f"data.train_files={write_parquet(folder / 'agent.parquet', rows)}",
            "data.max_response_length=64",
            "custom_reward_function.path=null",
            f"{ROLLOUT}={{n:3,max_concurrent_episodes:2,agent:{{path:{folder}/agent.py}}}}",
        ),
        *own(
            "digits",
            f"data.train_files={write_parquet(folder / 'digits.parquet', counts)}",
            "data={prompt_key:question,val_fraction:0.2,system_prompt:Hi,max_prompt_length:64}",
            f"reward.functions=[{folder}/digits.py:digits]",
            f"{ROLLOUT}={{n:2,temperature:0.5,top_k:5}}",
        ),
        *own(
            "wide",
            f"data.val_files={folder}/val.parquet",
            f"{ROLLOUT}.val_kwargs={{n:4,temperature:1}}",
        ),
        "data.train_batch_size=4",
        f"{ROLLOUT}.n=4",
        f"trainer={{total_training_steps:3,test_freq:3,rollout_data_dir:{folder}/dump}}",
    ]


def rows_trained(folder, name):
    """An environment's rows, in the order of their groups."""
    episodes = [one for file in folder.glob("dump/*.jsonl") for one in read_lines(file)]
    groups = {one["group"]: one["row"] for one in episodes if one["environment"] == name}
    return [row for _, row in sorted(groups.items())]


def test_each_has_its_own_rows_agent_rewards_and_sampling_and_resumes_exactly(tmp_path, model):
    (whole := tmp_path / "whole").mkdir()
    train(*three_environments(whole, model), "trainer.best_metric=val-core/mean")
    metrics = read_metrics(whole)
    for name, share in {"letters": 0.5, "agent": 0.25, "digits": 0.25}.items():
        assert series(metrics, f"source/{name}/share") == [share] * 3
    assert max(series(metrics, GAP)) < 1e-4, "each row is scored at its own temperature"
    assert series(metrics, "reward/episodes") == [13] * 3
    last = metrics[3]
    assert last["source/digits/score/mean"] < 0 <= last["source/letters/score/mean"] <= 1
    assert last["source/agent/score/mean"] > 10 and last["source/agent/turns/mean"] == 2
    cores = [last[f"val-core/{name}"] for name in ("letters/acc/mean@1", "wide/acc/mean@4")]
    [digits] = [last[name] for name in last if name.startswith("val-core/digits/")]
    assert last["val-core/mean"] == pytest.approx((sum(cores) + digits) / 3)
    assert (whole / "run/best_step_3").is_dir()

    episodes = read_lines(whole / "dump/3.jsonl")
    assert Counter(one["environment"] for one in episodes) == {
        "letters": 8,
        "agent": 3,
        "digits": 2,
    }
    assert all(("Hi" in one["input"]) == (one["environment"] == "digits") for one in episodes)
    marks = (whole / "log").read_text().split()
    assert max(2 * marks[:end].count("+") - end for end in range(len(marks))) == 2
    report.main([str(whole / "run")])

    line = three_environments(tmp_path, model)
    train(*line, "trainer.total_training_steps=1")
    train(*line)
    assert read_metrics(tmp_path)[3]["actor/grad_norm"] == pytest.approx(last["actor/grad_norm"])
    assert rows_trained(tmp_path, "digits") == rows_trained(whole, "digits")


@slow
@pytest.mark.parametrize(
    "settings",
    [
        ["trainer.v1.trainer_mode=colocate_async"],
        ["algorithm.adv_estimator=gae", "trainer.save_episodes=[2]"],
        ["algorithm.adv_estimator=remax"],
        ["algorithm.rollout_budget.enable=true", "trainer.v1.trainer_mode=colocate_async"],
        ["actor_rollout_ref.actor.policy_loss.loss_mode=sdpo"],
        [
            RAY,
            "trainer.n_gpus_per_node=2",
            "actor_rollout_ref.actor.ulysses_sequence_parallel_size=2",
        ],
        [RAY, "trainer.v1.trainer_mode=separate_async", "trainer.n_gpus_per_node=1"],
        pytest.param([RAY, f"{ROLLOUT}.name=vllm"], marks=needs_vllm),
    ],
)
def test_shares_hold_with_other_features_and_over_a_resume(tmp_path, model, settings):
    line = [*three_environments(tmp_path, model), *settings]
    train(*line, "trainer.total_training_steps=2")
    train(*line, "trainer.total_training_steps=4")
    metrics = read_metrics(tmp_path)
    assert series(metrics, "source/agent/share") == series(metrics, "source/digits/share")
    assert series(metrics, "source/letters/share") == [0.5] * 4
    assert metrics[1].get(GAP, 0) < 1e-3
    if "trainer.save_episodes=[2]" in settings:
        replay = (
            f"replay_episodes:{tmp_path}/run/episodes/step_2.npz,default_local_dir:{tmp_path}/r"
        )
        train(*line, f"trainer={{{replay}}}")


def test_a_run_of_one_gains_an_environment_loses_it_and_gets_it_back(tmp_path, model, messages):
    line = [*letter_task(tmp_path, model), "data={train_batch_size:2,shuffle:false,val_files:[]}"]
    line += [f"{ROLLOUT}.n=2", f"trainer.rollout_data_dir={tmp_path}/dump"]
    train(*line, "trainer.total_training_steps=1")
    (tmp_path / "dump/1.jsonl").unlink()
    first, second = own("old", "weight=1"), own("new", f"data.train_files={tmp_path}/val.parquet")
    for steps, environments in ((2, first + second), (3, first), (4, second + first)):
        train(*line, *environments, f"trainer.total_training_steps={steps}")
    assert (rows_trained(tmp_path, "old"), rows_trained(tmp_path, "new")) == ([2, 3, 4, 5], [0, 1])
    assert messages.text.count("It is new") == 1
    train(*line, *first, *second, "trainer={total_training_steps:5,save_freq:1}")
    shutil.rmtree(tmp_path / "run/global_step_5/actor/huggingface")
    with pytest.raises(UserError, match="the run has 1 steps, and it is at step 5"):
        train(*line, *second, "trainer.total_epochs=1")


def short_run(folder, model):
    """Return a run of small steps, which does not validate before it trains."""
    return [
        *letter_task(folder, model),
        "data={train_batch_size:2,max_response_length:2,val_files:[]}",
        f"{ROLLOUT}.n=2",
        "trainer.val_before_train=false",
    ]


def test_an_epoch_does_not_count_the_rows_of_an_environment_that_only_validates(tmp_path, model):
    file = write_parquet(tmp_path / "four.parquet", [verl_row(f"Say {n}") for n in range(4)])
    train(
        *short_run(tmp_path, model),
        *own("trained", f"data.train_files={file}"),
        *own("watched", "weight=0", f"data={{train_files:{file},val_fraction:0.25}}"),
        "trainer={total_epochs:1,total_training_steps:null}",
    )
    assert series(read_metrics(tmp_path), "source/trained/share") == [1, 1]


def test_a_renamed_environments_sampler_goes_on(tmp_path, model):
    (tmp_path / "sampler.py").write_text(SAMPLER)
    line = [*short_run(tmp_path, model), f"trainer.rollout_data_dir={tmp_path}/dump"]
    sampler = f"data.sampler={{class_path:{tmp_path}/sampler.py,class_name:EveryOther}}"
    train(*line, *own("old", sampler), "trainer.total_training_steps=1")
    train(*line, *own("new", sampler), "trainer.total_training_steps=2")
    assert (rows_trained(tmp_path, "old"), rows_trained(tmp_path, "new")) == ([0, 2], [4, 6])


def test_a_users_field_may_be_named_as_the_judges_cost(tmp_path, model):
    (file := tmp_path / "cost.py").write_text(
        "def compute_score(solution_str): return {'score': len(solution_str), 'judge_cost': 0.25}"
    )
    line = [*short_run(tmp_path, model), f"custom_reward_function.path={file}"]
    train(*line, f"data.val_files={tmp_path}/val.parquet", "trainer.total_training_steps=1")
    metrics = read_metrics(tmp_path)[1]
    assert metrics["reward/judge_cost/mean"] == 0.25
    assert not [name for name in metrics if "judge/" in name]
    assert {one["judge_cost"] for one in read_sample(tmp_path / "run", 1, "train")} == {0.25}


def test_agent_name_chooses_a_rows_environment(tmp_path, model):
    rows = [verl_row(f"Say {n}") | {"agent_name": "ab"[n % 2]} for n in range(6)]
    line = [
        *letter_task(tmp_path, model),
        *own("a", "weight=1"),
        *own("b", "weight=1"),
        "data={train_batch_size:6,shuffle:false,val_files:[]}",
        f"{ROLLOUT}.n=2",
        f"trainer={{total_training_steps:1,rollout_data_dir:{tmp_path}/dump}}",
    ]
    for extra, message in (
        ({"agent_name": None}, "row 7, column agent_name: the row names no environment"),
        ({"agent_name": "c"}, "asks for the agent 'c'"),
    ):
        write_parquet(tmp_path / "train.parquet", [*rows, verl_row("Say") | extra])
        with pytest.raises(UserError, match=message):
            train(*line)
    write_parquet(tmp_path / "train.parquet", rows)
    with pytest.raises(UserError, match="environment b, which does not read this data"):
        train(*line, *own("b", f"data.train_files={tmp_path}/val.parquet"))
    train(*line)
    played = {
        (one["environment"], one["place"][-1]) for one in read_lines(tmp_path / "dump/1.jsonl")
    }
    assert played == {*zip("ababab", "123456", strict=True)}


@slow
def test_the_doctor_plays_each_and_rehearses_all(tmp_path, model, capsys):
    line = three_environments(tmp_path, model)
    doctor.main([*line, "--json"])
    findings = json.loads(capsys.readouterr().out)["findings"]
    *episodes, times = [one["text"] for one in findings if one["check"] == "episode"]
    assert [text.partition(":")[0][13:] for text in episodes] == [
        "letters",
        "agent",
        "digits",
        "wide",
    ]
    assert all("the real model" in text and "Its rewards: score" in text for text in episodes)
    assert "letters has 50% of the prompts" in times and "wide" not in times
    doctor.main([*line, "--only", "data"])
    assert "environments.digits: train: 8 rows read" in capsys.readouterr().out
    doctor.main([*line, "--gpu-memory", "24"])
    doctor.main([*line, "--rehearse"])
    assert "went through training, validation, save, resume" in capsys.readouterr().out


@slow
def test_environments_have_reward_models_of_their_own_also_in_an_evaluation(tmp_path, model):
    rows = [verl_row(f"Say {n}") | {"reward_model": {"style": "model"}} for n in range(4)]
    file = write_parquet(tmp_path / "chat.parquet", rows)
    line = [one for one in letter_task(tmp_path, model) if "custom_reward" not in one]
    line += [f"data={{train_files:{file},val_files:{file},train_batch_size:3}}"]
    first, second = (write_classifier(tmp_path / str(n), num_hidden_layers=n) for n in (1, 2))
    for name, path in (("a", first), ("b", second), ("c", first)):
        line += own(name, f"reward.reward_model={{enable:true,model_path:{path}}}")
    train(*line, "trainer.total_training_steps=1")
    a, b, c = (read_metrics(tmp_path)[0][f"val-core/{name}/reward/mean@1"] for name in "abc")
    assert a == pytest.approx(c) and a != pytest.approx(b)
    evaluate.main([*line, f"--out={tmp_path}/out"])
    samples = read_lines(tmp_path / "out/samples.jsonl")
    scores = [one["score"] for one in samples if one["environment"] == "b"]
    assert sum(scores) / 4 == pytest.approx(b, abs=1e-5)
    doctor.main([*line, "--rehearse"])


@slow
def test_python_takes_a_list_of_environments(tmp_path, model):
    def rows(word):
        return [{"prompt": f"{word} {n}", "answer": "1"} for n in range(4)]

    def play(row, conversation):
        return len(conversation.generate().text) + 100

    environments = [
        tandem.Environment(
            "short",
            train_data=rows("Say"),
            val_data=rows("Tell"),
            rewards=[lambda completions, **_: [-len(text) for text in completions]],
            weight=3,
            settings=[f"+{ROLLOUT}.n=2"],
        ),
        tandem.Environment(
            "long",
            train_data=rows("Play"),
            val_data=rows("Go"),
            agent=play,
            settings={"data": {"system_prompt": "It's ${a}, b"}, f"{ROLLOUT}.val_kwargs.n": 2}
            | {f"{ROLLOUT}.val_kwargs.temperature": 1},
        ),
    ]
    settings = [one for one in letter_task(tmp_path, model) if not one.startswith(("cus", "data"))]
    settings += ["data={train_batch_size:4,max_response_length:4,max_prompt_length:64}"]
    settings += ["trainer.total_training_steps=2"]
    result = tandem.train(settings, environments=environments)
    assert result.metrics[-1]["source/short/share"] == 0.75
    assert result.metrics[-1]["source/long/score/mean"] >= 100
    assert tandem.train(settings, environments=environments).model_path == result.model_path
    found = tandem.evaluate(settings, environments=environments, out=tmp_path / "out")
    assert (list(found.metrics), found.metrics["long"]["pass@2"]) == (["short", "long"], 1)
    assert "It's ${a}, b" in found.samples()[-1]["input"]
    with pytest.raises(tandem.UserError, match="Two environments are named short"):
        tandem.train(settings, environments=environments[:1] * 2)
