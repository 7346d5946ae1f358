"""Whole runs with a judge: a stand-in on loopback that has faults, and a real vLLM server."""

import json
import time

import pytest

from config.errors import StopError, UserError
from tests.support.judge import judge_server
from tests.support.launches import (
    ROLLOUT,
    assert_reward_rises,
    letter_task,
    needs_vllm,
    read_lines,
    read_metrics,
    series,
    train,
    verl_row,
    write_parquet,
)
from tests.support.models import write_chat_model
from tests.support.servers import VllmServer
from tests.support.tasks import COLOCATED, SEPARATE, uneven_task, waiting_agent
from trainer import doctor, evaluate, report

KEY = "key-of-the-test-8d1c"
RANK, RUBRIC = "reward.judge.mode=rank", "reward.judge.rubric=['It has only letters.']"

TOOL_THAT_AWAITS_A_FILE = """
import asyncio, os

async def wait(seconds: float):
    for _ in range(int(200 * seconds)):
        if os.path.exists("{file}"):
            return "after a verdict"
        await asyncio.sleep(0.1)
    return "!"
"""


def letters_in(text):
    return min(6, sum(one.isascii() and one.isalpha() for one in text))


def by_letters(asked):
    return asked.filled(*(asked.top * letters_in(str(one)) // 6 for one in asked.responses))


def judged(task, server):
    return [*(one for one in task if "custom_reward" not in one), f"reward.judge.url={server.url}"]


def going_down_after_a_step(server, folder):
    metrics = folder / "run" / "metrics.jsonl"
    server.fault = lambda _: 503 if metrics.exists() and "critic/" in metrics.read_text() else None


def test_a_ranking_judge_outlasts_an_outage_and_is_in_the_report(
    tmp_path, tiny_model, monkeypatch, messages
):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with judge_server(judge=by_letters, key=KEY) as server:
        line = [*judged(letter_task(tmp_path, tiny_model()), server), RANK, f"{ROLLOUT}.n=4"]
        line += ["reward.judge.api_key_env=JUDGE_KEY", "trainer.total_training_steps=2"]
        line += ["data.train_batch_size=3", f"{ROLLOUT}.val_kwargs.n=2"]
        going_down_after_a_step(server, tmp_path)
        with pytest.raises(StopError, match=r"(?s)has been failing.*The model of step 1 is in"):
            train(*line, "reward.judge.requests.outage_timeout_s=0")
        server.fault = lambda _: None
        train(*line)
    metrics = read_metrics(tmp_path)
    assert series(metrics, "judge/calls") == [3, 3] and not any(series(metrics, "reward/failures"))
    assert series(metrics, "reward/judge/mean") == series(metrics, "critic/score/mean")
    held_out = [one for one in server.asked if "Write" in str(one.case.get("task"))]
    assert {len(one.responses) for one in held_out} == {1}
    report.main([str(tmp_path / "run")])
    page = (tmp_path / "run" / "report.html").read_text()
    tokens = sum(series(metrics, "judge/prompt_tokens"))
    assert f"the judge read {tokens:,} tokens and wrote 42" in page
    assert '"judge_reason": "A \\"reason\\"."' in page
    files = [file for file in (tmp_path / "run").rglob("*") if file.is_file()]
    assert KEY not in messages.text and not any(KEY.encode() in one.read_bytes() for one in files)


MODES = {
    "sync": [RANK],
    "partial": [RANK, f"{ROLLOUT}.partial.enable=true"],
    "filter": [RANK, *COLOCATED, "algorithm.filter_groups.enable=true"],
    "dropping": [
        RANK,
        *COLOCATED,
        "trainer.v1.sampler={max_off_policy_strategy:drop,max_off_policy_threshold:2}",
    ],
    "budget": [RUBRIC, "algorithm.rollout_budget.enable=true", f"{ROLLOUT}.n=8"],
    "remax": [RUBRIC, "algorithm.adv_estimator=remax"],
    "separate": [RANK, *SEPARATE],
}


@pytest.mark.slow
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_resumes_and_gives_each_episode_its_own_grade(
    tmp_path, tiny_model, request, mode
):
    if mode == "separate":
        request.getfixturevalue("ray_cluster")
    with judge_server(judge=by_letters) as server:
        line = [*judged(uneven_task(tmp_path, tiny_model()), server), *MODES[mode]]
        line += ["trainer.total_training_steps=5", f"trainer.rollout_data_dir={tmp_path}/dumps"]
        going_down_after_a_step(server, tmp_path)
        with pytest.raises(StopError, match="The model of step"):
            train(*line, "reward.judge.requests.outage_timeout_s=0")
        server.fault = lambda _: time.sleep(0.02)
        train(*line)
    top = 100 if RANK in line else 10
    for step in range(1, 6):
        rows = read_lines(tmp_path / "dumps" / f"{step}.jsonl")
        expected = [top * letters_in(row["output"]) // 6 / top for row in rows]
        assert [row["score"] for row in rows] == pytest.approx(expected)
        if RANK in line:
            assert sum(row["judge_cost"].get("calls", 0) for row in rows) <= 7


@pytest.mark.slow
def test_a_policy_learns_from_ranks(tmp_path, tiny_model):
    with judge_server(judge=by_letters) as server:
        train(*judged(letter_task(tmp_path, tiny_model()), server), RANK)
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert len(series(metrics, "val-core/letters/reward/mean@1")) == 2


@pytest.mark.slow
def test_an_agents_transcript_is_judged_while_other_episodes_run(tmp_path):
    policy, flag = write_chat_model(tmp_path / "policy"), tmp_path / "judged"
    (policy / "generation_config.json").write_text(f'{{"eos_token_id": {list(range(258, 320))}}}')
    with judge_server(judge=lambda asked: asked.filled(*[50] * len(asked.responses))) as server:
        server.fault = lambda asked: flag.touch() if len(asked.responses) > 2 else None
        line = [*judged(letter_task(tmp_path, policy), server), *waiting_agent(tmp_path), RANK]
        (tmp_path / "tools.py").write_text(TOOL_THAT_AWAITS_A_FILE.format(file=flag))
        line += ["data.shuffle=false", "trainer.total_training_steps=1", "data.val_files=[]"]
        line += ["data.max_prompt_length=400", "data.max_response_length=100"]
        train(*line, "reward.agent_weight=3", "reward.judge.weight=2")
    [metrics] = read_metrics(tmp_path).values()
    assert metrics["reward/judge/mean"] == 0.5
    assert metrics["critic/score/mean"] == pytest.approx(3 * metrics["reward/agent/mean"] + 1)
    sources = [
        [turn["from"] for turn in response]
        for asked in server.asked
        for response in asked.responses
        if isinstance(response, list)
    ]
    assert ["model", "user", "model"] in sources
    # One group's tool goes on only once another group has reached the judge.
    assert any("after a verdict" in asked.text for asked in server.asked)


@pytest.mark.slow
def test_evaluate_counts_by_the_judge_or_by_the_rule_beside_it(tmp_path, tiny_model):
    def accuracy(name, *overrides):
        evaluate.main([*line, *overrides, "--out", str(tmp_path / name)])
        results = json.loads((tmp_path / name / "results.json").read_text())
        return results["sources"]["default"]["metrics"]["accuracy"]["value"]

    with judge_server(judge=lambda asked: asked.filled(asked.top)) as server:
        line = [*judged(letter_task(tmp_path, tiny_model()), server), "reward.judge.weight=0.1"]
        rows = [verl_row("Say", "12345678", "default")]
        line += [
            f"data.{split}_files={write_parquet(tmp_path / 'rows.parquet', rows)}"
            for split in ("train", "val")
        ]
        line += [
            "data.train_batch_size=1",
            f"{ROLLOUT}.val_kwargs={{do_sample:true,temperature:1}}",
        ]
        assert (accuracy("reference"), accuracy("rank", RANK)) == (1, 1)
        assert accuracy("both", "reward.rule_weight=1") == 0
    [sample] = read_lines(tmp_path / "both" / "samples.jsonl")
    assert (sample["score"], sample["rule"], sample["judge"]) == (0.1, 0, 1)


@pytest.mark.slow
def test_each_environment_has_its_own_judge_or_none(tmp_path, tiny_model, monkeypatch, capsys):
    monkeypatch.setenv("JUDGE_KEY", KEY)
    with judge_server(judge=by_letters, key=KEY) as ranking, judge_server() as grading:
        line = [*judged(letter_task(tmp_path, tiny_model()), ranking), *COLOCATED]
        line += ["reward.judge.api_key_env=JUDGE_KEY", "data.train_batch_size=6"]
        line += ["trainer.total_training_steps=2", f"environments.ranked.{RANK}"]
        line += [f"environments.ranked.{ROLLOUT}.n=3", f"environments.graded.{RUBRIC}"]
        line += [f"environments.graded.reward.judge.url={grading.url}"]
        line += ["environments.plain.reward.judge.url=null"]
        line += [f"environments.plain.custom_reward_function.path={tmp_path}/reward.py"]
        doctor.main(line)
        assert capsys.readouterr().out.count("Its rewards: score") == 3
        train(*line)
    step = read_metrics(tmp_path)[2]
    assert max(len(asked.responses) for asked in ranking.asked) == 3
    assert step["source/ranked/judge/calls"] == 2 and "source/plain/judge/mean" not in step
    assert step["judge/calls"] == 2 + step["source/graded/judge/calls"]


@pytest.mark.slow
def test_the_doctor_tries_the_judge(tmp_path, tiny_model, capsys):
    def shown(*overrides, fails=False):
        if fails:
            with pytest.raises(UserError, match="1 check"):
                doctor.main([*line, *overrides])
        else:
            doctor.main([*line, *overrides])
        return capsys.readouterr().out

    with judge_server() as server:
        line = judged(letter_task(tmp_path, tiny_model()), server)
        assert "warn  judge" not in (text := shown()) and "the-judge at" in text
        doctor.main(["--rehearse", *line, RANK])
        assert "has no criterion" in shown("reward.judge.rubric_key=none_such", fails=True)
        server.fault = lambda asked: asked.filled(1)
        assert "only asks for a good grade" in shown()
        server.fault = lambda asked: 400 if len(asked.text) > 600 else None
        assert "would count as a loss" in shown("data.max_response_length=400")
        server.fault = lambda _: "Hm."
        assert "gets no verdict" in shown(fails=True)
        server.key = KEY
        assert "reward.judge.api_key_env" in shown(fails=True)
    assert "has not answered within 5 s" in shown(fails=True)


@pytest.mark.slow
@needs_vllm
def test_vllm_follows_the_schema_and_refuses_what_overflows(tmp_path, tiny_model):
    """A random model cannot end its reasons, so only the last attempt, without them, is read."""
    judge = write_chat_model(tmp_path / "judge")
    settings = json.loads((judge / "config.json").read_text())
    (judge / "config.json").write_text(json.dumps(settings | {"max_position_embeddings": 2048}))
    options = [
        "--max-model-len=1600",
        '--structured-outputs-config={"backend":"xgrammar","disable_any_whitespace":true}',
    ]
    with VllmServer(judge, tmp_path / "vllm.log", *options) as server:
        line = [*judged(letter_task(tmp_path, tiny_model()), server.wait()), f"{ROLLOUT}.n=2"]
        line += ["data.train_batch_size=1", "trainer.total_training_steps=1", "data.val_files=[]"]
        line += ["reward.judge.max_tokens=48"]
        train(*line)
        [short] = read_metrics(tmp_path).values()
        (tmp_path / "long").mkdir()
        train(
            *line,
            "data.max_response_length=480",
            f"{ROLLOUT}.ignore_eos=true",
            f"trainer.default_local_dir={tmp_path}/long/run",
        )
        [long] = read_metrics(tmp_path / "long").values()
    assert short["reward/failures"] == 0 and short["judge/prompt_tokens"] > 1000
    assert long["reward/policy_failures"] == 2
