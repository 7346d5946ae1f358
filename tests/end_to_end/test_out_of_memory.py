"""Running out of memory leads to settings that need less, and to the same gradient."""

import pytest
import torch

from config.errors import RunError
from single_controller.base import Dispatch, register
from single_controller.base.errors import Fault, WorkerError, is_out_of_memory
from tests.support.launches import (
    ACTOR,
    MODEL,
    RAY,
    ROLLOUT,
    config_with,
    letter_task,
    read_metrics,
    train,
)
from tests.support.simulated_cuda import simulated_cuda
from trainer.algorithms.registry import roles_of
from trainer.memory.budgets import PlannedPass
from trainer.memory.out_of_memory import OutOfMemoryError
from workers.colocated import ColocatedWorker

BUDGET = f"{ACTOR}.ppo_max_token_len_per_gpu"
CHECKPOINTING = f"{MODEL}.enable_gradient_checkpointing"
ONE_STEP = "trainer={total_training_steps:1,val_before_train:false}"


def fail_to_allocate():
    torch.empty(2**60, dtype=torch.uint8)


def cramped(pass_tokens=10**9, requests=10**9):
    """A worker whose last rank makes a real allocation fail in a larger micro-batch or rollout."""

    class Cramped(ColocatedWorker):
        @register(Dispatch.ONE_TO_ALL)
        def start_engine(self, settings):
            def broadcast(changes):
                added = len(changes.added) if changes else 0
                if min(added, settings.rollout.max_num_seqs) > requests:
                    fail_to_allocate()
                return changes

            super().start_engine(settings)
            self.generation._broadcast = broadcast

        @register(Dispatch.ONE_TO_ALL)
        def load_models(self, roles):
            def allocate(_, arguments):
                is_too_large = (
                    torch.is_grad_enabled() and arguments[0].input_ids.numel() > pass_tokens
                )
                if self.rank == self.world_size - 1 and is_too_large:
                    fail_to_allocate()

            models = super().load_models(roles)
            for model in self.training.models.values():
                model.module.register_forward_pre_hook(allocate)
            return models

    return Cramped


def retries(messages):
    return [
        line.partition("To start that way, set ")[2]
        for line in messages.messages
        if "ran out of memory" in line
    ]


def assert_first_step_is_that_of_a_roomy_run(tmp_path, line, restarts):
    train(
        *line,
        "trainer={launcher:local,n_gpus_per_node:1,device:cpu}",
        f"trainer.default_local_dir={tmp_path}/roomy/run",
    )
    found, roomy = read_metrics(tmp_path)[1], read_metrics(tmp_path / "roomy")[1]
    assert found["training/restarts"] == restarts
    assert found["actor/grad_norm"] == pytest.approx(roomy["actor/grad_norm"], rel=1e-4)


@pytest.mark.parametrize(
    "layout", [[], pytest.param([RAY, "trainer.n_gpus_per_node=2"], marks=pytest.mark.slow)]
)
def test_an_update_gets_checkpointing_and_then_a_smaller_budget(
    tmp_path, tiny_model, messages, layout
):
    line = [*letter_task(tmp_path, tiny_model()), ONE_STEP, f"{BUDGET}=64", *layout]
    train(*line, worker_class=cramped(pass_tokens=32))
    first, second = retries(messages)
    assert first == f"{CHECKPOINTING}=true" and 16 < int(second.removeprefix(f"{BUDGET}=")) <= 32
    assert "With no checkpoint yet, starting over" in messages.text
    assert_first_step_is_that_of_a_roomy_run(tmp_path, line, restarts=2)


def test_generation_gets_fewer_sequences(tmp_path, tiny_model, messages):
    line = [*letter_task(tmp_path, tiny_model()), ONE_STEP]
    train(*line, worker_class=cramped(requests=30))
    assert [f"{ROLLOUT}.max_num_seqs=28 " in retry for retry in retries(messages)] == [True]
    assert_first_step_is_that_of_a_roomy_run(tmp_path, line, restarts=1)


