"""However a run is stopped, it goes on to the result of an undisturbed one."""

import json
import os
import shutil
import signal
import subprocess
import threading
import time

import pytest
import torch
from safetensors.torch import load_file

from config.errors import RunError, TemporaryError, UserError
from single_controller.ray import WorkerError
from tandem_internal.machine import STOP_SIGNALS
from tandem_internal.paths import by_step
from tests.support.faults import SLOW_SAVES, die, faulty_worker, freeze
from tests.support.launches import ACTOR, MODEL, job_of, letter_task, read_metrics, series
from tests.support.models import EOS, stock_model
from trainer import export
from trainer.run.launch import launch

pytestmark = pytest.mark.usefixtures("ray_cluster")
SCORE = "val-core/letters/acc/mean@1"
# An epoch has 3 steps. Everything that has state is on.
OPTIONS = [
    "algorithm={adv_estimator:gae,use_kl_in_reward:true}",
    "algorithm.kl_ctrl={type:adaptive,horizon:100,kl_coef:0.1}",
    f"{ACTOR}={{ppo_mini_batch_size:4,ppo_epochs:2,shuffle:true}}",
    f"{ACTOR}.optim.lr_scheduler_type=cosine",
    "critic.optim.lr=1e-3",
    "trainer={launcher:ray,n_gpus_per_node:2,total_training_steps:5,test_freq:2,critic_warmup:2}",
]
COMPARED = (
    "critic/score/mean",
    "critic/vf_loss",
    "actor/grad_norm",
    "actor/reward_kl_penalty_coeff",
    "actor/lr",
    SCORE,
)


@pytest.fixture(scope="module")
def job(tiny_model):
    return lambda folder, *options: job_of(*letter_task(folder, tiny_model()), *OPTIONS, *options)


@pytest.fixture(scope="module")
def undisturbed(job, tmp_path_factory):
    folder = tmp_path_factory.mktemp("undisturbed")
    judge = "{api_key:hunter2,url:'a://b:hunter2@c'}"
    secret = f"+custom_reward_function.reward_kwargs.extra_info={{token:hunter2,judges:[{judge}]}}"
    launch(job(folder, "trainer.save_freq=1", f"trainer.best_metric={SCORE}", secret))
    return folder


@pytest.fixture(autouse=True)
def signal_handlers():
    yield
    for number in STOP_SIGNALS:
        signal.signal(number, signal.SIG_DFL)


def weights(folder, step=5):
    return load_file(folder / f"run/global_step_{step}/actor/huggingface/model.safetensors")


def assert_same_result(folder, undisturbed):
    for name in COMPARED:
        assert series(read_metrics(folder), name) == series(read_metrics(undisturbed), name), name
    torch.testing.assert_close(weights(folder), weights(undisturbed), rtol=0, atol=0)


@pytest.mark.slow
def test_stopped_by_signals_and_resumed_across_an_epochs_end(job, undisturbed, tmp_path, messages):
    driver = os.getpid()

    def stop():
        os.kill(driver, signal.SIGUSR1)
        time.sleep(2)

    # The first stop comes during an update, which is finished. The second abandons a rollout.
    worker = faulty_worker(tmp_path, {("forward_backward critic", 1): stop, ("generate", 4): stop})
    for saved in (1, 3):
        with pytest.raises(TemporaryError, match=f"Stopped by SIGUSR1. Step {saved} is saved"):
            launch(job(tmp_path), worker)
    launch(job(tmp_path))
    assert_same_result(tmp_path, undisturbed)
    assert list(by_step(tmp_path / "run")) == [5, 3]
    records = [
        json.loads(file.read_text())
        for file in tmp_path.glob("run/**/*.json")
        if file.stem in ("run", "checkpoint")
    ]
    assert len({record["run_id"] for record in records}) == 1

    launch(job(tmp_path))
    assert messages.messages[-1].startswith("This run has finished, at step 5.")


@pytest.mark.slow
def test_another_number_of_workers_a_new_rate_and_a_truncated_shard(
    job, undisturbed, tiny_model, tmp_path, messages
):
    shutil.copytree(undisturbed / "run", tmp_path / "run")
    shard = tmp_path / "run" / "global_step_5" / "critic" / "shards" / "__1_0.distcp"
    os.truncate(shard, shard.stat().st_size - 1)
    with pytest.raises(UserError, match="has other weights"):
        launch(job(tmp_path, f"{MODEL}.path={tiny_model('qwen2')}"))
    moved = shutil.copytree(tiny_model(), tmp_path / "moved")
    launch(
        job(
            tmp_path,
            "trainer={launcher:local,n_gpus_per_node:1}",
            "critic.optim.lr=0.25",
            f"{MODEL}.path={moved}",
        )
    )
    assert any(f"{shard} has " in line for line in messages.messages)
    assert "  changed: critic.optim.lr: 0.001 -> 0.25" in messages.messages
    found, expected = read_metrics(tmp_path)[5], read_metrics(undisturbed)[5]
    assert found["critic/lr"] == 0.25
    for name in (
        "critic/score/mean",
        "prompt_length/mean",
        "critic/values/mean",
        "actor/grad_norm",
    ):
        assert found[name] == pytest.approx(expected[name], rel=1e-3)
    torch.testing.assert_close(weights(tmp_path), weights(undisturbed), rtol=0, atol=1e-4)


