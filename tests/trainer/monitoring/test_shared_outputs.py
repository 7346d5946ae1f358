"""Outputs that several runs name, names that are parts of paths, and a disk that fills up."""

import json
import resource
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from config.errors import UserError
from tests.support.launches import (
    REQUIRED,
    config_with,
    job_of,
    read_lines,
    read_metrics,
    run_command,
)
from tests.support.runs import recorder_of, scored
from trainer.cluster.profiler import tracing
from trainer.monitoring.dumps import dump
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.meter import Meter
from trainer.storage.run_folder import RunFolder


@pytest.fixture
def start(tmp_path, monkeypatch):
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path / "logged"))

    @contextmanager
    def start(name, run_id, *overrides):
        folders = f"default_local_dir:{tmp_path}/{name},rollout_data_dir:{tmp_path}/dumps"
        own = f"trainer={{{folders},logger:[file]}}"
        config = config_with(own, *overrides)
        with RunFolder(config) as folder:
            folder.rewind(None, run_id)
            with LoggerGroup(config, folder, run_id) as loggers:
                yield folder, loggers

    return start


def take_step(folder, loggers, value):
    dump([{"value": value}], folder.trainer_config.rollout_data_dir, 1)
    loggers.log(1, {"value": value})


def values_in(folder):
    lines = {str(file.relative_to(folder)): read_lines(file) for file in folder.rglob("*.jsonl")}
    return {name: [line.get("data", line)["value"] for line in own] for name, own in lines.items()}


def test_no_run_overwrites_what_another_has_written(start, tmp_path):
    with start("never_began", "z"):
        pass
    with start("first", "a") as first, start("beside_it", "../b") as second:
        take_step(*second, 2)
        take_step(*first, 1)
    shutil.rmtree(tmp_path / "first")
    with start("first", "c") as again:
        take_step(*again, 3)
    assert values_in(tmp_path / "dumps") == {
        "attempt_1/1.jsonl": [1],
        "run____b/1.jsonl": [2],
        "1.jsonl": [3],
    }
    logged = {"default-a.jsonl": [1], "default-___b.jsonl": [2], "default.jsonl": [3]}
    assert values_in(tmp_path / "logged/tandem") == logged


class Tracer:
    """Workers that write a trace where the real ones do."""

    def __init__(self, text):
        self.text = text

    def start_trace(self, ranks):
        pass

    def save_trace(self, folder, step):
        folder.mkdir(exist_ok=True)
        (folder / f"step_{step}_rank_0.json.gz").write_text(self.text)


def test_runs_that_name_one_folder_for_traces_keep_their_own(start, tmp_path):
    traced = f"global_profiler={{steps:[1],save_path:{tmp_path}/traces}}"
    for name in "aba":
        with (
            start(name, name, traced) as (folder, _),
            tracing(config_with(traced), Tracer(name), folder.traces, 1),
        ):
            pass
    written = {str(file.relative_to(tmp_path)): file.read_text() for file in tmp_path.rglob("*.gz")}
    assert written == {
        "traces/step_1_rank_0.json.gz": "a",
        "traces/run_b/step_1_rank_0.json.gz": "b",
    }


def test_a_second_run_does_not_hide_the_first_in_tensorboard(start, tmp_path, monkeypatch):
    monkeypatch.setenv("TENSORBOARD_DIR", str(tmp_path / "board"))
    for value, name in enumerate("ab"):
        with start(name, name, "trainer.logger=[tensorboard]") as (_, loggers):
            loggers.log(1, {"value": value})
    runs = (EventAccumulator(str(tmp_path / name)).Reload() for name in ("board", "board/run_b"))
    assert [[event.value for event in run.Scalars("value")] for run in runs] == [[0], [1]]


@pytest.mark.parametrize("key", ["project_name", "experiment_name"])
@pytest.mark.parametrize("name", ["../x", "a/../../x", "..", "", "a\nb"])
def test_a_name_that_is_no_folder_within_the_runs_is_refused(key, name):
    with pytest.raises(
        UserError, match=rf"trainer\.{key}=.* (would lead out|cannot name a folder)"
    ):
        job_of(*REQUIRED, f"trainer.{key}='{name}'")


def test_names_with_slashes_stay_within_the_loggers_folder(start, tmp_path):
    with start(
        "run", "a", f"trainer={{project_name:{tmp_path}/p,experiment_name:/models/m}}"
    ) as run:
        take_step(*run, 1)
    assert values_in(tmp_path / "logged") == {f"{tmp_path}/p/models/m.jsonl".lstrip("/"): [1]}


def test_a_link_in_a_run_folder_is_not_written_through(start, tmp_path):
    (tmp_path / "run").mkdir()
    (tmp_path / "precious").write_text("kept")
    (tmp_path / "run/.lock").symlink_to(tmp_path / "precious")
    with pytest.raises(UserError, match="is a link"), start("run", "a"):
        pass
    assert (tmp_path / "precious").read_text() == "kept"


@contextmanager
def files_limited_to(size):
    """The kernel then writes what fits, and refuses the rest, as on a full disk."""
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("steps_after", [0, 1])
def test_the_steps_of_a_full_disk_are_written_later_and_leave_no_partial_file(
    start, tmp_path, messages, steps_after
):
    with start("run", "a", "trainer.logger=[]") as (folder, loggers):
        recorder = recorder_of(folder)
        episodes = scored([[("a" * 200, 1)]])
        loggers.log(1, {"value": 1})
        with files_limited_to(folder.metrics.stat().st_size + 20):
            for step in (2, 3):
                recorder.keep_step(episodes, None, (), Meter(), step)
                loggers.log(step, {"value": step})
        assert list(read_metrics(tmp_path)) == [1]
        for step in range(4, 4 + steps_after):
            loggers.log(step, {"value": step})
    found = [data["value"] for data in read_metrics(tmp_path).values()]
    assert found == [*range(1, 4 + steps_after)]
    assert [*Path(tmp_path, "run/samples").iterdir(), *tmp_path.glob("dumps/*json*")] == []


def test_a_message_that_quotes_several_lines_cannot_pass_for_several(tmp_path):
    done = run_command("report", tmp_path / "a\nerror: forged\u2028error: forged")
    assert [line.startswith("error:") for line in done.stderr.splitlines()] == [True, False]


def test_a_name_cannot_forge_a_field_or_a_line_of_the_console(start, capsys):
    with start("run", "a", "trainer.logger=[console]") as (folder, loggers):
        loggers.log(1, {"source/a:9 - critic/score/mean\nstep:2": 1})
    [line] = capsys.readouterr().out.splitlines()
    assert len(line.split(" - ")) == 3
    assert (
        "source/a:9 - critic/score/mean\nstep:2" in json.loads(folder.metrics.read_text())["data"]
    )
