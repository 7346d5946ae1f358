"""Checkpoints on disk, without workers."""

import json
import subprocess
import sys

import pytest

from config.errors import UserError
from tandem_internal.paths import by_step, temporary_path
from tests.support.launches import config_with
from trainer.monitoring.metrics_file import append_line
from trainer.storage.checkpoint import CheckpointRecord, Progress, commit
from trainer.storage.resume import starting_checkpoint
from trainer.storage.run_folder import RunFolder

# Saves step 1, and is killed at the n-th operation on the file system while it saves step 2, for
# each n in turn.
KILLED_SAVES = """
import functools, itertools, os, pathlib, signal, sys, warnings
import torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from tandem_internal.paths import temporary_path
from trainer.storage.checkpoint import Progress, CheckpointRecord, commit
from trainer.storage.resume import newest_checkpoint
from workers.checkpoint.shards import ShardWriter

def save(writer, run, step):
    folder, state = run / f"global_step_{step}", {name: torch.full((9999,), step) for name in "abc"}
    contents = {"actor": ["model"], "critic": ["model"]}
    record = CheckpointRecord("id", Progress(step), {}, contents, {})
    finish = functools.partial(commit, folder, record, 1, None)
    writer.start(temporary_path(folder), {"actor": state, "critic": state}, lambda _: None, finish)
    writer.finish(lambda: None)

def child(run, point):
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    save(writer := ShardWriter(["actor", "critic"], 60), run, 1)
    operations, save_tensor = itertools.count(), torch.save

    def count(event, _=None):
        is_on_disk = event in ("open", "tensor", "os.rename", "os.mkdir", "os.remove", "os.rmdir")
        if is_on_disk and next(operations) == point:
            os.kill(os.getpid(), signal.SIGKILL)

    sys.addaudithook(count)
    def save_and_count(tensor, file, **options):
        save_tensor(tensor, file, **options)
        file.flush()
        count("tensor")
    torch.save = save_and_count
    save(writer, run, 2)
    os._exit(0)

torch.set_num_threads(1)
warnings.simplefilter("ignore")
for point in range(999):
    run = pathlib.Path(sys.argv[1], str(point))
    status = os.waitpid(os.fork() or child(run, point), 0)[1]
    checkpoint = newest_checkpoint(run, ["actor", "critic"])
    for role in ("actor", "critic"):
        state = {name: torch.zeros(9999, dtype=torch.int64) for name in "abc"}
        dcp.load(state, checkpoint_id=checkpoint.folder / role / "shards", no_dist=True)
        assert all((tensor == checkpoint.record.progress.step).all() for tensor in state.values())
    print(status, checkpoint.record.progress.step)
    if status != signal.SIGKILL:
        break
"""


def test_kill_9_at_each_point_of_a_save_leaves_a_complete_checkpoint(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", KILLED_SAVES, tmp_path], capture_output=True, text=True
    )
    assert (done.returncode, "is skipped" in done.stderr) == (0, False), done.stderr
    *killed, last = done.stdout.splitlines()
    assert (len(killed) >= 20, set(killed), last) == (True, {"9 1", "9 2"}, "0 2")
    assert list(by_step(tmp_path / str(len(killed)))) == [2]


@pytest.fixture
def run(tmp_path):
    for step in (1, 2, 10):
        folder = tmp_path / f"global_step_{step}"
        for role in ("actor", "critic"):
            (temporary_path(folder) / role).mkdir(parents=True)
            (temporary_path(folder) / role / "shard").write_text("weights")
        commit(
            folder,
            CheckpointRecord("id", Progress(step), {}, {"actor": ["model"]}, {}),
            None,
            2,
            {},
        )
        with (tmp_path / "metrics.jsonl").open("a") as lines:
            print(json.dumps({"step": step, "data": {}}), file=lines)
    return tmp_path


def start(run, *overrides, roles=("actor",)):
    checkpoint = starting_checkpoint(config_with(*overrides), run, list(roles))
    return checkpoint and checkpoint.record.progress.step


def test_resume_modes_and_the_tracker_file(run, tmp_path_factory):
    path = f"trainer.resume_from_path={run}/global_step_1"
    found = [start(run), start(run, path), start(run, "trainer.resume_mode=disable")]
    assert found == [10, 10, None]
    assert (
        start(run, path, "trainer.resume_mode=resume_path")
        == start(tmp_path_factory.mktemp("new"), path)
        == 1
    )
    (run / "latest_checkpointed_iteration.txt").write_text("\ufeff2\r\n")
    assert start(run) == 2


def test_damage_is_named_and_never_means_starting_from_zero(run, messages):
    (run / "global_step_10" / "actor" / "shard").write_text("wei")
    assert start(run) == 2
    assert messages.messages[0].endswith("global_step_10/actor/shard has 3 of its 7 bytes.")
    (run / "global_step_2" / "checkpoint.json").write_text("{")
    assert start(run) == 1
    with pytest.raises(UserError, match=r"No checkpoint in .* is complete"):
        start(run, roles=("actor", "critic"))
    assert messages.messages[-1].endswith("global_step_1/critic/shard is missing.")


def test_a_model_only_checkpoint_does_not_hide_a_full_one(run):
    temporary_path(run / "global_step_11").mkdir()
    commit(
        run / "global_step_11",
        CheckpointRecord("id", Progress(11), {}, {"actor": []}, {}),
        None,
        None,
        {},
    )
    assert start(run) == 10
    finished = starting_checkpoint(config_with(), run, ["actor"], is_finished=lambda _: True)
    assert finished.record.progress.step == 11


def test_a_truncated_line_costs_no_other(run):
    with (run / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 11, "da')
    append_line(run / "metrics.jsonl", 12, {})
    with RunFolder(config_with(f"trainer.default_local_dir={run}")) as folder:
        folder.rewind(12, "id")
    found = [json.loads(line)["step"] for line in folder.metrics.read_text().splitlines()]
    assert found == [1, 2, 10, 12]


def test_a_newer_format_and_verls_checkpoints_are_explained(run, tmp_path_factory):
    (run / "global_step_10" / "checkpoint.json").write_text('{"format": 99}')
    with pytest.raises(UserError, match="newer Tandem"):
        start(run)
    (run / "global_step_10" / "actor" / "model_world_size_8_rank_0.pt").touch()
    with pytest.raises(UserError, match=r"verl\.model_merger"):
        start(run)
    ((early := tmp_path_factory.mktemp("early")) / "actor" / "global_step_100").mkdir(parents=True)
    with pytest.raises(UserError, match="TinyZero"):
        start(early)


def test_a_folder_takes_one_job_and_rewinding_loses_nothing(run):
    config = config_with(f"trainer.default_local_dir={run}")
    with (run / "metrics.jsonl").open("a") as lines:
        lines.write('{"step": 11, "da')
    original = (run / "metrics.jsonl").read_text()
    with RunFolder(config) as folder:
        with pytest.raises(UserError, match=r"is in use by process \d+ on "), RunFolder(config):
            pass
        folder.rewind(2, "id")
        assert (folder.has_logged(2), folder.has_logged(10), start(run)) == (True, False, 2)
    moved = (run / "attempt_1" / "metrics.jsonl").read_text()
    assert (run / "metrics.jsonl").read_text() + moved == original
    assert start(run / "attempt_1") == 10
    with RunFolder(config) as folder:
        folder.rewind(None, "new")
    assert (start(run), start(run / "attempt_2")) == (None, 2)
