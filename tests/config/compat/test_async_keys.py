"""verl's three ways to ask for asynchronous training, by the values that they lead to."""

import pytest

from config.errors import UserError
from tests.support.launches import ACTOR, REQUIRED, ROLLOUT, job_of
from trainer.checks.settings import setting_notes
from trainer.slurm import _slurm_overrides

MODE = "trainer.v1.trainer_mode"
SEPARATE = [f"{MODE}=separate_async", "trainer.n_gpus_per_node=4"]
SYNC_STEP = "trainer.v1.separate_async.parameter_sync_step"
FULLY_ASYNC = ["--config-name=fully_async_ppo_trainer", "trainer.n_gpus_per_node=4"]


def job(*arguments):
    return job_of(*REQUIRED, *arguments)


def test_the_defaults_of_each_mode(monkeypatch):
    monkeypatch.setenv("MODE", "sync")
    modes = [job(f"{MODE}=${{oc.env:MODE}}"), job(f"{MODE}=colocate_async"), job(*SEPARATE)]
    found = [
        (
            one.correction.rollout_is,
            one.mode.groups_in_flight,
            one.mode.max_staleness,
            one.rollout.devices,
        )
        for one in modes
    ]
    assert found == [(None, 1024, 0, 0), ("token", 2048, 7, 0), ("token", 3072, 7, 4)]
    assert (
        job(*SEPARATE, "algorithm.rollout_correction.rollout_is=null").correction.rollout_is is None
    )
    assert not [note for config in modes for note in setting_notes(config)]


def test_the_sync_step_sizes_the_mini_batch():
    config = job(*SEPARATE, "data.train_batch_size=64", f"{SYNC_STEP}=4")
    assert (config.actor.ppo_mini_batch_size, config.critic.ppo_mini_batch_size) == (16, 16)


def test_one_step_off():
    line = ["trainer.n_gpus_per_node=6", "rollout.nnodes=1", "rollout.n_gpus_per_node=2"]
    config = job(
        "--config-name=one_step_off_ppo_trainer", *line, "actor_rollout_ref.hybrid_engine=False"
    )
    assert (config.has_separate_engines, config.rollout.devices, config.mode.max_staleness) == (
        True,
        2,
        1,
    )
    assert config.correction.bypass_mode and not list(setting_notes(config))


def test_fully_async():
    line = [
        "data.train_batch_size=0",
        f"{ACTOR}.ppo_mini_batch_size=32",
        "rollout.total_rollout_steps=51200",
    ]
    line += ["async_training={require_batches:4,staleness_threshold:0.1,partial_rollout:true}"]
    config = job(*FULLY_ASYNC, *line)
    assert config.data.train_batch_size == 512
    assert config.trainer.total_training_steps == 100
    assert config.rollout.devices == 8
    assert (config.mode.groups_in_flight, config.correction.bypass_mode) == (1024, True)
    assert (
        job(*FULLY_ASYNC, *line, "async_training.staleness_threshold=2").mode.groups_in_flight
        == 3 * 512
    )
    assert job(*FULLY_ASYNC, *line, "async_training.staleness_threshold=0").mode.max_staleness == 0


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        (["actor_rollout_ref.hybrid_engine=false"], f"only generate. Set {MODE}=separate_async"),
        (
            [f"{MODE}=colocate_async", f"{ROLLOUT}.nnodes=1"],
            f"only generate. Set {MODE}=separate_async",
        ),
        ([*SEPARATE, f"{ROLLOUT}.nnodes=0"], "nnodes to 1 or more"),
        ([f"{MODE}=separate_async"], "divides the GPUs"),
        ([f"{MODE}=separate_async", "trainer.launcher=local"], "a process for each side"),
        (
            [*SEPARATE, f"{ROLLOUT}={{nnodes:2,n_gpus_per_node:3,tensor_model_parallel_size:2}}"],
            "within a node",
        ),
        ([*SEPARATE, f"{SYNC_STEP}=3", f"{ACTOR}.ppo_mini_batch_size=256"], "3 x 256 is not 1024"),
        ([*SEPARATE, f"{SYNC_STEP}=many"], "must be a whole number"),
        ([*FULLY_ASYNC, "data.train_batch_size=64"], "a step of 1024 prompts. Set it to 0"),
        ([*FULLY_ASYNC, "async_training.partial_rollout=false"], "which Tandem does not offer"),
        (
            [*SEPARATE, "trainer.v1.separate_async.hybrid_rollout.enable_switch=true"],
            "which Tandem does not offer",
        ),
    ],
)
def test_what_cannot_work_is_refused(line, problem):
    with pytest.raises(UserError, match=problem):
        job(*line)


def test_tensor_parallelism_divides_the_devices_that_generate():
    assert job(
        *SEPARATE,
        "trainer.n_gpus_per_node=3",
        f"{ROLLOUT}={{n_gpus_per_node:2,tensor_model_parallel_size:2}}",
    )


def test_a_setting_of_another_mode_is_said_to_have_no_effect():
    notes = list(
        setting_notes(
            job(f"{MODE}=colocate_async", f"{SYNC_STEP}=4", f"{ROLLOUT}.partial.enable=true")
        )
    )
    found = [note.partition(" without ")[2] for note in notes]
    assert found == [f"{MODE}=separate_async.", f"{MODE}=sync."]


@pytest.mark.parametrize(
    ("nodes", "line", "expected"),
    [
        (1, [], (1, 4, 1, 4)),
        (3, ["trainer.n_gpus_per_node=6", f"{ROLLOUT}.n_gpus_per_node=2"], (3, 6, 3, 2)),
        (4, ["trainer.n_gpus_per_node=8", f"{ROLLOUT}.nnodes=3"], (1, 8, 3, 8)),
        (1, ["trainer.n_gpus_per_node=8"], None),
    ],
)
def test_a_slurm_job_is_divided_between_the_pools(monkeypatch, nodes, line, expected):
    monkeypatch.setenv("SLURM_GPUS_ON_NODE", "8")
    config = job(*SEPARATE, *line)
    if not expected:
        with pytest.raises(UserError, match="leaves none to train on"):
            _slurm_overrides(config, nodes)
        return
    config = config.with_values(_slurm_overrides(config, nodes))
    trainer, rollout = config.trainer, config.rollout
    assert (
        trainer.nnodes,
        trainer.n_gpus_per_node,
        rollout.nnodes,
        rollout.n_gpus_per_node,
    ) == expected


@pytest.mark.parametrize(("nodes", "expected"), [(1, (1, 1)), (3, (2, 1))])
def test_a_slurm_job_on_cpus_gives_generation_its_own_node_if_it_can(nodes, expected):
    config = job(f"{MODE}=separate_async", "trainer.device=cpu")
    config = config.with_values(_slurm_overrides(config, nodes))
    assert (config.trainer.nnodes, config.rollout.nnodes) == expected
