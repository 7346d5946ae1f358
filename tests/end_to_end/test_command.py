"""`python -m trainer.main_ppo` as a process of its own, with a private Ray."""

import ipaddress
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from transformers import AutoTokenizer

from config.errors import UserError
from rollout.engines.vllm.arguments import vllm_environment
from tests.support.launches import (
    ACTOR,
    GAP,
    LETTER_REWARD,
    RAY,
    ROLLOUT,
    ROOT,
    assert_reward_rises,
    command,
    letter_task,
    needs_vllm,
    read_metrics,
    run_command,
    series,
    train,
    wait_until,
)
from tests.support.libraries import install_broken_flash_attn
from tests.support.models import stock_model

# Loaded by every Python process of the run. It stops and records any attempt to reach another
# machine.
WATCHER = """
import sys

def watch(event, arguments):
    if event == "socket.getaddrinfo":
        host = arguments[0]
    elif event in ("socket.connect", "socket.sendto") and isinstance(arguments[1], tuple):
        host = arguments[1][0]
    else:
        return
    own_name = sys.modules["socket"].gethostname()
    if host not in (None, "", "localhost", "127.0.0.1", "::1", "0.0.0.0", own_name):
        with open({record!r}, "a") as record:
            print(event, host, sys.argv[0], file=record)
        raise OSError("no network in tests")

sys.addaudithook(watch)
"""
QUESTION = [{"role": "user", "content": "Say 1"}]
LOAD_IN_VLLM = f"""
import sys, vllm
engine = vllm.LLM(sys.argv[1], enforce_eager=True, max_model_len=64, kv_cache_memory_bytes=2**25)
[reply] = engine.chat({QUESTION}, vllm.SamplingParams(temperature=0, max_tokens=6))
print("reply:", reply.outputs[0].text)
"""


