"""examples/slurm/train.sbatch on real Slurm, with two nodes on one host."""

import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import pytest

from tests.support.faults import SLOW_SAVES
from tests.support.hosts import two_hosts
from tests.support.launches import RAY, ROOT, letter_task, read_metrics, wait_until

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
CONFIG = """
ClusterName=test
SlurmctldHost={host}(127.0.0.1)
SlurmUser=root
AuthInfo=socket={folder}/munge.sock,cred_expire=5
MpiDefault=none
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
ReturnToService=2
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/%n
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/%n.pid
GresTypes=gpu
NodeName=n1 NodeHostname={host} NodeAddr=127.0.0.1 Port=17001 CPUs=4 Gres=gpu:2
NodeName=n2 NodeHostname={host} NodeAddr=127.0.0.1 Port=17002 CPUs=4 Gres=gpu:2
PartitionName=all Nodes=ALL Default=YES State=UP
"""
ENDLESS = ["trainer.total_epochs=9999", "trainer.total_training_steps=null"]


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    if not shutil.which("slurmctld"):
        pytest.skip("Slurm is not installed; `make test-slow` installs it where it may")
    with (
        tempfile.TemporaryDirectory() as name,
        two_hosts(tmp_path_factory.mktemp("home")) as (host, _),
    ):
        folder, quiet = Path(name), {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        (folder / "slurm.conf").write_text(
            CONFIG.format(host=socket.gethostname().partition(".")[0], folder=folder)
        )
        (folder / "gres.conf").write_text(
            "NodeName=n1 Name=gpu File=/dev/null,/dev/zero\nNodeName=n2 Name=gpu "
            "File=/dev/random,/dev/urandom\n"
        )
        (folder / "key").write_bytes(os.urandom(128))
        for part in ("state", "n1", "n2"):
            (folder / part).mkdir()
        host.environment |= {"SLURM_CONF": f"{folder}/slurm.conf", "PYTHON": sys.executable}
        files = [f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed")]
        host.start(
            "munged", "--foreground", "--force", f"--socket={folder}/munge.sock", *files, **quiet
        )
        wait_until((folder / "munge.sock").exists)
        for daemon in (
            ["slurmctld", "-D"],
            ["slurmd", "-D", "-N", "n1"],
            ["slurmd", "-D", "-N", "n2"],
        ):
            host.start(*daemon, **quiet)
        wait_until(lambda: host.run("sinfo", "-ho", "%t %D", check=False).stdout == "idle 2\n")
        yield host


class Job:
    def __init__(self, host, folder, model, *options, nodes=2, recipe=None, flags=()):
        self.host, self.folder = host, folder
        folder.mkdir(exist_ok=True)
        flags = [
            "--parsable",
            f"--nodes={nodes}",
            "--cpus-per-task=2",
            f"--output={folder}/output",
            *flags,
        ]
        script = ROOT / "examples" / "slurm" / "train.sbatch"
        recipes = [ROOT / "examples" / recipe] if recipe else []
        line = [*letter_task(folder, model), RAY, *options]
        self.id = host.run("sbatch", *flags, script, *recipes, *line, cwd=folder).stdout.strip()

    def field(self, name):
        shown = self.host.run("scontrol", "show", "job", self.id).stdout
        return shown.partition(f" {name}=")[2].split()[0]

    @property
    def output(self):
        return (self.folder / "output").read_text() if (self.folder / "output").exists() else ""

    def ending(self):
        wait_until(lambda: self.field("JobState") in ("COMPLETED", "FAILED", "CANCELLED"), 300)
        return self.field("JobState"), self.field("ExitCode"), self.field("Restarts")

    def wait_for_training(self, start):
        """Until the job has logged two steps in its start of that number."""

        def is_training():
            assert self.field("JobState") not in ("COMPLETED", "FAILED"), self.output[-2000:]
            starts = self.output.split("Ray's head is on")
            return len(starts) > start and starts[start].count("training/global_step") > 1

        wait_until(is_training, 200)


def ray_processes(host, name="raylet"):
    return [process for process in host.processes() if process.name() == name]


def test_jobs_share_nodes_and_end_with_their_own_status(host, tmp_path, tiny_model):
    steps = "trainer.total_training_steps=3"
    wide = Job(
        host,
        tmp_path / "wide",
        tiny_model(),
        steps,
        "trainer.nnodes=8",
        "actor_rollout_ref.actor.ppo_mini_batch_size=7",
        recipe="gsm8k/grpo.sh",
        flags=["--gpus=4"],
    )
    narrow = Job(host, tmp_path / "narrow", tiny_model(), steps, nodes=1)
    wrong = Job(host, tmp_path / "wrong", tiny_model(), "data.train_files=absent.json")
    assert wide.ending() == narrow.ending() == ("COMPLETED", "0:0", "0"), (
        wide.output + narrow.output
    )
    assert wrong.ending() == ("FAILED", "2:0", "0"), wrong.output
    assert "trainer.nnodes=8 gives way to 2" in wide.output
    assert "2 worker(s) on cpu" in wide.output
    wait_until(lambda: not ray_processes(host), 20)


def test_a_job_gives_one_node_to_separate_engines(host, tmp_path, tiny_model):
    job = Job(
        host,
        tmp_path,
        tiny_model(),
        "trainer={total_training_steps:3,v1:{trainer_mode:separate_async}}",
    )
    assert job.ending() == ("COMPLETED", "0:0", "0"), job.output
    assert "1 worker(s) on cpu" in job.output and "on 1 more device(s)" in job.output


def test_a_node_that_cannot_start_fails_the_job(host, tmp_path, tiny_model):
    (tmp_path / "sitecustomize.py").write_text(
        "import os\nif os.environ.get('SLURMD_NODENAME') == 'n2': os._exit(1)"
    )
    with mock.patch.dict(host.environment, PYTHONPATH=str(tmp_path)):
        job = Job(host, tmp_path, tiny_model())
    assert (job.ending(), "A node could not start" in job.output) == (("FAILED", "1:0", "0"), True)


def test_requeues_before_the_time_limit_and_after_losses_but_not_when_cancelled(
    host, tmp_path, tiny_model
):
    (tmp_path / "slow_saves.py").write_text(SLOW_SAVES)
    job = Job(
        host,
        tmp_path,
        tiny_model(),
        *ENDLESS,
        "trainer.resume_mode=disable",
        "trainer.plugins=slow_saves.py",
    )
    job.wait_for_training(1)
    # The warning signal is due at once.
    host.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=5")
    wait_until(lambda: "Stopped by SIGUSR1. Step" in job.output, 150)
    wait_until(lambda: job.field("Restarts") == "1")
    host.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=60")
    job.wait_for_training(2)
    max(ray_processes(host), key=lambda raylet: raylet.create_time()).kill()
    job.wait_for_training(3)
    ray_processes(host, "gcs_server")[0].kill()
    job.wait_for_training(4)
    host.run("scancel", job.id)
    state, _, restarts = job.ending()
    assert state == "CANCELLED", job.output
    assert restarts == "3", job.output
    assert job.output.count("Resuming after step") == 3, job.output
    assert "A node was lost" in job.output
    assert "Ray's head was lost" in job.output
    steps = list(read_metrics(tmp_path))
    assert steps == list(range(len(steps)))
    assert f"Stopped by SIGTERM. Step {steps[-1]} is saved" in job.output
    wait_until(lambda: not ray_processes(host), 20)


def test_a_task_of_an_array_requeues_only_itself(host, tmp_path):
    """The last task has the array's own id.

    It asks for another start while the first is still running.
    """
    (tmp_path / "recipe.sh").write_text(
        "echo $SLURM_ARRAY_TASK_ID >> starts\n"
        "if [[ $SLURM_ARRAY_TASK_ID == 2 && -z ${SLURM_RESTART_COUNT:-} ]]; then exit 75; fi\n"
        "until [[ $(grep -c 2 starts) == 2 ]]; do sleep 0.2; done"
    )
    host.run(
        "sbatch", "--array=1-2", ROOT / "examples/slurm/train.sbatch", "recipe.sh", cwd=tmp_path
    )
    wait_until(lambda: not host.run("squeue", "-h").stdout)
    assert sorted((tmp_path / "starts").read_text().split()) == ["1", "2", "2"]


def test_the_tasks_of_an_array_with_settings_of_their_own_get_folders_of_their_own(
    host, tmp_path, tiny_model
):
    options = [
        "trainer={total_training_steps:1,launcher:local}",
        "trainer.seed=${oc.env:SLURM_ARRAY_TASK_ID}",
    ]
    job = Job(
        host,
        tmp_path,
        tiny_model(),
        *options,
        nodes=1,
        flags=["--array=3-4%1", "--open-mode=append"],
    )
    wait_until(lambda: not host.run("squeue", "-h").stdout, 300)
    records = {
        file.parent.name: json.loads(file.read_text()) for file in tmp_path.glob("run/*/run.json")
    }
    seeds = {name: one["config"]["trainer"]["seed"] for name, one in records.items()}
    assert seeds == {"3": 3, "4": 4}, job.output


def test_under_salloc_the_run_is_on_the_jobs_nodes(host, tmp_path, tiny_model):
    reward = (
        "from os import environ\n"
        "def compute_score(solution_str):\n"
        "    return {'score': 1, environ['SLURMD_NODENAME']: int(environ['SLURM_GPUS_ON_NODE'])}"
    )
    launch = [*letter_task(tmp_path, tiny_model(), reward), RAY, "trainer.total_training_steps=1"]
    allocation = ["salloc", "--nodes=2", "--cpus-per-task=2", "--gpus=4"]
    done = host.run(*allocation, sys.executable, "-m", "trainer.slurm", *launch, cwd=tmp_path)
    assert "2 worker(s) on cpu" in done.stdout
    assert read_metrics(tmp_path)[1]["reward/n1/mean"] == 2
    wait_until(lambda: not ray_processes(host), 20)
