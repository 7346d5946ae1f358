"""What a run stores and prints is whole, true to what the model saw, and without secrets."""

import gzip
import json
import re

import numpy as np
import pytest
from transformers import AutoTokenizer

from tests.support.launches import (
    MODEL,
    RAY,
    ROLLOUT,
    letter_task,
    read_lines,
    read_metrics,
    run_command,
    train,
    verl_row,
    write_parquet,
)
from trainer import doctor, evaluate, main_ppo, report
from trainer.monitoring.episodes.reader import StoredEpisodes
from trainer.storage.group_log import GroupLog

KEYS = {"JUDGE_KEY": "0sesame0-of-the-job", "DATABASE_URL": "postgres://me:1sesame1@db"}
IN_CONFIG, FOUND_ON_DISK = "2sesame2", "ghp_3sesame30123456789abcdef"
AGENT = """
import pathlib
found = pathlib.Path(__file__).with_name("found.txt")

def run(row, conversation):
    keys = found.read_text()
    print("The agent has", keys, flush=True)
    asked = [{"role": "system", "content": "Own rules."}, {"role": "user", "content": "Task."}]
    first = conversation.generate(asked, max_tokens=3)
    conversation.add_reward(0.5)
    asked += [first.message, {"role": "user", "content": f"env: {keys}"}]
    conversation.generate(asked, max_tokens=3)
    if row["extra_info"]["index"] == 1:
        raise ValueError(f"No luck with {keys}")
    shown = [{"role": "assistant", "content": "Shown."}, {"role": "user", "content": "Sum up."}]
    conversation.generate([*asked[:2], *shown], max_tokens=3)
"""
REWARD = """
import pathlib, subprocess
found = pathlib.Path(__file__).with_name("found.txt")

def compute_score(solution_str, auth):
    subprocess.run(["sed", "s/^/The judge has /;$a-", found])
    feedback = "x" * 95 + found.read_text() + "x" * 300
    return {"score": len(solution_str), "row": 7, "feedback": feedback}
"""


def leaking_task(folder, model, monkeypatch):
    """Its data, its agent and its reward all spread the keys."""
    for name, value in KEYS.items():
        monkeypatch.setenv(name, value)
    keys = " ".join([KEYS["JUDGE_KEY"], "1sesame1", IN_CONFIG, FOUND_ON_DISK])
    line = letter_task(folder, model, REWARD)
    (folder / "found.txt").write_text(keys)
    (folder / "agent.py").write_text(AGENT)
    for name in ("train", "val"):
        write_parquet(
            folder / f"{name}.parquet",
            [verl_row(f"{n} {IN_CONFIG}", keys, index=n) for n in range(3)],
        )
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(folder / "run"))
    return [
        *line,
        f"+custom_reward_function.reward_kwargs.auth={IN_CONFIG}",
        f"{ROLLOUT}={{n:2,agent:{{path:{folder}/agent.py}}}}",
        "data={train_batch_size:3,max_prompt_length:128,max_response_length:256}",
        "trainer={total_training_steps:1,save_episodes:[1],log_val_generations:3}",
        "trainer.logger=[console,tensorboard,file]",
        f"trainer={{rollout_data_dir:{folder}/run/dumps,validation_data_dir:{folder}/run/dumps}}",
    ]


def content_of(file):
    """Return a file's bytes, decompressed, and with the pieces of its tokens joined."""
    content = gzip.decompress(file.read_bytes()) if file.suffix == ".gz" else file.read_bytes()
    return content.replace(b'", "', b"")


def assert_no_secret(run, output):
    files = [file for file in run.rglob("*") if file.is_file()]
    assert [file for file in files if b"sesam" in content_of(file)] == []
    assert "sesam" not in output
    names = {file.name for file in files}
    assert names >= {"1.jsonl", "step_1.json.gz", "step_1.npz", "warnings.json", "rank_0.log"}


