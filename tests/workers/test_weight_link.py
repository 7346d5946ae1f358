"""Links over real gloo, with a thread for each end."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from single_controller.base.worker import Rendezvous
from workers.weight_link import WeightLink, send

CPU = torch.device("cpu")
WEIGHTS = {
    "odd": torch.arange(7, dtype=torch.bfloat16),
    "scalar": torch.tensor(3.5, dtype=torch.float64),
    "transposed": torch.arange(600.0).view(20, 30).T,
    "flags": torch.tensor([True, False, True]),
    "empty": torch.zeros(0, 4),
    "last": torch.arange(5),
}


@pytest.mark.parametrize("bucket_bytes", [1, 600, 2**20])
def test_each_rank_gets_every_tensor_and_a_silent_replica_costs_only_its_own_link(
    tmp_path, monkeypatch, bucket_bytes
):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    sound, silent = (Rendezvous(size, "", 0, str(tmp_path / str(size))) for size in (3, 2))

    def receive(rank):
        version, weights = WeightLink(sound, rank, CPU, 60).receive()
        return version, dict(weights)

    with ThreadPoolExecutor(3) as threads:
        received = threads.map(receive, (1, 2))
        kept = threads.submit(WeightLink, silent, 1, CPU, 60)
        links = {0: WeightLink(sound, 0, CPU, 60), 1: WeightLink(silent, 0, CPU, 1)}
        failures = send(links, WEIGHTS.items(), 12, bucket_bytes, CPU, lambda: None)
        for version, weights in received:
            assert version == 12
            torch.testing.assert_close(weights, WEIGHTS, rtol=0, atol=0)
    assert list(failures) == [1] and "Timed out" in failures[1]
    links[1].close()
    kept.result().close()
