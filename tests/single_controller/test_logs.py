"""The logs of workers, and Ray's own."""

import subprocess
import sys

import pytest

from tests.support.launches import ROOT

RUN = """
import os, shutil, subprocess, sys
from pathlib import Path
import ray
from config.secrets import remember
from single_controller.base import Dispatch, Worker, register
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from single_controller.ray import WorkerError, connect

class Talker(Worker):
    @register(Dispatch.ONE_TO_ALL)
    def talk(self, word):
        print("python", word, flush=True)
        subprocess.run("echo child $JUDGE_KEY $PLAIN", shell=True)
        raise ValueError(f"{word} {os.environ['JUDGE_KEY']}")

folder, word = Path(sys.argv[1]), "1ses" + "ame1"
remember(word)
variables = {"JUDGE_KEY": "2ses" + "ame2", "PLAIN": "plain"}
with connect(num_cpus=2, runtime_env={"env_vars": variables}):
    for log_dir in (folder / "logs", None):
        pool = RayResourcePool([1], use_gpu=False)
        group = RayWorkerGroup(pool, RayClassWithInitArgs(Talker), log_dir=log_dir)
        try:
            group.talk(word)
        except WorkerError as error:
            assert "1sesame1 2sesame2" in str(error), "the worker has both"
    shutil.copytree(ray._private.worker.global_worker.node.get_logs_dir_path(), folder / "ray")
"""


@pytest.mark.slow
def test_no_log_holds_a_secret_that_a_worker_was_given(tmp_path):
    (tmp_path / "run.py").write_text(f"import sys; sys.path.insert(0, {str(ROOT)!r})" + RUN)
    done = subprocess.run(
        [sys.executable, tmp_path / "run.py", tmp_path], cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    (tmp_path / "run.py").unlink()
    texts = {
        file: file.read_text(errors="replace") for file in tmp_path.rglob("*") if file.is_file()
    }
    assert [file for file, text in texts.items() if "sesame" in text] == []
    said = ["python <hidden>\nchild <hidden> plain\n", "ValueError: <hidden> <hidden>"]
    logs = [
        file.parent.name for file, text in texts.items() if all(words in text for words in said)
    ]
    assert sorted(logs) == ["logs", "ray"]