def test_a_row_that_never_fits_is_not_tried_again_with_the_same_memory(
    tmp_path, tiny_model, messages
):
    line = [*letter_task(tmp_path, tiny_model()), f"{BUDGET}=2", "trainer.max_restarts=9"]
    with pytest.raises(WorkerError, match=r"(?s)allocate memory.*No setting is left.*--gpu-memory"):
        train(*line, worker_class=cramped(pass_tokens=1))
    assert retries(messages) == [f"{CHECKPOINTING}=true"]


def test_restarts_are_bounded_and_the_error_names_the_settings(tmp_path, tiny_model):
    with pytest.raises(RunError, match=rf"need less memory: {CHECKPOINTING}=true\nThe 0 restart"):
        train(
            *letter_task(tmp_path, tiny_model()),
            "trainer.max_restarts=0",
            worker_class=cramped(pass_tokens=1),
        )


@pytest.mark.slow
def test_on_a_simulated_gpu_that_is_really_too_small(tmp_path, tiny_model, messages):
    """The new worker fits only if the failed one has given all of its memory back."""
    line = [
        *letter_task(tmp_path, tiny_model()),
        ONE_STEP,
        f"{BUDGET}=1024",
        f"{CHECKPOINTING}=false",
        f"{ROLLOUT}.gpu_memory_utilization=0.5",
        f"{ACTOR}.use_torch_compile=false",
    ]
    with simulated_cuda(gib=9 / 1024):
        train(*line, "trainer.device=cuda")
    assert retries(messages)[0] == f"{CHECKPOINTING}=true"
    assert_first_step_is_that_of_a_roomy_run(tmp_path, line, restarts=len(retries(messages)))


@pytest.mark.parametrize(
    ("phase", "sizes", "changed"),
    [
        (
            "forward_backward",
            (9000, 900),
            {BUDGET: 4500, "ref.param": True, "critic.param": True, "critic.optimizer": True},
        ),
        (
            "forward_backward",
            (9000, 9000),
            {"ref.param": True, "critic.param": True, "critic.optimizer": True},
        ),
        (
            "sync_weights",
            None,
            {"gpu_memory_utilization": 0.8, "ref.param": True, "critic.param": True}
            | {"critic.optimizer": True, "actor.param": True, "actor.optimizer": True},
        ),
        (
            "start_engine",
            None,
            {"gpu_memory_utilization": 0.8, "max_num_seqs": 128, "max_num_batched_tokens": 4096},
        ),
        ("probe_kernels", None, {}),
    ],
)
def test_on_a_gpu_each_phase_changes_what_it_can_gain_from(phase, sizes, changed):
    config = config_with(
        f"{CHECKPOINTING}=true",
        f"{ACTOR}.use_kl_loss=true",
        f"{ROLLOUT}.gpu_memory_utilization=0.9",
    )
    error = OutOfMemoryError(
        WorkerError("", 0, phase, Fault.MEMORY),
        config,
        roles_of(config),
        sizes and PlannedPass("actor", True, *sizes),
    )

    def short(key):
        *_, role, section, name = key.split(".")
        return (
            f"{role}.{name.removesuffix('_offload')}"
            if "fsdp" in section
            else key.removeprefix(f"{ROLLOUT}.")
        )

    assert {short(key): value for key, value in error.changes.items()} == changed


def test_it_goes_by_the_exception_and_not_by_words_in_the_report():
    wrapped = RuntimeError("The engine failed.")
    wrapped.__cause__ = torch.OutOfMemoryError()
    failed = [
        wrapped,
        MemoryError(),
        RuntimeError("CUDA Error: out of memory at csrc/cumem_allocator.cpp:62"),
    ]
    others = [
        ValueError("CUDA error: out of memory"),
        RuntimeError("the model said: out of memory"),
    ]
    assert list(map(is_out_of_memory, failed + others)) == [True] * 3 + [False] * 2
