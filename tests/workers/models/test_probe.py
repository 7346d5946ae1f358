"""The ranks reach the same verdict on packing."""

import pytest
import torch

from tests.support.workers import open_workers
from workers.attention.kernels import sdpa_kernel
from workers.models.probe import enable_packing


@pytest.mark.slow
def test_a_probe_that_fails_on_one_rank_fails_on_all(ray_cluster, tiny_model):
    def probe(worker):
        module = worker.training.models["actor"].module
        module.use_kernel(None)
        kernel = (lambda *inputs: -sdpa_kernel(*inputs)) if worker.rank else sdpa_kernel
        return enable_packing(module, kernel, torch.device("cpu"))

    with open_workers(2) as load:
        assert (
            load(tiny_model()).group.run(probe)
            == ["a packed row differs from the same row run alone"] * 2
        )
