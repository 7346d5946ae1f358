"""Whole runs in the asynchronous modes, with real processes and real faults."""

import signal
import subprocess

import numpy as np
import psutil
import pytest

from benchmarks.driver import started
from config.errors import RunError
from rollout.engines.base import Sampling
from tandem_internal.paths import by_step
from tests.support.faults import dying_replica, freeze
from tests.support.launches import (
    ACTOR,
    GAP,
    MODEL,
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
from tests.support.models import stopping_often, write_classifier
from tests.support.tasks import (
    COLOCATED,
    SEPARATE,
    STALENESS,
    UNEVEN,
    image_task,
    uneven_task,
    waiting_agent,
)
from tests.support.versions import assert_each_version_has_its_log_probs
from tests.support.workers import RecordingWorker, config_for
from tests.workers.test_weight_sync import EPISODES
from trainer import doctor
from trainer.storage.buffer_file import read_buffer
from trainer.storage.checkpoint import Checkpoint
from trainer.storage.episode_files import SavedStep

SLOW = pytest.mark.slow
HOLDING_REWARD = """
import pathlib, time

def compute_score(solution_str):
    folder = pathlib.Path(__file__).parent
    if (folder / "run/episodes/step_8.npz").exists() and len(list(folder.glob("engine_*"))) < 3:
        time.sleep(0.5)
    return sum(character.isascii() and character.isalpha() for character in solution_str) / 6
"""


def assert_each_prompt_is_trained_or_filtered_once(folder):
    metrics, run = read_metrics(folder), folder / "run"
    batches = [
        SavedStep.read(run / "episodes" / f"step_{step}.npz").episodes for step in metrics if step
    ]
    trained = [group_id for batch in batches for group_id in batch.prompts]
    left_out = sum(
        sum(series(metrics, f"training/filter_groups/{name}_samples"))
        for name in ("evicted", "surplus")
    )
    left_out += sum(series(metrics, "rollout_budget/skipped_prompts"))
    progress = Checkpoint.open(by_step(run)[max(metrics)], []).record.progress
    assert len(set(trained)) == len(trained) == progress.prompts_drawn - left_out
    assert progress.backlog.draws == []
    return batches


@pytest.mark.slow
def test_agents_are_paused_through_updates_with_dynamic_sampling_and_resumed_in_sync(
    tmp_path, tiny_model, messages
):
    line = [
        *uneven_task(tmp_path, tiny_model()),
        *waiting_agent(tmp_path),
        "algorithm.filter_groups.enable=true",
        "custom_reward_function.path=null",
        "trainer.v1.sampler.max_off_policy_threshold=4",
        "trainer={save_freq:6,test_freq:5}",
    ]
    train(*line, *COLOCATED, "trainer.total_training_steps=12")
    metrics = read_metrics(tmp_path)
    batches = assert_each_prompt_is_trained_or_filtered_once(tmp_path)
    assert_reward_rises(metrics)
    assert 1 <= max(series(metrics, STALENESS)) <= 3 and series(metrics, GAP)[0] < 1e-3
    assert sum(series(metrics, "training/filter_groups/evicted_samples")) > 0
    assert max(series(metrics, "rollout_corr/rollout_is_max")) > 1.01, "older tokens are weighted"
    assert max(series(metrics, "timing_s/agent_loop/tool_calls/max")) >= 1
    # Some episode got its tool's answer only after an update: the tokens on either side of it
    # differ in version.
    rows = [
        pair
        for batch in batches
        for pair in zip(*map(batch.split, (batch.weight_versions, batch.mask)), strict=True)
    ]
    assert any((np.diff(versions)[mask[:-1] & ~mask[1:]] > 0).any() for versions, mask in rows)
    for side in ("trainer", "generation"):
        assert all(0 <= share <= 1 for share in series(metrics, f"perf/idle_share/{side}"))
    assert "By these timings" in messages.text and "gap between" not in messages.text

    checkpoint = Checkpoint.open(tmp_path / "run" / "global_step_6", [])
    stored = read_buffer(checkpoint)
    assert len(stored) and all(trace.replies for trace in stored.traces)
    again = [
        f"trainer.resume_from_path={checkpoint.folder}",
        f"trainer.default_local_dir={tmp_path}/again/run",
    ]
    train(*line, *again, "trainer.total_training_steps=8", "algorithm.filter_groups.enable=false")
    first = SavedStep.read(tmp_path / "again/run/episodes/step_7.npz").episodes
    assert list(first.prompts) == checkpoint.record.progress.backlog.draws
    for episode_id, tokens in zip(stored.ids, stored.split(stored.token_ids), strict=True):
        assert first.take(first.ids == episode_id).token_ids.tolist() == tokens.tolist()


@pytest.mark.slow
def test_a_replica_that_is_killed_during_a_transfer_is_replaced_while_training_goes_on(
    ray_cluster, tmp_path, tiny_model, messages
):
    line = [
        *uneven_task(tmp_path, tiny_model()),
        *SEPARATE,
        f"{ROLLOUT}.n_gpus_per_node=2",
        "trainer.test_freq=7",
    ]
    # The reward holds the run up from step 8, until the new replica has started its engine.
    (tmp_path / "reward.py").write_text(HOLDING_REWARD)
    train(
        *line, "trainer.total_training_steps=20", worker_class=dying_replica(tmp_path, transfer=4)
    )
    metrics = read_metrics(tmp_path)
    assert_each_prompt_is_trained_or_filtered_once(tmp_path)
    assert_reward_rises(metrics)
    assert "is lost" in messages.text
    assert "died in sync_weights" in messages.text
    assert "is back" in messages.text
    assert not metrics[20].get("training/restarts")
    assert series(metrics, GAP)[0] < 1e-3 and 1 <= max(series(metrics, STALENESS)) <= 7
    assert metrics[20]["perf/devices"] == 3


@SLOW
@pytest.mark.parametrize(
    ("engine", "parallel", "options"),
    [
        ("hf", 1, [f"{MODEL}.lora_rank=4"]),
        pytest.param("vllm", 1, [], marks=needs_vllm),
        pytest.param("vllm", 2, [], marks=needs_vllm),
    ],
)
def test_weights_in_flight_are_the_trainers(
    ray_cluster, tmp_path, tiny_model, engine, parallel, options
):
    layout = [
        "trainer.n_gpus_per_node=2",
        f"{ROLLOUT}={{name:{engine},tensor_model_parallel_size:{parallel}}}",
    ]
    config = config_for(
        tiny_model(), *SEPARATE, *layout, *options, f"trainer.default_local_dir={tmp_path}"
    )
    with started(config, tmp_path, RecordingWorker) as workers:
        assert_each_version_has_its_log_probs(workers, EPISODES, Sampling(32, tuple(range(16))))


@pytest.mark.slow
def test_an_agent_loop_that_blocks_its_thread_has_a_deadline(tmp_path, tiny_model):
    (tmp_path / "agent.py").write_text("import time\nasync def run(row, talk):\n    time.sleep(3)")
    line = [
        *letter_task(tmp_path, tiny_model()),
        f"{ROLLOUT}.agent={{path:'{tmp_path}/agent.py',timeout_s:0.5}}",
        "trainer.val_before_train=false",
        "data.train_batch_size=1",
        f"{ROLLOUT}.n=1",
    ]
    with pytest.raises(RunError, match=r"The agent ran for 0.5 s without generating"):
        train(*line)


COMBINATIONS = {
    "ppo, lora and a reward model": [
        "reward_model.enable=true",
        "algorithm.filter_groups.enable=true",
        "algorithm.adv_estimator=gae",
        f"{MODEL}.lora_rank=4",
        f"{ACTOR}.use_kl_loss=true",
    ],
    "sdpo": [
        f"{ACTOR}.policy_loss.loss_mode=sdpo",
        f"{ACTOR}.self_distillation.success_reward_threshold=0.1",
    ],
    "remax and drop": [
        "algorithm.adv_estimator=remax",
        "trainer.v1.sampler={max_off_policy_threshold:2,max_off_policy_strategy:drop}",
    ],
    "images and a rollout budget": [
        f"{ACTOR}.policy_loss.loss_mode=dppo_tv",
        "algorithm.rollout_budget.enable=true",
    ],
}


@pytest.mark.parametrize("name", COMBINATIONS)
@pytest.mark.parametrize(
    "mode", [COLOCATED, pytest.param(SEPARATE, marks=SLOW)], ids=["colocated", "separate"]
)
def test_it_combines(request, tmp_path, tiny_model, mode, name):
    if "images" in name:
        line = [*image_task(tmp_path, stopping_often(tmp_path, tiny_model("qwen3_vl"))), *UNEVEN]
    else:
        line = uneven_task(tmp_path, tiny_model())
    if "reward model" in name:
        line.append(f"reward_model.model.path={write_classifier(tmp_path / 'classifier')}")
    if mode is SEPARATE:
        request.getfixturevalue("ray_cluster")
    train(
        *line,
        *mode,
        *COMBINATIONS[name],
        "data.train_batch_size=4",
        "trainer.total_training_steps=4",
    )
    metrics = read_metrics(tmp_path)
    assert series(metrics, GAP)[0] < 1e-3 and min(series(metrics, "actor/grad_norm")) > 0
    assert max(series(metrics, STALENESS)) >= 1
    if "drop" not in name:
        assert_each_prompt_is_trained_or_filtered_once(tmp_path)


@SLOW
@needs_vllm
@pytest.mark.parametrize(
    ("mode", "devices"),
    [(COLOCATED, "trainer"), (SEPARATE, ROLLOUT)],
    ids=["colocated", "separate"],
)
def test_an_agent_on_tensor_parallel_vllm(ray_cluster, tmp_path, tiny_model, mode, devices):
    line = [
        *uneven_task(tmp_path, tiny_model()),
        *waiting_agent(tmp_path),
        *mode,
        RAY,
        f"{devices}.n_gpus_per_node=2",
        "trainer.v1.sampler={max_off_policy_threshold:2,max_off_policy_strategy:drop}",
    ]
    train(
        *line,
        f"{ROLLOUT}={{name:vllm,tensor_model_parallel_size:2}}",
        "trainer.total_training_steps=6",
    )
    metrics = read_metrics(tmp_path)
    assert series(metrics, GAP)[0] < 1e-3 and max(series(metrics, STALENESS)) == 1


@SLOW
def test_the_only_replica_freezes_during_a_transfer_and_is_waited_for(
    ray_cluster, tmp_path, tiny_model, messages
):
    line = [
        *uneven_task(tmp_path, tiny_model()),
        *SEPARATE,
        "trainer={total_training_steps:6,stall_timeout_s:20}",
    ]
    train(*line, worker_class=dying_replica(tmp_path, 3, freeze, first_replacement_fails=True))
    assert_each_prompt_is_trained_or_filtered_once(tmp_path)
    for part in ("replica 0 is lost", "device is faulty", "replica 0 is back"):
        assert part in messages.text


@SLOW
def test_an_exception_in_a_replica_ends_the_run_with_the_last_step_saved(
    ray_cluster, tmp_path, tiny_model
):
    with pytest.raises(
        RunError, match=r"Generation replica 0: .*failed in sync_weights: ZeroDivisionError"
    ):
        train(
            *uneven_task(tmp_path, tiny_model()),
            *SEPARATE,
            worker_class=dying_replica(tmp_path, 3, lambda: 1 / 0),
        )
    assert list(by_step(tmp_path / "run")) == [2]


@SLOW
def test_a_run_is_killed_then_stopped_and_ends_in_another_mode(tmp_path, tiny_model):
    line = [
        *uneven_task(tmp_path, tiny_model()),
        "algorithm.filter_groups.enable=true",
        "trainer.save_freq=3",
        "trainer={total_training_steps:60,total_epochs:999}",
        f"{ACTOR}.optim.lr=1e-4",
    ]
    for step, number, status in ((6, signal.SIGKILL, -9), (15, signal.SIGTERM, 75)):
        with subprocess.Popen(
            command("main_ppo", *line, *SEPARATE), stdout=subprocess.DEVNULL
        ) as driver:
            wait_until((tmp_path / "run" / f"global_step_{step}").exists)
            children = psutil.Process(driver.pid).children(recursive=True)
            workers = [child for child in children if child.name().startswith("ray::Worker")]
            driver.send_signal(number)
            assert driver.wait(60) == status
        alive = psutil.wait_procs(workers, 30)[1]
        assert len(workers) == 2
        assert all(worker.status() == psutil.STATUS_ZOMBIE for worker in alive)
    train(*line, *COLOCATED)
    batches = assert_each_prompt_is_trained_or_filtered_once(tmp_path)
    for step, batch in enumerate(batches, 1):
        assert step - 8 <= batch.weight_versions.min() <= batch.weight_versions.max() < step


@SLOW
def test_on_simulated_gpus_with_offload(tmp_path, tiny_model):
    hook = "{worker_process_setup_hook:tests.support.simulated_cuda.install_for_good}"
    line = [
        *uneven_task(tmp_path, tiny_model()),
        *SEPARATE,
        "trainer={device:cuda,total_training_steps:3}",
        f"+ray_kwargs.ray_init={{num_gpus:3,runtime_env:{hook}}}",
        f"{ACTOR}.fsdp_config.param_offload=true",
    ]
    done = run_command(
        "main_ppo", *line, "trainer.n_gpus_per_node=2", env={"PYTHONPATH": str(ROOT)}
    )
    assert done.returncode == 2 and "Wanted 4 GPU(s); found 3" in done.stderr, done.stderr
    line += ["trainer.n_gpus_per_node=2", f"{ROLLOUT}.n_gpus_per_node=1"]
    done = run_command("main_ppo", *line, env={"PYTHONPATH": str(ROOT)})
    assert done.returncode == 0, done.stderr
    assert series(read_metrics(tmp_path), GAP)[0] < 1e-3


@SLOW
def test_the_doctor_checks_and_rehearses_both_pools(ray_cluster, tmp_path, tiny_model, capsys):
    line = [*letter_task(tmp_path, tiny_model()), *SEPARATE, f"{ROLLOUT}.n_gpus_per_node=2"]
    doctor.main(line)
    assert "2 more generate, as 2 replica(s)" in capsys.readouterr().out
    doctor.main(["--rehearse", *line])
    printed = capsys.readouterr().out
    assert "and 1 to generate" in printed and "more than 1 device(s) that only generate" in printed
    assert "went through training, validation, save, resume" in printed
