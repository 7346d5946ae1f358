"""Whole runs with the settings of large ones."""

import pytest
import torch

from single_controller.ray import WorkerError
from tests.support.launches import (
    ACTOR,
    ROLLOUT,
    assert_reward_rises,
    job_of,
    letter_task,
    read_metrics,
    resumed_copy,
    series,
)
from tests.support.models import stopping_often
from trainer.launch import launch
from workers.colocated import ColocatedWorker

pytestmark = pytest.mark.usefixtures("ray_cluster")
PARTIAL = [f"{ROLLOUT}.partial.enable=true", "data.max_response_length=16", f"{ROLLOUT}.n=4"]


class Cramped(ColocatedWorker):
    """Its second rank makes a real allocation fail in a large pass."""

    def _admit(self, role, model):
        def allocate(_, arguments):
            if self.rank and arguments[0].input_ids.numel() > int(self.config.trainer.group_name):
                torch.empty(2**60, dtype=torch.uint8)

        model.module.register_forward_pre_hook(allocate)
        super()._admit(role, model)


@pytest.mark.slow
def test_running_out_of_memory_in_step_1_halves_the_budget(tmp_path, tiny_model, messages):
    line = [*letter_task(tmp_path, tiny_model()), "trainer={n_gpus_per_node:2,total_training_steps:1,gpu_memory_gb:80}"]
    launch(job_of(*line, f"{ACTOR}.ppo_max_token_len_per_gpu=64", "trainer.group_name=32"), Cramped)
    assert "Rank 1 ran out of memory in update_actor" in messages.text and "per_gpu=32." in messages.text
    assert "Planned for 80 GiB a device" in messages.text
    launch(job_of(*line, f"trainer.default_local_dir={tmp_path}/roomy/run"))
    cramped, roomy = read_metrics(tmp_path)[1], read_metrics(tmp_path / "roomy")[1]
    assert (cramped["training/restarts"], cramped["actor/grad_norm"]) == (
        1,
        pytest.approx(roomy["actor/grad_norm"], rel=1e-5),
    )


@pytest.mark.slow
def test_a_sequence_that_never_fits_ends_the_run(tmp_path, tiny_model):
    line = [
        *letter_task(tmp_path, tiny_model()),
        "trainer={n_gpus_per_node:2,group_name:1}",
        f"{ACTOR}.ppo_max_token_len_per_gpu=2",
    ]
    with pytest.raises(WorkerError, match=r"(?s)allocate memory.*--gpu-memory"):
        launch(job_of(*line), Cramped)


def test_partial_rollouts_learn_and_resume_with_their_backlog(tmp_path, tiny_model):
    line = [*letter_task(tmp_path, stopping_often(tmp_path, tiny_model())), *PARTIAL, "trainer.save_freq=13"]
    launch(job_of(*line))
    metrics = read_metrics(tmp_path)
    assert_reward_rises(metrics)
    assert series(metrics, "partial/groups_put_off") == [4] * 15 + [0]
    assert 1 <= max(series(metrics, "partial/max_staleness")) <= 2
    assert max(series(metrics, "rollout_corr/rollout_is_max")) > 1.01, "older tokens are weighted"
    assert series(resumed_copy(line, tmp_path, 13), "actor/grad_norm") == series(metrics, "actor/grad_norm")[12:]


@pytest.mark.slow
def test_everything_at_once_on_four_workers_and_resumed_on_two(tmp_path, tiny_model):
    line = [
        *letter_task(tmp_path, stopping_often(tmp_path, tiny_model())),
        *PARTIAL,
        f"{ROLLOUT}.dynamic_dispatch=true",
    ]
    line += [f"{ACTOR}.ulysses_sequence_parallel_size=2", f"{ACTOR}.fsdp_config={{fsdp_size:2,offload_policy:true}}"]
    launch(job_of(*line, "trainer={n_gpus_per_node:4,total_training_steps:8}"))
    launch(job_of(*line, "trainer.n_gpus_per_node=2", f"{ACTOR}.fsdp_config.model_dtype=bf16"))
    assert_reward_rises(read_metrics(tmp_path))
