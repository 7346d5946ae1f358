import compileall
import functools
import gc
import logging
import os
import shutil
import sys
from contextlib import nullcontext

import pytest
from hypothesis import settings

from config import command_line
from config.log import forget_warnings
from tandem_internal.machine import collect_garbage_less_often
from tests.support.quick_hydra import quick_compose
from tests.support.warm_workers import warm_runtime

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.pop("RAY_ADDRESS", None)
# Ray lowers the priority of its workers, which then starve beside the other tests.
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112
# Threads that wait for each other on shared cores are far slower than one, above all if they spin.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")
collect_garbage_less_often()
command_line.compose = quick_compose


def pytest_sessionstart(session):
    """Compile the packages once, or with PYTHONDONTWRITEBYTECODE each new process would."""
    if "PYTEST_XDIST_WORKER" not in os.environ:
        for marker in session.config.rootpath.glob("*/__init__.py"):
            if marker.parent.name != "tests":
                compileall.compile_dir(marker.parent, quiet=1)


@pytest.fixture(scope="session")
def ray_runtime(request):
    """Give a `runtime_env` in which workers start quickly. Slow tests start them as a user does."""
    has_slow_tests = any(item.get_closest_marker("slow") for item in request.session.items)
    is_cold = has_slow_tests or sys.platform != "linux"
    with nullcontext() if is_cold else warm_runtime() as runtime:
        yield runtime


@pytest.fixture(scope="session")
def ray_cluster(ray_runtime):
    from single_controller.ray import connect

    with connect(num_cpus=2, num_gpus=0, runtime_env=ray_runtime):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """Gives the folder of a tiny random model of a family."""
    from tests.support.models import write_model
    from tests.support.vision import VISION_FAMILIES, write_vision_model

    @functools.cache
    def folder(family="llama", critic=False):
        if family in VISION_FAMILIES:
            return write_vision_model(tmp_path_factory.mktemp(family), family)
        return write_model(tmp_path_factory.mktemp(family), family, critic)

    return folder


@pytest.fixture(scope="session")
def published(tiny_model, tmp_path_factory):
    """Gives the folder of a tiny model that is stored in bf16, as published ones are."""
    from tests.support.models import stock_model

    folder = tmp_path_factory.mktemp("bf16") / "model"
    shutil.copytree(tiny_model(), folder, ignore=shutil.ignore_patterns("*.safetensors*"))
    stock_model(tiny_model()).bfloat16().save_pretrained(folder)
    return folder


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, logger="tandem")
    return caplog


@pytest.fixture(autouse=True)
def quick_speed_measurement(monkeypatch):
    """Each new worker times a large matrix product, which takes seconds in emulated bf16."""
    if device := sys.modules.get("workers.runtime.device"):  # Many tests need no torch.
        monkeypatch.setitem(device.MATRIX_SIZES, "cpu", 128)


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Workers collect garbage when they stop.

    That takes a second each time unless the libraries are frozen.
    """
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def no_earlier_warnings():
    """Each test is a run of its own, also if it calls no `launch`."""
    forget_warnings()
