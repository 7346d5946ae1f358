"""What the report's file holds, and whom its server answers."""

import json
import signal
import subprocess
import sys
from http.client import HTTPConnection
from urllib.parse import urlencode, urlsplit

import pytest

from config.errors import UserError
from tests.support.reports import curves_in, parts_in, served, step_metrics
from tests.support.runs import write_run
from tests.support.stored_episodes import episode, write_step
from trainer import report
from trainer.reporting import embedding
from trainer.reporting.lines import line_of


def get(url, path=None, part=None, host=None):
    address = urlsplit(url)
    connection = HTTPConnection(address.netloc, timeout=10)
    query = f"?{urlencode({'part': json.dumps(part)})}" if part else ""
    connection.request(
        "GET", (path or address.path) + query, None, {"Host": host or address.netloc}
    )
    with connection.getresponse() as response:
        return response.status, response.read().decode()


def test_a_long_line_keeps_its_spikes_and_its_mean():
    series = {step: 9 if step == 7777 else float(step % 10 == 0) for step in range(10_003)}
    line = line_of(series | {10_003: float("inf")}, 500)
    assert len(line["steps"]) < 1100
    assert (line["steps"][line["values"].index(9)], line["steps"][-1]) == (7777, 10_002)
    assert line["means"]["values"][:300] == [0.1] * 300


def test_the_curves_of_reward_parts_sources_and_groups_without_signal(tmp_path):
    parts = {"reward/score/mean": 0.5, "reward/acc/mean": 0.5, "reward/brief/mean": -1}
    sources = {"source/a/score/mean": 0.25, "source/b/score/mean": 1}
    steps = {
        step: step_metrics(
            float("nan") if step == 2 else 0.5,
            **parts | sources | {"source/a/no_signal_ratio": 1 if step > 5 else 0.5},
        )
        for step in range(1, 12)
    }
    write_run(tmp_path, steps, "data.train_batch_size=8")
    report.main([str(tmp_path), "--out", str(file := tmp_path / "new" / "page.html")])
    curves = curves_in(file)
    assert "KL" not in curves, "one update in a step has no KL to the policy before it"
    assert curves["reward"][0]["steps"][:2] == [1, 3]
    assert [line["name"] for line in curves["reward parts"]] == ["brief"]
    assert [line["values"][0] for line in curves["reward by source"]] == [0.25, 1]
    assert curves["groups without signal"][0]["values"][4:6] == [0.5, 1]
    assert "The source a has given no signal since step 6" in file.read_text()


def test_a_run_of_one_source_shows_its_responses_without_signal(tmp_path):
    write_run(tmp_path, {1: step_metrics(1, **{"actor/skipped_rows_ratio": 0.25})})
    report.main([str(tmp_path)])
    [line] = curves_in(tmp_path / "report.html")["responses without signal"]
    assert (line["name"], line["values"]) == ("share with zero advantage", [0.25])


def test_an_acc_that_is_no_share_gets_a_remark(tmp_path):
    means = {"a/acc": 1, "b/acc": 37, "c/reward": 5, "d/acc": -0.5}
    write_run(tmp_path, {1: {f"val-core/{name}/mean@1": mean for name, mean in means.items()}})
    report.main([str(tmp_path)])
    remark = ">b/acc/mean@1, d/acc/mean@1 is not always between 0 and 1"
    assert remark in (tmp_path / "report.html").read_text()


def test_a_file_without_room_for_all_steps_holds_evenly_spaced_ones(tmp_path, monkeypatch):
    write_run(tmp_path, {})
    for step in range(1, 18):
        write_step(tmp_path, step, [episode(output="x" * 10_000, advantage=float("inf"))])
    monkeypatch.setattr(embedding, "OUTLINE_BYTES", 45_000)
    monkeypatch.setattr(embedding, "DETAIL_BYTES", 200_000)
    report.main([str(tmp_path)])
    parts = parts_in(tmp_path / "report.html")
    [run] = parts["overview",]["runs"]
    assert (run["stored"]["train"], run["left_out"]["train"]) == ([1, 5, 9, 13, 17], 12)
    assert {key[-1] for key in parts if key[0] == "details"} == {1, 17}
    assert parts["outline", run["id"], "train", 1][0]["episodes"][0]["advantage"] is None


def test_the_server_needs_its_token_and_its_host_and_knows_only_its_runs(tmp_path):
    for name in ("shown", "private"):
        write_run(tmp_path / name, {1: step_metrics(1)})
        write_step(tmp_path / name, 1, [episode(output=f"{name} text")])
    with served(tmp_path / "shown") as server:
        url, key = server.url, ["outline", "shown", "train", 1]
        assert server.server_address[0] == "127.0.0.1"
        assert "shown text" in get(url, part=key, host="localhost:9000")[1]
        for host in ("example.invalid", "127.0.0.1.example.invalid"):
            assert get(url, part=key, host=host)[0] == 403
        for path in ("/", server.root[:-2] + "/", server.root + "run.json"):
            status, text = get(url, path, part=key)
            assert (status, server.root in text) == (403, False)
        for run in ("private", "../private", str(tmp_path / "private")):
            assert get(url, part=["outline", run, "train", 1]) == (200, "null")
        with pytest.raises(UserError, match=r"cannot be used \(Address already in use"):
            report.main([str(tmp_path / "shown"), "--serve", "--port", str(server.server_port)])

        record = (tmp_path / "shown/run.json").rename(tmp_path / "aside")
        assert "holds no run.json" in get(url, part=["status"])[1]
        assert "critic/score/mean" in get(url, part=["overview"])[1]
        record.rename(tmp_path / "shown/run.json")
        assert json.loads(get(url, part=["status"])[1])["problem"] == ""


def test_what_is_no_run_folder_is_refused_and_no_file_is_overwritten(tmp_path):
    folder = write_run(tmp_path / "runs" / "first", {1: {"a": 1}})
    for arguments, problem in (
        ([tmp_path / "absent"], "holds no run.json. Name the trainer.default_local_dir"),
        ([tmp_path, "--serve"], f"Did you mean {folder.path}"),
        ([folder.metrics], f"Did you mean {folder.path}"),
        ([folder.path, "--out", folder.metrics], "neither a folder nor named .html"),
        ([folder.path, "--out", "/proc/page.html"], "cannot be written"),
        ([folder.path, "--port", 8000], "Add --serve"),
        ([folder.path, "--serve", "--port", 70_000], "70000 cannot be used"),
    ):
        with pytest.raises(UserError, match=problem):
            report.main(list(map(str, arguments)))
    for content, problem in (("{", "cannot be read"), ('{"format": 99}', "from a newer Tandem")):
        (folder.path / "run.json").write_text(content)
        with pytest.raises(UserError, match=problem):
            report.main([str(folder.path)])


@pytest.mark.slow
def test_the_command_serves_a_growing_sweep_until_ctrl_c(tmp_path):
    write_run(tmp_path / "0", {1: step_metrics(1)})
    command = [sys.executable, "-m", "trainer.report", str(tmp_path), "--serve"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            url = process.stdout.readline().split()[-1]
            write_run(tmp_path / "1", {1: step_metrics(1)}, "data.train_batch_size=8")
            assert get(url)[0] == 200
            runs = json.loads(get(url, part=["overview"])[1])["runs"]
            assert sorted(run["id"] for run in runs) == ["0", "1"]
        finally:
            process.send_signal(signal.SIGINT)
    assert process.returncode == 0
