"""What whole runs keep of their episodes, and what `tandem.episodes` makes of that."""

import json
import math
import signal
import subprocess

import numpy as np
import pytest
import torch
from transformers import AutoTokenizer

import tandem
from tests.support.judge import judge_server
from tests.support.launches import (
    ROLLOUT,
    command,
    letter_task,
    read_metrics,
    train,
    wait_until,
)
from tests.support.models import stock_model, write_chat_model
from tests.support.tasks import COLOCATED, SEPARATE, uneven_task
from trainer import evaluate
from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.storage.group_log import GroupLog

FILTER = "algorithm.filter_groups={enable:true,metric:score,max_num_gen_batches:0}"
RARELY = "def compute_score(solution_str):\n    return float(sum(map(ord, solution_str)) % 5 == 0)"
AGENT = """
from rollout.chat.tool_calls import ToolCall

TOOLS = [{"type": "function", "function": {"name": "add", "parameters": {"type": "object"}}}]

async def run(row, talk):
    asked = [{"role": "system", "content": "Be brief."}, *row["messages"]]
    await talk.generate(asked, tools=TOOLS, max_tokens=4)
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": {"a": 1}}}
    asked += [
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "content": await talk.call_tool(ToolCall("add", {"a": 1}))},
    ]
    return len((await talk.generate(asked, tools=TOOLS)).text) / 10
"""


def assert_log_and_sample_agree_with_metrics(folder, steps):
    metrics, stored = read_metrics(folder), StoredEpisodes(folder / "run")
    groups = GroupLog(folder / "run").table("train").to_pylist()
    assert stored.steps() == sorted({group["step"] for group in groups}) == list(steps)
    for step in steps:
        trained = [one for one in groups if one["step"] == step and not one["dropped"]]
        scores = [score for group in trained for score in group["scores"]]
        assert np.mean(scores) == pytest.approx(metrics[step]["critic/score/mean"], abs=1e-6)
        episodes = stored.read(step)
        assert [one["reward"] for one in episodes] == pytest.approx(scores)
        assert [one["tokens"] for one in episodes] == [n for g in trained for n in g["lengths"]]
        for one in episodes:
            weighted = sum(term["score"] * term["weight"] for term in one["terms"])
            assert weighted == pytest.approx(one["reward"])
            assert "other" not in [term["name"] for term in one["terms"]]
    return groups


