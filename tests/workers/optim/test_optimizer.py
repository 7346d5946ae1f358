"""The optimizer and its learning rate schedule, against torch and transformers."""

import pytest
import torch
from transformers.optimization import (
    get_constant_schedule_with_warmup,
    get_cosine_with_min_lr_schedule_with_warmup,
)

from config.schema import OptimConfig
from tests.support.workers import local_workers
from workers.optim.optimizer import Optimizer, learning_rate


@pytest.mark.parametrize(
    ("options", "stock"),
    [
        ({"lr_warmup_steps_ratio": 0.5}, lambda adamw: get_constant_schedule_with_warmup(adamw, 3)),
        (
            {"lr_scheduler_type": "cosine", "lr_warmup_steps": 2, "min_lr_ratio": 0.1},
            lambda adamw: get_cosine_with_min_lr_schedule_with_warmup(adamw, 2, 6, min_lr_rate=0.1),
        ),
    ],
)
def test_the_schedule_and_the_steps_taken_equal_transformers(options, stock):
    config = OptimConfig(lr=1e-3, **options)
    ours, theirs = torch.nn.Linear(1, 1, bias=False), torch.nn.Linear(1, 1, bias=False)
    theirs.load_state_dict(ours.state_dict())
    optimizer = Optimizer(ours, config, max_norm=10)
    adamw = torch.optim.AdamW(theirs.parameters(), lr=1e-3)
    schedule = stock(adamw)
    for step in range(1, 7):
        assert learning_rate(config, step, 6) == pytest.approx(schedule.get_last_lr()[0])
        ours.weight.grad = torch.full((1, 1), float(step))
        theirs.weight.grad = torch.full((1, 1), float(step))
        optimizer.step(learning_rate(config, step, 6))
        adamw.step()
        schedule.step()
        torch.testing.assert_close(ours.weight, theirs.weight, atol=1e-6, rtol=0)


def test_offload_moves_the_moments_and_leaves_the_step_counters(tiny_model):
    with local_workers(tiny_model()) as workers:
        optimizer = workers.group.worker.training.learners["actor"].optimizer
        optimizer.step(0.1)
        optimizer.move_to(torch.device("meta"))
    is_moved = {
        (name, value.is_meta)
        for state in optimizer.adamw.state.values()
        for name, value in state.items()
    }
    assert is_moved == {("exp_avg", True), ("exp_avg_sq", True), ("step", False)}
