import functools
import gc
import logging
import os

import pytest
from hypothesis import settings

os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", HF_HUB_DISABLE_TELEMETRY="1")
os.environ.pop("RAY_ADDRESS", None)
# Threads that wait for each other on shared cores are far slower than one.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ.setdefault("OMP_NUM_THREADS", "1")
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def ray_cluster():
    from single_controller.ray import connect

    with connect(num_cpus=2, num_gpus=0):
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


@pytest.fixture
def messages(caplog):
    caplog.set_level(logging.INFO, logger="tandem")
    return caplog


@pytest.fixture(autouse=True)
def quick_garbage_collection():
    """Workers collect garbage when they stop.

    That takes a second each time unless the libraries are frozen.
    """
    gc.collect()
    gc.freeze()
