"""`ray job submit` on two hosts, with token authentication."""

import shutil
import subprocess
from pathlib import Path
from types import SimpleNamespace

import pytest

from tandem_internal.paths import short_temp_folder
from tests.support.hosts import two_hosts
from tests.support.launches import (
    GAP,
    RAY,
    ROOT,
    command,
    letter_task,
    read_metrics,
    series,
    sft_task,
    wait_until,
)

SECRET = "hf_hunter2hunter2"
SIZES = ["--num-cpus=2", "--num-gpus=0", "--object-store-memory=200000000"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    home, ray_folder = tmp_path_factory.mktemp("home"), short_temp_folder()
    with two_hosts(home) as (head, other):
        for host in (head, other):
            host.environment |= {
                "RAY_AUTH_MODE": "token",
                "RAY_AUTH_TOKEN": "f" * 64,
                "RAY_enable_worker_prestart": "0",
            }
        head.run(
            "ray",
            "start",
            "--head",
            f"--node-ip-address={head.address}",
            f"--temp-dir={ray_folder}",
            *SIZES,
            cwd=home,
        )

        # Each host unpacks the job on a disk of its own.
        other.run("mount", "-t", "tmpfs", "tmpfs", ray_folder)
        ray_folders = [Path(f"/proc/{host.holder.pid}/root{ray_folder}") for host in (head, other)]

        def join():
            other.run(
                "ray",
                "start",
                f"--address={head.address}:6379",
                f"--node-ip-address={other.address}",
                *SIZES,
                cwd=home,
            )

        join()
        yield SimpleNamespace(head=head, other=other, home=home, join=join, ray_folders=ray_folders)
    shutil.rmtree(ray_folder, ignore_errors=True)


def submission(folder, model, *options):
    """Data and reward file have relative paths, and travel with the job."""
    folder.mkdir(exist_ok=True)
    overrides = [
        override.replace(f"{folder}/", "") for override in [*letter_task(folder, model), RAY]
    ]
    submit = ["ray", "job", "submit", "--address=http://127.0.0.1:8265", "--working-dir", ".", "--"]
    return [
        *submit,
        *command(
            "main_ppo", *overrides, "trainer.nnodes=2", "trainer.total_training_steps=3", *options
        ),
    ]


@pytest.mark.slow
def test_two_jobs_train_across_both_hosts_at_once(cluster, tmp_path, tiny_model):
    relative = submission(
        tmp_path / "a",
        tiny_model(),
        "+ray_kwargs.ray_init.runtime_env.env_vars.HF_HUB_VERBOSITY=info",
    )
    first = cluster.head.start(
        *relative, cwd=tmp_path / "a", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    direct = [
        *letter_task(tmp_path, tiny_model()),
        RAY,
        "trainer.nnodes=2",
        "trainer.total_training_steps=3",
    ]
    joined = {"RAY_ADDRESS": f"{cluster.head.address}:6379", "HF_TOKEN": SECRET}
    second = cluster.head.run(*command("main_ppo", *direct), cwd=tmp_path, env=joined)
    output = first.communicate(timeout=300)[0]
    assert first.returncode == 0, output
    assert f"trainer.default_local_dir={cluster.home}/run" in output
    assert (cluster.home / "run" / "global_step_3" / "actor" / "shards" / "__1_0.distcp").is_file()
    norms = series(read_metrics(tmp_path), "actor/grad_norm")
    assert series(read_metrics(cluster.home), "actor/grad_norm") == norms
    files = [
        file
        for folder in (tmp_path, *cluster.ray_folders)
        for file in folder.rglob("*")
        if file.is_file()
    ]
    assert [file for file in files if SECRET.encode() in file.read_bytes()] == []
    assert SECRET not in second.stdout


@pytest.mark.slow
def test_a_folder_that_one_host_cannot_see_fails_the_job(cluster, tmp_path, tiny_model):
    (local := tmp_path / "local").mkdir()
    cluster.other.run("mount", "-t", "tmpfs", "tmpfs", local)
    line = submission(
        tmp_path / "job",
        tiny_model(),
        f"trainer.default_local_dir={local}/run",
        "trainer.probe_timeout_s=30",
    )
    done = cluster.head.run(*line, cwd=tmp_path / "job", check=False)
    assert done.returncode != 0
    assert f"({cluster.other.address}) cannot see the driver's {local}/run" in done.stdout
    assert "exit code 2" in done.stdout


@pytest.mark.slow
def test_a_recipe_through_the_examples_script(cluster, tmp_path, tiny_model):
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    line = [*letter_task(tmp_path, tiny_model()), RAY, "trainer={nnodes:2,total_training_steps:2}"]
    done = cluster.head.run("examples/ray/submit.sh", "examples/gsm8k/grpo.sh", *line, cwd=tmp_path)
    steps = [line for line in done.stdout.split("\n") if line.startswith("step:")]
    assert len(steps) == 3
    assert all(map(str.isprintable, steps))
    assert "actor/kl_loss:" in steps[-1]


@pytest.mark.slow
def test_a_rehearsal_uses_both_hosts(cluster, tmp_path, tiny_model):
    line = ["--rehearse", *letter_task(tmp_path, tiny_model()), RAY, "trainer.nnodes=4"]
    done = cluster.head.run(
        *command("doctor", *line), cwd=tmp_path, env={"RAY_ADDRESS": f"{cluster.head.address}:6379"}
    )
    assert "2 node(s) x 1 CPU" in done.stdout and "more than 2 node(s)" in done.stdout
    assert not list(tmp_path.glob("rehearsal-*"))


@pytest.mark.slow
def test_sft_across_both_hosts(cluster, tmp_path, tiny_model):
    line = [
        *sft_task(tmp_path, tiny_model()),
        RAY,
        "trainer.nnodes=2",
        "trainer.total_training_steps=8",
    ]
    cluster.head.run(
        *command("main_sft", *line),
        cwd=tmp_path,
        env={"RAY_ADDRESS": f"{cluster.head.address}:6379"},
    )
    before, after = series(read_metrics(tmp_path), "val/loss")
    assert after < before / 2
    assert (tmp_path / "run" / "global_step_8" / "actor" / "shards" / "__1_0.distcp").is_file()


@pytest.mark.slow
def test_a_node_that_has_not_joined_is_awaited_and_named(cluster, tmp_path, tiny_model):
    options = [
        "trainer.nnodes=3",
        "trainer.ray_wait_register_center_timeout=20",
        f"trainer.default_local_dir={tmp_path}/run",
    ]
    done = cluster.head.run(
        *submission(tmp_path / "job", tiny_model(), *options), cwd=tmp_path / "job", check=False
    )
    for part in ("Waiting for devices", "missing after 20 s", "1 node(s) have not joined"):
        assert part in done.stdout


@pytest.mark.slow
def test_a_lost_node_is_replaced(cluster, tmp_path, tiny_model):
    runs = []
    for name in ("undisturbed", "disturbed"):
        options = [
            f"trainer.default_local_dir={tmp_path}/{name}/run",
            "trainer.total_training_steps=40",
            "trainer.save_freq=2",
        ]
        line = submission(tmp_path / "job", tiny_model(), *options)
        job = cluster.head.start(
            *line, cwd=tmp_path / "job", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
        )
        if name == "disturbed":
            wait_until((tmp_path / name / "run" / "global_step_2").exists)
            cluster.other.kill_processes()
            cluster.join()
        output = job.communicate(timeout=400)[0]
        assert job.returncode == 0, output
        runs.append(read_metrics(tmp_path / name))
    assert runs[1][40]["training/restarts"] == 1
    assert series(runs[0], "actor/grad_norm") == series(runs[1], "actor/grad_norm")


@pytest.mark.slow
def test_a_lost_host_of_separate_engines_is_replaced_without_a_restart(
    cluster, tmp_path, tiny_model
):
    options = ["trainer={nnodes:1,total_training_steps:60,v1:{trainer_mode:separate_async}}"]
    line = submission(
        tmp_path / "job", tiny_model(), *options, f"trainer.default_local_dir={tmp_path}/run"
    )
    job = cluster.head.start(
        *line, cwd=tmp_path / "job", stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    wait_until((tmp_path / "run" / "samples" / "step_3.json.gz").exists, 200)
    hosts = {
        host.address: [process.name() for process in host.processes()]
        for host in (cluster.head, cluster.other)
    }
    for names in hosts.values():
        assert sum(name.startswith("ray::Worker") for name in names) == 1, hosts
    cluster.other.kill_processes()
    cluster.join()
    output = job.communicate(timeout=400)[0]
    assert job.returncode == 0, output
    assert "replica 0 is lost" in output, output
    assert "replica 0 is back" in output, output
    metrics = read_metrics(tmp_path)
    assert not metrics[60].get("training/restarts")
    assert series(metrics, GAP)[0] < 1e-3
    assert sum(series(metrics, "training/trained_groups")) == 60 * 7