def test_a_filtered_run_logs_every_group_and_its_tokens_are_the_models(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model(), RARELY), FILTER, f"{ROLLOUT}.n=3"]
    train(*line, "trainer.total_training_steps=2", "reward.length_penalty=0.01")
    groups = assert_log_and_sample_agree_with_metrics(tmp_path, [1, 2])
    metrics = read_metrics(tmp_path)
    assert 3 * len(groups) == metrics[1]["reward/episodes"] + metrics[2]["reward/episodes"]
    assert "filter" in {group["dropped"] for group in groups}
    stored = StoredEpisodes(tmp_path / "run")
    rows = [[one["row"] for one in stored.read(step, "validation")] for step in (0, 2)]
    assert rows == [[0, 1, 2]] * 2

    tokenizer, model = AutoTokenizer.from_pretrained(tiny_model()), stock_model(tiny_model())
    segments = [one["segments"][0] for one in stored.read(1)]
    in_ascii = [segment for segment in segments if len(segment["pieces"][0].encode()) == 1]
    assert in_ascii
    for segment in in_ascii:
        *context, first = tokenizer.encode(
            segment["context"] + segment["pieces"][0], add_special_tokens=False
        )
        with torch.no_grad():
            log_probs = model(torch.tensor([context])).logits[0, -1].log_softmax(-1)
        assert segment["log_probs"][0] == pytest.approx(log_probs[first].item(), abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("mode", ["sync", "partial", "colocated", "separate"])
def test_a_mix_with_a_judge_is_recorded_through_a_rewind_and_a_fork(
    tmp_path, tiny_model, request, mode
):
    modes = {"partial": [f"{ROLLOUT}.partial.enable=true"], "colocated": COLOCATED}
    if mode == "separate":
        request.getfixturevalue("ray_cluster")
    line = [*uneven_task(tmp_path, tiny_model()), *(modes | {"separate": SEPARATE}).get(mode, [])]
    with judge_server(judge=lambda asked: asked.filled(asked.top // 2)) as server:
        line += [
            "environments.plain.weight=1",
            f"environments.judged.reward.judge={{url:'{server.url}',weight:2,rubric:[Good.]}}",
            "trainer={total_training_steps:4,save_freq:2,test_freq:2}",
            f"trainer.rollout_data_dir={tmp_path}/dumps",
        ]
        train(*line)
        checkpoint = f"trainer.resume_from_path={tmp_path}/run/global_step_2"
        train(*line, checkpoint, "trainer.resume_mode=resume_path")
        train(*line, checkpoint, f"trainer.default_local_dir={tmp_path}/fork/run")
    groups = assert_log_and_sample_agree_with_metrics(tmp_path, range(1, 5))
    assert_log_and_sample_agree_with_metrics(tmp_path / "fork", [3, 4])
    assert {*GroupLog(tmp_path / "run/attempt_1").table()["step"].to_pylist()} == {3, 4}
    prompts = GroupLog(tmp_path / "run").prompts(group["prompt_id"] for group in groups)
    assert all(prompts[one["prompt_id"]].rstrip("!") == f"Say {one['row']}" for one in groups)
    fork = StoredEpisodes(tmp_path / "fork/run")
    assert [*fork.whole_steps("train")] == [4, 3] and fork.read(4) == fork.read(4, with_dumps=True)
    for one in fork.read(4, "validation"):
        expected = {"judge": 2, "rule": 1} if one["environment"] == "judged" else {"rule": 1}
        assert {term["name"]: term["weight"] for term in one["terms"]} == expected


@pytest.mark.slow
def test_a_killed_run_logs_each_step_once(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), "trainer={save_freq:5,test_freq:4}"]
    with subprocess.Popen(command("main_ppo", *line)) as driver:
        wait_until((tmp_path / "run/samples/step_8.json.gz").exists)
        driver.send_signal(signal.SIGKILL)
    train(*line)
    assert len(assert_log_and_sample_agree_with_metrics(tmp_path, range(1, 17))) == 16 * 7
    validated = GroupLog(tmp_path / "run").table("validation")["step"].to_pylist()
    assert validated == np.repeat([0, 4, 8, 12, 16], 3).tolist()


@pytest.mark.slow
def test_an_agents_episodes_are_a_table_and_sft_and_dpo_learn_from_them(tmp_path):
    model = write_chat_model(tmp_path / "policy")
    (model / "generation_config.json").write_text(json.dumps({"eos_token_id": [*range(258, 320)]}))
    architecture = json.loads((model / "config.json").read_text())
    (model / "config.json").write_text(json.dumps(architecture | {"max_position_embeddings": 1024}))
    (tmp_path / "agent.py").write_text(AGENT)
    (tmp_path / "tools.py").write_text("def add(a: int):\n    return a + 1\n")
    line = [one for one in letter_task(tmp_path, model) if "custom_reward" not in one]
    line += [
        f"{ROLLOUT}={{n:4,agent:{{path:{tmp_path}/agent.py}}}}",
        f"{ROLLOUT}.multi_turn={{function_tool_path:'{tmp_path}/tools.py',format:hermes}}",
        "data={max_prompt_length:400,max_response_length:600}",
        "trainer={total_training_steps:2,sampled_groups:2}",
    ]
    train(*line, f"trainer.rollout_data_dir={tmp_path}/dumps")
    evaluate.main([*line, f"--out={tmp_path}/evaluation"])
    assert len(tandem.episodes(tmp_path / "evaluation")) == 3
    frame = tandem.episodes(tmp_path / "run").to_pandas()
    assert len(frame) == 2 * 7 * 4, "the dumps have all"
    first = frame.iloc[0]
    assert (len(first.exchanges), len(first.branches), len(first.segments)) == (2, 1, 2)
    tokenizer = AutoTokenizer.from_pretrained(model)
    last = first.segments[-1]
    seen = last["context"] + "".join(last["pieces"][: list(last["trained"]).index(1)])
    stored = StoredEpisodes(tmp_path / "run").read(1, with_dumps=True)[0]
    options = {"tools": stored["tools"], "add_generation_prompt": True, "tokenize": False}
    assert seen == tokenizer.apply_chat_template(stored["messages"][:-1], **options)
    groups = tandem.episodes(tmp_path / "run", "groups", steps=2).to_pandas()
    assert groups.mean_score.mean() == pytest.approx(frame[frame.step == 2].reward.mean())
    assert groups.prompt.str.startswith("Say").all()

    def settings(name):
        return [
            f"model.path={model}",
            "data={train_batch_size:4,max_length:512}",
            "optim.lr=1e-3",
            "trainer={device:cpu,launcher:local,precision:fp32,total_epochs:4}",
            f"trainer.default_local_dir={tmp_path}/{name}",
        ]

    rows = tandem.episodes(tmp_path / "run", "sft", min_reward=0.3).to_pandas()
    tuned = tandem.sft(settings("sft"), train_data=rows, val_data=rows).metrics
    assert tuned[-1]["val/loss"] < tuned[0]["val/loss"]
    pairs = tandem.episodes(tmp_path / "run", "preferences")
    preferred = tandem.dpo(settings("dpo"), train_data=pairs, val_data=pairs).metrics
    assert preferred[0]["val/loss"] == pytest.approx(math.log(2), abs=1e-3)
    assert preferred[-1]["val/accuracy"] > 0.8
