import os
import subprocess
import sys

import pytest

from tandem_internal import machine

GIB = 2**30
VERSION_2 = {
    "job/cpu.max": "350000 100000",
    "job/task/cpu.max": "max 100000",
    "job/memory.max": GIB,
    "memory.max": "max",
}
VERSION_1 = {
    "cpu,cpuacct/job/cpu.cfs_quota_us": 350000,
    "cpu,cpuacct/job/cpu.cfs_period_us": 100000,
    "cpu,cpuacct/cpu.cfs_quota_us": -1,
    "cpu,cpuacct/cpu.cfs_period_us": 100000,
    "memory/job/memory.limit_in_bytes": GIB,
}


@pytest.mark.parametrize(
    ("membership", "files"),
    [("0::/job/task", VERSION_2), ("4:cpu,cpuacct:/job/task\n3:memory:/job/task", VERSION_1)],
)
def test_the_limits_of_an_enclosing_cgroup_count(tmp_path, monkeypatch, membership, files):
    for name, content in (files | {"membership": membership}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "MEMBERSHIP", tmp_path / "membership")
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(128))
    monkeypatch.delenv("SLURM_CPUS_ON_NODE", raising=False)
    assert (machine.usable_cores(), machine.usable_memory()) == (3, GIB)


def test_ray_is_sized_by_the_affinity_mask():
    code = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])\n"
        "import ray; from single_controller.ray import connect\n"
        "with connect(): print(ray.cluster_resources()['CPU'])"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "1.0\n"