def test_export_the_best_model_and_validation_of_a_checkpoint(job, undisturbed, tmp_path):
    run, metrics = undisturbed / "run", read_metrics(undisturbed)
    export.main([str(run), str(tmp_path / "last")])
    exported = load_file(tmp_path / "last" / "model.safetensors")
    assert {tensor.dtype for tensor in exported.values()} == {torch.bfloat16}
    torch.testing.assert_close(
        exported, weights(undisturbed), rtol=2**-7, atol=0, check_dtype=False
    )
    assert stock_model(tmp_path / "last").generation_config.eos_token_id == EOS
    assert (tmp_path / "last" / "chat_template.jinja").is_file()
    with pytest.raises(UserError, match="exists already"):
        export.main([str(run), str(tmp_path / "last")])

    step = max((2, 4, 5), key=lambda step: metrics[step][SCORE])
    export.main([str(run / f"global_step_{step}"), str(tmp_path / "best"), "--dtype=fp32"])
    [best] = run.glob("best_step_*")
    expected = (tmp_path / "best/model.safetensors").read_bytes()
    assert (best / "model.safetensors").read_bytes() == expected

    launch(job(undisturbed, "trainer={val_only:true,launcher:local,n_gpus_per_node:1}"))
    validation = json.loads((run / "val_only/metrics.jsonl").read_text())["data"]
    assert validation[SCORE] == metrics[5][SCORE]
    assert read_metrics(undisturbed) == metrics
    for file in run.rglob("*"):
        assert not file.is_file() or b"hunter2" not in file.read_bytes(), file


def die_while_idle():
    threading.Timer(0.01, die).start()


EACH_PHASE = {
    ("sync_weights", 2): die,
    ("generate", 2): die,
    ("forward actor", 3): die,
    ("forward ref", 3): die,
    ("forward critic", 4): die,
    ("forward_backward critic", 4): die,
    ("start_checkpoint", 4): die,
    ("status", 5): die_while_idle,
    ("optim_step actor", 5): freeze,
    ("export", 6): die,
}


@pytest.mark.parametrize(
    ("faults", "options"),
    [
        (
            {("forward_backward actor", 2): die, ("generate", 5): freeze},
            ["trainer.save_freq=3", "trainer.max_restarts=1"],
        ),
        pytest.param(
            EACH_PHASE, ["trainer.save_freq=1", "trainer.max_restarts=9"], marks=pytest.mark.slow
        ),
    ],
)
def test_recovery_from_dead_and_frozen_workers(
    job, undisturbed, tmp_path, messages, faults, options
):
    launch(job(tmp_path, *options, "trainer.stall_timeout_s=8"), faulty_worker(tmp_path, faults))
    assert_same_result(tmp_path, undisturbed)
    assert sum("Starting new workers" in line for line in messages.messages) == len(faults)
    assert read_metrics(tmp_path)[5]["training/restarts"] == sum(step <= 5 for _, step in faults)


@pytest.mark.slow
def test_an_exception_is_not_retried_and_a_save_under_way_is_finished(job, tmp_path, messages):
    (tmp_path / "slow_saves.py").write_text(SLOW_SAVES)
    config = job(
        tmp_path,
        "trainer.n_gpus_per_node=1",
        "trainer.save_freq=1",
        f"trainer.plugins={tmp_path}/slow_saves.py",
    )
    with pytest.raises(WorkerError, match="failed in generate: ZeroDivisionError"):
        launch(config, faulty_worker(tmp_path, {("generate", 2): lambda: 1 / 0}))
    assert not any("Starting new workers" in line for line in messages.messages)
    assert list(by_step(tmp_path / "run")) == [1]


@pytest.mark.slow
def test_restarts_are_bounded(job, tmp_path):
    worker = faulty_worker(tmp_path, {("generate", 2): die, ("forward_backward actor", 2): die})
    with pytest.raises(RunError, match=r"The 1 restart.* are used up"):
        launch(job(tmp_path, "trainer.n_gpus_per_node=1", "trainer.max_restarts=1"), worker)


@pytest.mark.slow
def test_a_full_disk_costs_neither_the_previous_checkpoint_nor_the_run(
    job, undisturbed, tmp_path, messages
):
    (run := tmp_path / "run").mkdir()
    mount = ["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", run]
    if subprocess.run(mount, capture_output=True).returncode:
        pytest.skip("mounting a small file system needs root")

    def fill():
        assert (run / "global_step_2").exists()
        (run / "filler").write_bytes(bytes(shutil.disk_usage(run).free - 2**20))

    def free():
        assert (list(by_step(run)), list(run.glob(".*partial"))) == ([2], [])
        (run / "filler").unlink()

    try:
        worker = faulty_worker(
            tmp_path, {("start_checkpoint", 3): fill, ("start_checkpoint", 4): free}
        )
        launch(
            job(tmp_path, "trainer.save_interval_s=0.001", "trainer.max_actor_ckpt_to_keep=1"),
            worker,
        )
        assert sum("No space left on device" in line for line in messages.messages) == 1
        assert list(by_step(run)) == [5]
        assert_same_result(tmp_path, undisturbed)
    finally:
        subprocess.run(["umount", "--lazy", run], check=True)
