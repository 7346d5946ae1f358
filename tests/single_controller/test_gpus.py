import dataclasses
import os
import subprocess
import sys

import pytest

from single_controller.base.gpus import GpuInfo, missing_gpu_causes
from tests.support.libraries import compile_library

HEALTHY = GpuInfo("2.13.0+cu130", "13.0", (13, 1), devices=8, visible=None)


@pytest.mark.parametrize(
    ("changes", "known_to_ray", "cause"),
    [
        ({}, 8, None),
        ({"torch_cuda": "12.8", "driver_cuda": (12, 2)}, 8, None),
        ({"driver_cuda": None, "devices": 0}, 0, "no NVIDIA driver"),
        ({"driver_cuda": (12, 4)}, 8, "up to 12.4, too old for torch 2.13.0+cu130"),
        ({"torch_cuda": None}, 8, "is a CPU build"),
        ({"devices": 4}, 4, "It has 4 GPU"),
        ({"visible": ""}, 0, "CUDA_VISIBLE_DEVICES='' shows 0 of its 8"),
        ({"visible": "0,1"}, 2, "shows 2 of its 8"),
        ({}, 0, "Ray was started with 0 of its 8"),
    ],
)
def test_each_reason_for_missing_gpus_is_told_apart(changes, known_to_ray, cause):
    reasons = list(missing_gpu_causes(dataclasses.replace(HEALTHY, **changes), 8, known_to_ray))
    assert len(reasons) == (1 if cause else 0)
    assert all(cause in reason for reason in reasons)


def test_the_drivers_version_is_read_from_its_library(tmp_path):
    compile_library(
        tmp_path / "libcuda.so.1",
        "int cuDriverGetVersion(int *version) { *version = 12040; return 0; }",
    )
    code = "from single_controller.base.gpus import GpuInfo; print(GpuInfo.here({}).driver_cuda)"
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
        == "(12, 4)\n"
    )