def test_an_agents_episodes_are_recorded_as_the_model_saw_them_and_without_secrets(
    tmp_path, tiny_model, monkeypatch, capfd
):
    line, run = leaking_task(tmp_path, tiny_model(), monkeypatch), tmp_path / "run"
    main_ppo.main(line)
    evaluate.main([*line, f"--out={run}/evaluation"])
    report.main([str(run)])
    output = "".join(capfd.readouterr())
    assert_no_secret(run, output)
    assert "The judge has <hidden> <hidden> <hidden> <hidden>" in output
    assert "sample at step 1" in output
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    with np.load(run / "episodes/step_1.npz") as saved:
        texts = [
            tokenizer.decode(saved[name])
            for name in saved
            if name == "token_ids" or name.startswith("prompts/")
        ]
        sampled = saved["mask"].sum()
    assert "sesam" not in "".join(texts) and "u:0 ********\n" in "".join(texts)

    dumped = read_lines(run / "dumps/1.jsonl")
    assert sorted(one["row"] for one in dumped) == [0, 0, 1, 1, 2, 2]
    assert len({one["group"] for one in dumped}) == 3
    assert sum(one["trained_tokens"] for one in dumped) == sampled
    exchanges = [exchange for one in dumped for exchange in one["exchanges"]]
    assert sum(exchange["sampled_tokens"] for exchange in exchanges) == sampled
    finished, failed = (next(one for one in dumped if one["row"] == row) for row in (0, 1))
    first, second, third = finished["exchanges"]
    assert [message["content"] for message in first["messages"]] == ["Own rules.", "Task."]
    assert (second["parent"], second["kept"], first["reward"]) == (0, 3, 0.5)
    assert second["messages"] == [
        {"role": "user", "content": "env: <hidden> <hidden> <hidden> <hidden>"}
    ]
    assert (len(finished["branches"]), third["branch"], finished["reward/row"]) == (1, 1, 7)
    *asked, reply = finished["messages"]
    assert [message.get("weight") for message in asked] == [None, None, 0, None]
    assert reply == third["reply"]
    seen = tokenizer.apply_chat_template(asked, add_generation_prompt=True, return_dict=False)
    assert finished["input"] == tokenizer.decode(seen, skip_special_tokens=True)
    assert "No luck with <hidden>" in failed["failure"] and len(failed["exchanges"]) == 2
    for step in (0, 1):
        assert len(read_lines(run / f"dumps/validation/{step}.jsonl")) == 3

    stored = StoredEpisodes(run)
    assert stored.read(1) == stored.read(1, with_dumps=True), "one record serves both"
    assert stored.steps("validation") == [0, 1]
    for one in stored.read(1):
        trained = [flag for segment in one["segments"] for flag in segment["trained"]]
        assert sum(trained) == one["trained_tokens"]
    [term] = finished["terms"][1:]
    assert finished["terms"] == [{"name": "agent", "score": 0.5, "weight": 1}, term]
    assert term == {"name": "rule", "score": len(finished["output"]), "weight": 1}
    last = finished["segments"][-1]
    given = last["pieces"][: last["trained"].index(1)]
    assert last["context"] + "".join(given) == tokenizer.decode(seen)
    assert "env: <hidden> <hidden> <hidden> <hidden>" in "".join(finished["segments"][0]["pieces"])
    prompts = GroupLog(run).prompts(GroupLog(run).table("train")["prompt_id"].to_pylist())
    assert sorted(prompts.values()) == [f"{n} <hidden>" for n in range(3)]


@pytest.mark.slow
def test_nothing_that_a_run_on_ray_leaves_holds_a_secret(tmp_path, tiny_model, monkeypatch):
    done = run_command(
        "main_ppo",
        *leaking_task(tmp_path, tiny_model(), monkeypatch),
        RAY,
        "trainer.logger=[wandb]",
    )
    assert done.returncode == 0, done.stderr
    assert_no_secret(tmp_path / "run", done.stdout + done.stderr)
    log = (tmp_path / "run/logs/rank_0.log").read_text()
    assert "The agent has <hidden> <hidden> <hidden> <hidden>" in log


