"""The package `tandem`, from a script with modules of its own and from a real notebook kernel."""

import json
import os
import subprocess
import sys
import threading

import nbclient
import nbformat
import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from hypothesis import given
from hypothesis import strategies as st
from omegaconf import OmegaConf

import tandem
from tandem.inputs import Inputs
from tests.support.launches import ROOT
from tests.support.models import write_chat_model

SETTINGS = """
settings = {{
    "actor_rollout_ref": {{
        "model.path": "{model}",
        "rollout": {{"name": "hf", "n": 4}},
        "actor.optim.lr": 1e-5,
    }},
    "algorithm.adv_estimator": "grpo",
    "data": {{"train_batch_size": 2, "max_prompt_length": 64, "max_response_length": 8}},
    "reward.num_workers": 1,
    "trainer": {{"device": "cpu", "launcher": "local", "total_training_steps": 3}},
}}
rows = [{{"prompt": f"Say {{n}}", "level": n, "data_source": "ab"[n % 2]}} for n in range(8)]
"""
NOTEBOOK = [
    """
import pandas, tandem
BONUS = 2
def level(completions, level, **kwargs):
    return [BONUS * n for n in level]
""",
    """
seen = []
def watch(step):
    seen.append(step.episodes)
    step.metrics["mine/count"] = len(step.episodes)
    if step.number == 2:
        step.stop()
rewards = [level, lambda solution_str: len(solution_str)]
data = {"train_data": pandas.DataFrame(rows), "val_data": rows[:2]}
result = tandem.train(settings, **data, rewards=rewards, reward_weights=[1, 0.5], callbacks=[watch])
assert [one["step"] for one in result.metrics] == [0, 1, 2]
assert (result.model_path / "config.json").is_file()
last = result.metrics[-1]
assert last["mine/count"] == 8 and len(seen) == 2
assert last["critic/score/mean"] == last["reward/level/mean"] + 0.5 * last["reward/reward_2/mean"]
assert all(one["level"] == 2 * int(one["input"].split("Say ")[1][0]) for one in seen[0])
assert "reward parts" in result.report().read_text()
""",
    """
is_first = lambda completions, level: [n == 0 for n in level]
judged = tandem.evaluate(settings, model=result.model_path, val_data=rows[:3], rewards=is_first)
assert judged.metrics == {"a": {"accuracy": 0.5}, "b": {"accuracy": 0}}
assert len(judged.samples()) == 3
""",
]
SCRIPT = """
import signal, sys, threading
from concurrent.futures import ThreadPoolExecutor
import datasets
import config, helpers, reward, tandem

SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGUSR1
handlers = list(map(signal.getsignal, SIGNALS))

def agent(row, conversation):
    conversation.add_reward(helpers.half(config.WEIGHT)) if conversation.generate() else None

def failing(step):
    raise KeyError("mine")

call = {"train_data": datasets.Dataset.from_list(rows), "rewards": reward.constant, "agent": agent}
with ThreadPoolExecutor(1) as thread:
    first = thread.submit(tandem.train, settings, **call).result()
assert [one["critic/score/mean"] for one in first.metrics] == [4.5] * 3, first.metrics
pairs = [{"prompt": "Q", "completion": "A"}] * 4
line = ["model.path=" + str(first.model_path), "data={train_batch_size:2,max_length:64}"]
line += ["trainer={device:cpu,launcher:local,total_training_steps:2,default_local_dir:sft}"]
try:
    tandem.sft(line, train_data=pairs, callbacks=[failing])
    raise SystemExit("the callback's error was lost")
except KeyError:
    second = tandem.sft(line, train_data=pairs)
assert [one["step"] for one in second.metrics] == [1, 2]
assert second.model_path.parts[-3] == "global_step_2"
assert (sys.modules["config"], sys.modules["reward"]) == (config, reward)
assert not {"trainer", "ray", "single_controller"} & sys.modules.keys()
assert handlers == list(map(signal.getsignal, SIGNALS))
"""


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return SETTINGS.format(model=write_chat_model(tmp_path_factory.mktemp("python")))


