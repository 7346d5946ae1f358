"""MLflow, SwanLab, Trackio and wandb, read back with their own clients. None has a server."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.launches import ROOT

# Each library changes its whole process, so each gets its own.
RUN = """
import json, os, sys
from pathlib import Path
from tests.support.launches import job_of
from trainer.monitoring.logger_group import LoggerGroup
from trainer.storage.run_folder import RunFolder

name, folder, project = sys.argv[1:]
secret = "custom_reward_function={path:a.py,reward_kwargs:{api_key:hunter2-hunter2}}"
names = f"project_name:'{project}',experiment_name:org/model"
own = f"trainer={{logger:[{name}],default_local_dir:{folder}/run,{names}}}"
config = job_of("data.train_files=a", "actor_rollout_ref.model.path=m", secret, own)
ID, KEY = "abc123abc123", "val-core/a (b)/acc/mean@1"

def log(loggers, values):
    for step, value in values.items():
        loggers.log_samples(step, [{"input": "Q", "output": "The sample.", "score": 1}])
        loggers.log(step, {KEY: value, "odd": float("nan")})

def train():
    with RunFolder(config) as run:
        run.rewind(None, ID)
        with LoggerGroup(config, run, ID) as loggers:
            log(loggers, {1: 1, 2: 2, 3: 3})
            run.rewind(1, ID)  # A worker has died.
            loggers.rewind()
            log(loggers, {2: 20, 3: 30})
    # The job resumes after a crash, and after a save.
    for step, values in ((2, {3: 300}), (3, {4: 400})):
        with RunFolder(config) as run:
            run.rewind(step, ID)
            with LoggerGroup(config, run, ID) as loggers:
                log(loggers, values)
"""
MLFLOW = """
import mlflow
client = mlflow.MlflowClient()

def points(run):
    assert run.data.params["trainer.seed"].isdigit()
    history = client.get_metric_history(run.info.run_id, "val-core/a _b_/acc/mean_at_1")
    return sorted([one.step, one.value] for one in history)
"""
# Each prints the points of all runs that the service has, by the run's id.
READ = {
    "mlflow": MLFLOW
    + """
client.delete_experiment(client.create_experiment(project))
train()
found = mlflow.search_runs(search_all_experiments=True, output_format="list")
runs = {run.data.tags["tandem.run_id"]: run for run in found}
assert [runs[ID].info.status, runs[f"{ID}_2"].info.status] == ["FAILED", "FINISHED"]
artifacts = runs[f"{ID}_2"].info.artifact_uri
assert "The sample." in mlflow.artifacts.load_text(f"{artifacts}/val_generations/step_3.json")
print(json.dumps({key: points(run) for key, run in runs.items()}))
""",
    "swanlab": """
from swanlab.proto.swanlab.record.v1.record_pb2 import Record
from swanlab.sdk.internal.core_python.store import DataStoreReader
train()
runs = {}
for file in Path(folder).glob("run/swanlog/*/*.swanlab"):
    reader = DataStoreReader()
    reader.open(str(file))
    scalars = (Record.FromString(raw).scalar for raw in reader)
    points = [[one.step, one.value.number] for one in scalars if one.key == KEY]
    runs.setdefault(file.stem[file.stem.index(ID) :], []).extend(points)
print(json.dumps({key: sorted(points) for key, points in runs.items()}))
""",
    "trackio": """
from trackio.sqlite_storage import SQLiteStorage
train()
[project] = SQLiteStorage.get_projects()
names = SQLiteStorage.get_runs(project)
runs = {run[run.index(ID) :]: SQLiteStorage.get_logs(project, run) for run in names}
assert "The sample." in str(runs[f"{ID}_2"])
points = {key: [[one["step"], one[KEY]] for one in runs[key] if KEY in one] for key in runs}
print(json.dumps(points))
""",
    "wandb": """
import wandb
from wandb.proto.wandb_internal_pb2 import Record

def records(content):
    # It is LevelDB's log: blocks of 32 KiB, with 7 bytes before each fragment of a record.
    at, record = 7, b""
    while at + 7 <= len(content):
        size, kind = int.from_bytes(content[at + 4 : at + 6], "little"), content[at + 6]
        record, at = record + content[at + 7 : at + 7 + size], at + 7 + size
        at += -at % 2**15 if -at % 2**15 < 7 else 0
        if kind in (1, 4):
            yield record
            record = b""

train()
wandb.teardown()
runs = {}
for file in Path(folder).glob("run/wandb/offline-run-*/*.wandb"):
    for raw in records(file.read_bytes()):
        items = Record.FromString(raw).history.item
        row = {"".join([one.key, *one.nested_key]): one.value_json for one in items}
        if KEY in row:
            points = runs.setdefault(file.stem[file.stem.index(ID) :], [])
            points.append([int(row["_step"]), float(row[KEY])])
print(json.dumps({key: sorted(points) for key, points in runs.items()}))
""",
}


def output_of(script, name, folder):
    own = {
        "HOME": folder,
        "TRACKIO_DIR": folder / "trackio",
        "MLFLOW_TRACKING_URI": f"sqlite:///{folder}/ml.db",
    }
    own["MLFLOW_DISABLE_TELEMETRY"] = "true"
    environment = (
        os.environ | {key: str(value) for key, value in own.items()} | {"PYTHONPATH": str(ROOT)}
    )
    command = [sys.executable, "-c", RUN + script, name, folder, "registry-my team/rl_system"]
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    assert not [
        file for file in folder.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()
    ]
    return json.loads(done.stdout.splitlines()[-1]), done.stderr


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name == "wandb")) for name in READ]
)
@pytest.mark.slow
def test_each_run_of_a_service_has_each_step_once_under_a_name_that_it_accepts(tmp_path, name):
    runs, said = output_of(READ[name], name, tmp_path)
    assert runs == {
        "abc123abc123": [[1, 1], [2, 2], [3, 3]],
        "abc123abc123_1": [[1, 1], [2, 20], [3, 30]],
        "abc123abc123_2": [[1, 1], [2, 20], [3, 300], [4, 400]],
    }
    assert f"{name} does not accept the project" in said


@pytest.mark.slow
def test_mlflow_logs_to_the_run_that_the_environment_names(tmp_path):
    script = """
os.environ["MLFLOW_RUN_ID"] = given = client.create_run("0").info.run_id
client.log_param(given, "trainer.seed", 77)
train()
[run] = mlflow.search_runs(search_all_experiments=True, output_format="list")
print(json.dumps(points(run)))
"""
    points, said = output_of(MLFLOW + script, "mlflow", tmp_path)
    assert points == [[1, 1], [2, 2], [3, 3], [4, 400]]
    assert "MLFLOW_RUN_ID names its run, so it keeps the earlier values up to step 3" in said