@needs_vllm
@pytest.mark.parametrize("has_vllm_cache", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_grpo_on_vllm_from_a_folder_with_the_users_own_modules(
    tmp_path, tiny_model, monkeypatch, messages, has_vllm_cache
):
    overrides = letter_task(
        tmp_path, tiny_model(), reward=f"import config\nassert config.MINE\n{LETTER_REWARD}"
    )
    (tmp_path / "config.py").write_text("MINE = True")
    for name in ("workers", "rollout"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('shadowed')")
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text(
        WATCHER.format(record=str(tmp_path / "contacts"))
    )
    (long_temp := tmp_path / ("t" * 120)).mkdir()
    overrides += [
        f"{ROLLOUT}.name=vllm",
        RAY,
        "trainer.n_gpus_per_node=2",
        f"{ROLLOUT}.tensor_model_parallel_size=2",
        "custom_reward_function.path=reward.py",
        "trainer.default_local_dir=run",
        "trainer.logger=[console,wandb]",
    ]
    environment = {
        "PYTHONPATH": f"{tmp_path}/site:{ROOT}",
        "HOME": str(tmp_path),
        "TMPDIR": str(long_temp),
    }
    # No compiler, a cache folder that cannot be written, and a flash-attn that was built for
    # another torch.
    environment |= {
        "FORCE_COLOR": "1",
        "PATH": str(long_temp),
        "CC": "/absent",
        "TORCHINDUCTOR_CACHE_DIR": "/proc/cache",
    }
    if has_vllm_cache:  # Otherwise each rank starts another vLLM, to inspect the model's class.
        environment["VLLM_CACHE_ROOT"] = os.getenv("VLLM_CACHE_ROOT", f"{Path.home()}/.cache/vllm")
    (long_temp / "lscpu").symlink_to(shutil.which("lscpu"))  # For vLLM's CPU build.
    install_broken_flash_attn(tmp_path / "site", "undefined symbol")
    segments = set(Path("/dev/shm").glob("psm_*"))
    result = run_command("main_ppo", *overrides, cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    # How often the driver says that it is waiting depends on the machine's load.
    lines = result.stderr.splitlines()
    said = [line for line in lines if not line.startswith(("Waiting for", "step "))]
    assert len(said) <= 20, result.stderr
    printed = (result.stdout + result.stderr).split("\n")
    assert all(map(str.isprintable, printed)), "no terminal, no control codes"
    assert "Cannot write to /proc/cache" in result.stderr
    assert "it was built for another torch" in result.stderr
    assert set(Path("/dev/shm").glob("psm_*")) <= segments
    assert not (tmp_path / "contacts").exists(), (tmp_path / "contacts").read_text()

    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert max(series(metrics, GAP)) < 1e-3
    steps = [line.split(" - ")[0] for line in result.stdout.splitlines()]
    assert steps == [f"step:{step}" for step in range(17)]
    short_lines = [line for line in lines if line.startswith("step ")]
    assert [" left" in line for line in short_lines] == [False, *[True] * 15, False]
    in_wandb = wandb_series(tmp_path / "run", "critic/score/mean")
    assert in_wandb == series(metrics, "critic/score/mean")
    assert json.loads((tmp_path / "run" / "run.json").read_text())["format"] == 2

    exported = tmp_path / "run" / "global_step_16" / "actor" / "huggingface"
    model = stock_model(exported)
    assert model.config.attention_dropout == 0.3
    tokenizer = AutoTokenizer.from_pretrained(exported)
    prompt = tokenizer.apply_chat_template(
        QUESTION, add_generation_prompt=True, return_tensors="pt"
    )
    [tokens] = model.generate(**prompt, max_new_tokens=6, do_sample=False)
    assert tokenizer.decode(tokens[-6:]).isalpha()

    monkeypatch.chdir(tmp_path)
    train(*overrides)
    assert "This run has finished, at step 16" in messages.text
    assert read_metrics(tmp_path) == metrics


@pytest.mark.slow
@needs_vllm
def test_stock_vllm_serves_the_trained_model(tmp_path, tiny_model):
    train(*letter_task(tmp_path, tiny_model()))
    exported = tmp_path / "run/global_step_16/actor/huggingface"
    environment = os.environ | vllm_environment("cpu") | {"TORCH_COMPILE_DISABLE": "1"}
    environment |= {"VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    line = [sys.executable, "-c", LOAD_IN_VLLM, exported]
    loaded = subprocess.run(line, env=environment, capture_output=True, text=True)
    assert loaded.stdout.partition("reply: ")[2][:6].isalpha(), loaded.stderr


def wandb_series(run_folder, name):
    from wandb.proto.wandb_internal_pb2 import Record

    # A .wandb file is a LevelDB log: a 7-byte header, then records in 32 KiB blocks.
    data = next(run_folder.glob("wandb/offline-run-*/*.wandb")).read_bytes()
    place, payload, values = 7, b"", []
    while place + 7 <= len(data):
        if (left := -place % 32768) and left < 7:
            place += left
            continue
        length, kind = int.from_bytes(data[place + 4 : place + 6], "little"), data[place + 6]
        payload, place = payload + data[place + 7 : place + 7 + length], place + 7 + length
        if kind in (1, 4):
            items, payload = Record.FromString(payload).history.item, b""
            values += [
                json.loads(item.value_json)
                for item in items
                if name in (item.key, *item.nested_key)
            ]
    return values


@contextmanager
def running_job(folder, model, *options):
    """Gives the driver, once it has logged a step, and all processes of the job."""
    overrides = [
        *letter_task(folder, model),
        RAY,
        "trainer.n_gpus_per_node=2",
        "trainer.total_epochs=9999",
    ]
    arguments = command("main_ppo", *overrides, "trainer.total_training_steps=null", *options)
    with (folder / "stderr").open("w") as stderr:
        driver = subprocess.Popen(
            arguments, stdout=subprocess.PIPE, stderr=stderr, text=True, start_new_session=True
        )
    processes = [psutil.Process(driver.pid)]
    try:
        assert any(line.startswith("step:1 ") for line in driver.stdout), stderr_of(folder)
        processes += processes[0].children(recursive=True)
        yield driver, processes
    finally:
        for process in processes:
            with suppress(psutil.Error):
                process.kill()


def stderr_of(folder):
    return (folder / "stderr").read_text()


def survivors(processes):
    time.sleep(1)
    return [
        process
        for process in processes
        if process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    ]


def test_the_job_listens_on_loopback_only_and_ctrl_c_leaves_no_process(tmp_path, tiny_model):
    with running_job(tmp_path, tiny_model()) as (driver, processes):
        listening = [
            (process.name(), connection.laddr.ip)
            for process in processes
            for connection in process.net_connections()
            if connection.status == "LISTEN"
        ]
        assert listening
        for name, address in listening:
            assert ipaddress.ip_address(address.removeprefix("::ffff:")).is_loopback, name
        os.killpg(driver.pid, signal.SIGINT)
        driver.communicate(timeout=60)
        assert (driver.returncode, survivors(processes)) == (130, [])
    assert "Traceback" not in stderr_of(tmp_path)


@pytest.mark.slow
def test_a_killed_worker_is_reported_with_rank_phase_and_cause(tmp_path, tiny_model):
    with running_job(tmp_path, tiny_model(), "trainer.max_restarts=0") as (driver, processes):
        pid = int((tmp_path / "run/logs/rank_1.log").read_text().split()[2])
        os.kill(pid, signal.SIGKILL)
        driver.communicate(timeout=30)
        assert (driver.returncode, survivors(processes)) == (1, [])
    [report] = [line for line in stderr_of(tmp_path).splitlines() if line.startswith("error:")]
    assert "rank 1 " in report
    assert " died in " in report
    assert "SIGKILL" in report


@pytest.mark.slow
@pytest.mark.parametrize("name", ["raylet", "gcs_server"])
def test_the_death_of_tandems_own_ray_is_survived_or_named(tmp_path, tiny_model, name):
    with running_job(tmp_path, tiny_model(), "trainer.save_freq=1") as (driver, processes):
        next(process for process in processes if process.name() == name).kill()
        if name == "raylet":
            assert any("training/restarts:1" in line for line in driver.stdout), stderr_of(tmp_path)
            processes += processes[0].children(recursive=True)
            driver.terminate()
        driver.communicate(timeout=30)
        assert (driver.returncode, survivors(processes)) == (75, []), stderr_of(tmp_path)
    if name == "gcs_server":
        assert "gcs_server process of Tandem's own Ray has died" in stderr_of(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("delay_s", [0, 1, 2, 3, 5, 8, 12])
def test_sigterm_while_the_workers_start_exits_with_75(tmp_path, tiny_model, delay_s):
    arguments = command(
        "main_ppo", *letter_task(tmp_path, tiny_model()), RAY, "trainer.total_training_steps=null"
    )
    with subprocess.Popen(
        arguments, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True
    ) as driver:
        assert any("Starting the workers" in line for line in driver.stderr)
        time.sleep(delay_s)
        processes = psutil.Process(driver.pid).children(recursive=True)
        driver.terminate()
        stderr = driver.communicate(timeout=60)[1]
    assert driver.returncode == 75, stderr
    assert "Traceback" not in stderr, stderr
    assert survivors(processes) == [], stderr


SLOW_ENGINE = """
import os, pathlib, time
from workers.generation import GenerationWorker

broadcast = GenerationWorker._broadcast

def slowly(worker, requests):
    if os.path.exists("{folder}/slow"):
        pathlib.Path("{folder}/in_rollout").touch()
        time.sleep(0.2)
    return broadcast(worker, requests)

GenerationWorker._broadcast = slowly
"""
ON_VLLM = [f"{ROLLOUT}.name=vllm", f"{ROLLOUT}.tensor_model_parallel_size=2"]


@pytest.mark.parametrize(
    ("number", "engine"),
    [(signal.SIGTERM, []), pytest.param(signal.SIGUSR1, ON_VLLM, marks=needs_vllm)],
)
@pytest.mark.slow
def test_a_signal_to_every_process_abandons_the_rollout_and_saves(
    tmp_path, tiny_model, number, engine
):
    """Once slowed, the rollout would take over a minute."""
    (tmp_path / "plugin.py").write_text(SLOW_ENGINE.format(folder=tmp_path))
    long = [
        "data.max_response_length=400",
        f"{ROLLOUT}.ignore_eos=true",
        f"{ROLLOUT}.n=2",
        "data.train_batch_size=2",
    ]
    options = [
        *long,
        *engine,
        f"trainer.plugins={tmp_path}/plugin.py",
        "trainer.val_before_train=false",
    ]
    with running_job(tmp_path, tiny_model(), *options) as (driver, processes):
        (tmp_path / "slow").touch()
        wait_until((tmp_path / "in_rollout").exists)
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)
        driver.communicate(timeout=30)
        assert (driver.returncode, survivors(processes)) == (75, []), stderr_of(tmp_path)
    last = max(read_metrics(tmp_path))
    assert f"Stopped by {number.name}. Step {last} is saved." in stderr_of(tmp_path)
    assert (tmp_path / "run" / "latest_checkpointed_iteration.txt").read_text() == str(last)


@pytest.mark.slow
def test_a_mistake_that_ray_finds_exits_with_status_2_and_one_line(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, tiny_model()), RAY, "trainer.device=cuda"]
    result = run_command("main_ppo", *line, env={"CUDA_VISIBLE_DEVICES": ""})
    assert result.returncode == 2
    assert "Traceback" not in result.stderr
    [report] = [line for line in result.stderr.splitlines() if line.startswith("error:")]
    assert "or set trainer.device=cpu" in report
    assert result.stderr.endswith(f"{report}\n")


@pytest.mark.parametrize(
    ("mistake", "cause"),
    [
        ("data.train_files=absent.parquet", "data.train_files: there is no file"),
        (f"{ACTOR}.optim.lrr=1", f"Did you mean {ACTOR}.optim.lr?"),
        ("trainer.device=cuda", "To train without one, set trainer.device=cpu"),
        ("trainer.n_gpus_per_node=2", "each device needs a process of its own"),
    ],
)
def test_a_mistake_is_one_problem_of_one_line(tmp_path, tiny_model, monkeypatch, mistake, cause):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    with pytest.raises(UserError) as error:
        train(*letter_task(tmp_path, tiny_model()), mistake)
    [problem] = error.value.problems
    assert cause in problem and "\n" not in problem