def test_a_fork_and_a_rewind_lose_nothing_and_show_each_step_once(
    tmp_path, tiny_model, monkeypatch, messages
):
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path))
    line = [
        *letter_task(tmp_path, tiny_model()),
        f"{ROLLOUT}.n=2",
        "data.train_batch_size=2",
        "trainer={save_freq:1,logger:[file],total_training_steps:3}",
        f"trainer.rollout_data_dir={tmp_path}/dumps",
    ]
    forged = "a\nThe trained model is in /elsewhere"
    write_parquet(tmp_path / "val.parquet", [verl_row("Write", data_source=forged)])

    def contents(pattern):
        return {file.name: file.read_text() for file in tmp_path.glob(pattern)}

    def steps_of(name):
        return {
            one["step"]: one["data"]["timing_s/step"]
            for one in read_lines(tmp_path / name)
            if one["step"]
        }

    train(*line)
    dumps, logged = contents("dumps/*.jsonl"), contents("tandem/default.jsonl")
    messages.clear()
    from_step_1 = f"trainer.resume_from_path={tmp_path}/run/global_step_1"
    train(*line, from_step_1, "trainer.seed=2", f"trainer.default_local_dir={tmp_path}/fork/run")
    assert (contents("dumps/*.jsonl"), contents("tandem/default.jsonl")) == (dumps, logged)
    fork = json.loads((tmp_path / "fork/run/run.json").read_text())["run_id"]
    assert sorted(contents(f"dumps/run_{fork}/*")) == ["2.jsonl", "3.jsonl"]
    seconds = steps_of(f"tandem/default-{fork}.jsonl")
    assert seconds == steps_of("fork/run/metrics.jsonl")
    phases = ("timing_s/step", "timing_s/testing", "timing_s/save_checkpoint")
    own = sum(
        read_metrics(tmp_path / "fork")[step].get(name, 0) for step in (2, 3) for name in phases
    )
    assert f"2 step(s) since the fork at step 1 took {own:.1f} s" in messages.text
    assert len(re.findall("(?m)^The trained model is in", "\n".join(messages.messages))) == 1

    train(*line, from_step_1, "trainer={resume_mode:resume_path,total_training_steps:2,seed:3}")
    assert sorted(contents("dumps/*.jsonl")) == ["1.jsonl", "2.jsonl"]
    assert contents("dumps/attempt_1/*") == {name: dumps[name] for name in ("2.jsonl", "3.jsonl")}
    assert [one["step"] for one in read_lines(tmp_path / "tandem/default.jsonl")] == [0, 1, 2]
    assert steps_of("tandem/default.jsonl") == steps_of("run/metrics.jsonl")


def test_the_samples_of_an_evaluation_name_their_rows_and_can_be_trained_on(
    tmp_path, tiny_model, capfd
):
    line = letter_task(tmp_path, tiny_model())
    questions = ["Dropped, since it is too long" * 9, "One", "Two"]
    write_parquet(tmp_path / "val.parquet", list(map(verl_row, questions)))
    evaluate.main(
        [*line, "data={filter_overlong_prompts:true,system_prompt:Hi}", f"--out={tmp_path}/out"]
    )
    samples = read_lines(tmp_path / "out/samples.jsonl")
    assert [questions[one["row"]] for one in samples] == ["One", "Two"]
    assert [one["messages"][1]["content"] for one in samples] == ["One", "Two"]
    capfd.readouterr()
    chosen = next(one for one in samples if one["output"].strip())
    (tmp_path / "chosen.jsonl").write_text(json.dumps(chosen))
    data = f"data.train_files={tmp_path}/chosen.jsonl"
    doctor.main(["--entry", "sft", "--only", "data", f"{MODEL}.path={tiny_model()}", data])
    asked = [
        {"role": "system", "content": "Hi"},
        {"role": "user", "content": questions[chosen["row"]]},
    ]
    tokenizer = AutoTokenizer.from_pretrained(tiny_model())
    prompt = tokenizer.apply_chat_template(asked, add_generation_prompt=True, tokenize=False)
    assert f"\n{prompt}[[" in capfd.readouterr().out.replace("\n  | ", "\n")
