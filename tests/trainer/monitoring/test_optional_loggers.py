"""MLflow, SwanLab and Trackio, read back with their own clients. None has a server."""

import json
import os
import subprocess
import sys

import pytest

from tests.support.launches import ROOT

# Each library changes its whole process, so each gets its own.
RUN = """
import json, sys
from tests.support.launches import job_of
from trainer.monitoring.logger_group import LoggerGroup
from trainer.storage.run_folder import RunFolder

name, folder = sys.argv[1:]
secret = "custom_reward_function={path:a.py,reward_kwargs:{api_key:hunter2-hunter2}}"
own = f"trainer={{logger:[{name}],default_local_dir:{folder}/run}}"
config = job_of("data.train_files=a", "actor_rollout_ref.model.path=m", secret, own)
for steps in ((1, 2), (3,)):
    with RunFolder(config) as run, LoggerGroup(config, run, "abc123abc123") as loggers:
        for step in steps:
            loggers.log_samples(step, [{"input": "Q", "output": "The sample.", "score": 1}])
            loggers.log(step, {"val-core/a (b)/acc/mean@1": step / 4, "odd": float("nan")})
"""
READ = {
    "mlflow": """
import mlflow
[run] = mlflow.search_runs(experiment_names=["tandem"], output_format="list")
assert (run.info.status, run.data.params["trainer.seed"].isdigit()) == ("FINISHED", True)
assert "The sample." in mlflow.artifacts.load_text(f"{run.info.artifact_uri}/val_generations/step_3.json")
history = mlflow.MlflowClient().get_metric_history(run.info.run_id, "val-core/a _b_/acc/mean_at_1")
print(json.dumps([[one.step, one.value] for one in history]))
""",
    "swanlab": """
from pathlib import Path
from swanlab.proto.swanlab.record.v1.record_pb2 import Record
from swanlab.sdk.internal.core_python.store import DataStoreReader
points = []
for file in Path(folder).glob("run/swanlog/*/*.swanlab"):
    reader = DataStoreReader()
    reader.open(str(file))
    scalars = (Record.FromString(raw).scalar for raw in reader)
    points += [[one.step, one.value.number] for one in scalars if one.key.startswith("val-core")]
print(json.dumps(sorted(points)))
""",
    "trackio": """
from trackio.sqlite_storage import SQLiteStorage
[run] = SQLiteStorage.get_runs("tandem")
logs = SQLiteStorage.get_logs("tandem", run)
assert "The sample." in str(logs)
print(json.dumps([[one["step"], one[key]] for one in logs if (key := "val-core/a (b)/acc/mean@1") in one]))
""",
}


@pytest.mark.parametrize("name", READ)
def test_a_resumed_run_is_logged_whole_and_without_secrets(tmp_path, name):
    own = {"HOME": tmp_path, "TRACKIO_DIR": tmp_path / "trackio", "MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/ml.db"}
    environment = os.environ | {key: str(value) for key, value in own.items()} | {"PYTHONPATH": str(ROOT)}
    command = [sys.executable, "-c", RUN + READ[name], name, tmp_path]
    done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and "failed" not in done.stderr, done.stderr
    assert json.loads(done.stdout.splitlines()[-1]) == [[1, 0.25], [2, 0.5], [3, 0.75]]
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"hunter2" in file.read_bytes()]