def output_of_python(folder, *arguments):
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    line = [sys.executable, *arguments]
    done = subprocess.run(line, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.mark.slow
def test_in_a_notebook(tmp_path, settings, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    monkeypatch.setenv("PATH", os.path.dirname(sys.executable), prepend=os.pathsep)  # noqa: PTH120
    notebook = nbformat.v4.new_notebook(
        cells=list(map(nbformat.v4.new_code_cell, [settings, *NOTEBOOK]))
    )
    nbclient.execute(notebook, cwd=tmp_path, timeout=400)
    shown = "".join(output.get("text", "") for output in notebook.cells[2].outputs)
    assert "step 2     reward" in shown
    assert "The trained model is in" in shown
    assert "\x1b" not in shown


@pytest.mark.slow
def test_from_a_script_whose_own_modules_have_tandems_names(tmp_path, settings):
    (project := tmp_path / "project").mkdir()
    (project / "config.py").write_text("WEIGHT = 3")
    (project / "helpers.py").write_text("def half(number): return number / 2")
    (project / "reward.py").write_text(
        "import config\ndef constant(solution_str): return config.WEIGHT"
    )
    (project / "train.py").write_text(settings + SCRIPT)
    assert "Resuming after step 1" in output_of_python(tmp_path, project / "train.py")


@pytest.mark.slow
def test_on_ray_an_interruption_saves_and_the_same_call_resumes(tmp_path, settings):
    script = """
import os, signal, threading, tandem
settings["trainer"] = {"device": "cpu", "default_local_dir": "run"}
settings["trainer"] |= {"total_training_steps": 400, "total_epochs": 400}
call = {"train_data": rows, "rewards": lambda solution_str: len(solution_str)}
interrupt = threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGINT))
try:
    tandem.train(settings, **call, callbacks=[lambda step: step.number == 1 and interrupt.start()])
except KeyboardInterrupt:
    resumed = tandem.train(settings, **call, callbacks=[tandem.Step.stop])
steps = [one["step"] for one in resumed.metrics]
assert 1 < len(steps) < 400 and steps == list(range(1, len(steps) + 1)), steps
"""
    assert "Resuming after step" in output_of_python(tmp_path, "-c", settings + script)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (
            {"settings": {"trainer": {"sead": 1}}},
            "Unknown key trainer.sead. Did you mean trainer.seed",
        ),
        ({"settings": ["-m", "trainer.seed=1,2"]}, "A call makes one run"),
        ({"settings": "absent.yaml"}, "there is no file absent.yaml"),
        ({"train_data": {"prompt": ["Q"]}}, "train_data is a dict"),
        (
            {"train_data": [{"prompt": "Q"}, {"prompt": object()}]},
            "train_data, row 2: a value of the type object",
        ),
        ({"rewards": [threading.Lock().acquire]}, "rewards cannot be sent"),
        ({"rewards": [len], "reward_weights": [1, 2]}, "2 weight"),
    ],
)
def test_a_mistake_is_raised(arguments, cause):
    with pytest.raises(tandem.UserError, match=cause):
        tandem.train(**arguments)


@given(st.text(st.sampled_from("a \\'\"${},=[]é")))
def test_any_text_survives_as_an_override(text):
    inputs = Inputs(ROOT, [])
    inputs.set("key", text)
    [override] = OverridesParser.create().parse_overrides(inputs.arguments)
    assert OmegaConf.create({"key": override.value()}).key == text


def test_settings_from_a_yaml_file(tmp_path):
    (tmp_path / "mine.yaml").write_text(
        json.dumps({"defaults": ["demo"], "trainer": {"seed": "none"}})
    )
    with pytest.raises(tandem.UserError, match=r"^trainer\.seed must be a whole number[^\n]*$"):
        tandem.train(tmp_path / "mine.yaml")
