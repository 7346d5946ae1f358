"""Measuring the devices and their links, on CPU ranks."""

import timeit

import pytest
import torch.distributed as dist

from single_controller.base import Dispatch, register
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
from tests.support.launches import ACTOR, config_with
from trainer.memory.launch_plan import measure_speed
from workers.device_worker import DeviceWorker
from workers.runtime.device import GATHERED_BYTES


class WithStoppedClock(DeviceWorker):
    """A worker that really gathers, but on which anything takes its rank plus one seconds."""

    @register(Dispatch.ONE_TO_ALL)
    def stop_clock(self):
        self.peers, gather = set(), dist.all_gather_single

        def recorded(gathered, shard, group):
            self.peers.add(tuple(dist.get_process_group_ranks(group)))
            gather(gathered, shard, group)

        def repeat(call, **_):
            call()
            return [100, self.rank + 1]

        dist.all_gather_single, timeit.repeat = recorded, repeat

    @register(Dispatch.ONE_TO_ALL)
    def gathered_with(self):
        return self.peers


def test_the_bandwidth_is_that_of_the_slowest_rank_among_those_that_share_a_model(ray_cluster):
    def speed(fsdp_size):
        return measure_speed(config_with(f"{ACTOR}.fsdp_config.fsdp_size={fsdp_size}"), group)

    with RayWorkerGroup(
        RayResourcePool([4], False), RayClassWithInitArgs(WithStoppedClock)
    ) as group:
        group.connect("cpu", "fp32", 300)
        group.stop_clock()
        assert speed(1) is None
        assert speed(2).bandwidth == pytest.approx(GATHERED_BYTES["cpu"] * (1 / 2) / 4)
        assert group.gathered_with() == [{(0, 1)}, {(0, 1)}, {(2, 3)}, {(2, 3)}]
        assert speed(-1).bandwidth == pytest.approx(GATHERED_BYTES["cpu"] * (3 / 4) / 4)
