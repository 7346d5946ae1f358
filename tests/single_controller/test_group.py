import os
import signal
import threading
import time

import psutil
import pytest
import ray

from config.errors import UserError
from single_controller.base import Dispatch, Execute, Worker, register
from single_controller.base.group import Location, Timeout
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup, WorkerError
from single_controller.ray.group import rank_order

pytestmark = pytest.mark.usefixtures("ray_cluster")


class Adder(Worker):
    def __init__(self, base):
        self.base = base

    @register(Dispatch.ONE_TO_ALL)
    def run(self, function):
        return function(self)

    @register(Dispatch.DP_COMPUTE)
    def add(self, number):
        return self.base + number

    @register(execute_mode=Execute.RANK_ZERO)
    def first(self):
        return self.rank

    @register(blocking=False)
    def later(self, number):
        return number * self.rank


def start(count=2, worker=Adder, **options):
    return RayWorkerGroup(
        RayResourcePool([count], use_gpu=False), RayClassWithInitArgs(worker, base=10), **options
    )


def assert_all_end(group):
    processes = [
        psutil.Process(location.pid)
        for location in group.locations
        if psutil.pid_exists(location.pid)
    ]
    assert psutil.wait_procs(processes, timeout=20)[1] == []


def test_dispatch_with_more_workers_than_cores():
    with start(3, ray.remote(Adder)) as group:
        assert group.run(lambda w: (w.rank, w.world_size, os.environ["OMP_NUM_THREADS"])) == [
            (r, 3, "1") for r in range(3)
        ]
        assert (
            group.add([1, 2, 3]) == group.execute_all_sync("add", number=[1, 2, 3]) == [11, 12, 13]
        )
        assert (group.first(), group.execute_rank_zero_sync("add", 5)) == (0, 15)
        assert group.later(2).get() == [0, 2, 4]
        with pytest.raises(ValueError, match="list of 3 items"):
            group.add([1, 2])
    assert_all_end(group)


def test_the_private_ray_is_on_loopback_and_has_no_api_server():
    processes = ray._private.worker.global_worker.node.all_processes
    assert "raylet" in processes and "dashboard" not in processes
    assert [node["NodeManagerAddress"] for node in ray.nodes()] == ["127.0.0.1"]


def test_ranks_follow_nodes_and_gpus():
    locations = [
        Location("h", address, address, gpu, 0, 1)
        for address, gpu in [("b", 10), ("c", 1), ("a", 0), ("b", 2), ("c", 0)]
    ]
    assert rank_order(locations, driver_node="c") == [4, 1, 2, 3, 0]


def raise_error():
    raise ZeroDivisionError("the cause")


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        (raise_error, "failed in run: ZeroDivisionError: the cause"),
        (lambda: os.kill(os.getpid(), signal.SIGKILL), "died in run: .*SIGKILL"),
        (
            lambda: signal.raise_signal(signal.SIGFPE),
            r"died in run: signal SIGFPE(.|\n)*in fail_in_a_collective",
        ),
    ],
)
def test_the_rank_that_failed_is_named_rather_than_the_one_that_noticed(tmp_path, fault, cause):
    def fail_in_a_collective(worker):
        import torch.distributed as dist

        worker.init_process_group("cpu")
        dist.barrier()
        if worker.rank == 1:
            fault()
        dist.barrier()

    with (
        start(log_dir=tmp_path) as group,
        pytest.raises(WorkerError, match=f"rank 1 on .* {cause}"),
    ):
        group.run(fail_in_a_collective)
    assert_all_end(group)
    with pytest.raises(RuntimeError, match="has been stopped"):
        group.first()


def test_a_death_is_noticed_after_that_rank_has_answered():
    def die_soon_or_work_for_ever(worker):
        if worker.rank == 0:
            time.sleep(10_000)
        threading.Timer(0.5, os.kill, (os.getpid(), signal.SIGKILL)).start()

    with start() as group, pytest.raises(WorkerError, match=r"rank 1 .* died in run"):
        group.run(die_soon_or_work_for_ever)


@pytest.mark.parametrize(
    ("slow_steps", "fault", "cause"),
    [
        (10, lambda: time.sleep(10_000), "lags"),
        (2, lambda: os.kill(os.getpid(), signal.SIGSTOP), "gives no sign of life"),
    ],
    ids=["hung", "frozen"],
)
def test_a_call_without_progress_shows_all_stacks_and_names_the_rank_that_lags(
    slow_steps, fault, cause
):
    def hang_before_a_collective(worker):
        import torch.distributed as dist

        for _ in range(slow_steps):  # Ten outlast the timeout, but they advance.
            time.sleep(0.5)
            worker.note_progress()
        if worker.rank == 1:
            fault()
        dist.barrier()

    with start() as group:
        group.run(lambda worker: worker.init_process_group("cpu"))
        group.set_timeout(Timeout(4, "the.key"))
        with pytest.raises(
            WorkerError,
            match=rf"in run for 4 s \(the.key\). Worker rank 1 on \S+ \(pid \d+\) {cause}",
        ) as error:
            group.run(hang_before_a_collective)
    first, second = str(error.value).split("The Python stack of rank(s) ")[1:]
    assert "in barrier" in first
    assert "in barrier" not in second and "in hang_before_a_collective" in second
    assert_all_end(group)


def test_missing_gpus_are_an_error():
    with pytest.raises(
        UserError, match=r"Wanted 2 GPU.*with 0 GPU.* On 127.0.0.1: .*trainer\.device=cpu"
    ):
        RayResourcePool([2]).reserve(timeout_s=10_000)


def test_a_reservation_has_a_deadline_and_leaves_nothing_behind():
    pool = RayResourcePool([1], use_gpu=False)
    held = [pool.reserve(60), pool.reserve(60)]
    with pytest.raises(UserError, match=r"after 1 s .* 0 of them free.* Another job holds"):
        pool.reserve(timeout_s=1)
    for reservation in held:
        ray.util.remove_placement_group(reservation)
    assert {group["state"] for group in ray.util.placement_group_table().values()} == {"REMOVED"}
