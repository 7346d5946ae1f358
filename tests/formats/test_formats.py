"""Stored runs of every format open in this release. README.md describes the fixtures."""

import json
import shutil
from pathlib import Path

import pytest
import transformers as tf

from tests.support.launches import read_lines
from tests.support.reports import curves_in, parts_in
from trainer import export, main_ppo, report

FIXTURES = sorted(Path(__file__).parent.glob("format_*"))
RUNS = [
    (folder.name, run)
    for folder in FIXTURES
    for run in json.loads((folder / "expected.json").read_text())
]
each_run = pytest.mark.parametrize(("version", "run"), RUNS)


@pytest.fixture(autouse=True)
def original(version, tmp_path, monkeypatch):
    """Work in a copy of the fixture, and give the original's folder."""
    folder = Path(__file__).with_name(version)
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    return folder


def recorded(run):
    return json.loads(Path("expected.json").read_text())[run]


def train(run, *overrides):
    main_ppo.main([*recorded(run)["overrides"], "trainer.launcher=local", *overrides])


def assert_metrics_as_recorded(run, logged_lines):
    assert [line["step"] for line in logged_lines] == [3, 4]
    for line in logged_lines:
        expected = recorded(run)["metrics"][str(line["step"])]
        assert {name: line["data"][name] for name in expected} == pytest.approx(
            expected, rel=1e-3, abs=1e-5
        )


def stored_warnings(folder):
    return json.loads((folder / "warnings.json").read_text())["warnings"]


@each_run
def test_a_stopped_run_resumes_with_the_same_metrics_and_keeps_its_history(original, run):
    train(run)
    earlier = read_lines(original / run / "metrics.jsonl")
    lines = read_lines(Path(run, "metrics.jsonl"))
    assert lines[: len(earlier)] == earlier
    assert_metrics_as_recorded(run, lines[len(earlier) :])
    assert stored_warnings(Path(run))[:2] == stored_warnings(original / run)
    run_ids = {
        json.loads((folder / run / "run.json").read_text())["run_id"]
        for folder in (original, Path())
    }
    assert len(run_ids) == 1


@pytest.mark.parametrize("version", [folder.name for folder in FIXTURES])
def test_saved_episodes_replay_with_the_same_metrics():
    train(
        "ppo",
        "trainer.replay_episodes=later_episodes/*.npz",
        "trainer.resume_from_path=ppo/global_step_2",
    )
    assert_metrics_as_recorded("ppo", read_lines(Path("ppo/replay/metrics.jsonl")))


@each_run
def test_a_checkpoint_exports_the_same_weights(run):
    export.main([run, "exported", "--dtype=fp32"])
    weights = tf.AutoModelForCausalLM.from_pretrained("exported").named_parameters()
    sums = {name: tensor.sum().item() for name, tensor in weights}
    assert sums == pytest.approx(recorded(run)["weight_sums"], abs=1e-4)


@each_run
def test_the_report_shows_a_runs_metrics_samples_and_warnings(run):
    report.main([run])
    page = Path(run, "report.html").read_text(encoding="utf-8")
    [rewards] = curves_in(Path(run, "report.html"))["reward"]
    logged = [
        line["data"]["critic/score/mean"] for line in read_lines(Path(run, "metrics.jsonl"))[1:]
    ]
    assert rewards["values"] == pytest.approx(logged, rel=1e-4)
    parts = parts_in(Path(run, "report.html"))
    assert all(parts["outline", run, "train", step][0]["episodes"] for step in (1, 2))
    assert "kl_loss_coef has no effect" in page
    assert "Stopped by SIGTERM" in page
