import subprocess
import sys

import pytest
import ray
from ray._private import ray_constants
from ray._private.node import Node

from config.errors import RunError
from single_controller.ray import connect


def test_a_ray_that_is_too_slow_to_start_is_explained(monkeypatch):
    def time_out(**_):
        raise Exception(
            "The current node timed out during startup. This could happen because of the raylet."
        )

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", time_out)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with (
        pytest.raises(RunError, match=r"Ray did not come up: .*overloaded.*trainer.launcher=local"),
        connect(),
    ):
        pass


def test_the_private_ray_is_patched_only_while_it_needs_to_be(monkeypatch):
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    monkeypatch.setattr(ray_constants, "ENABLE_RAY_CLUSTER", True)
    start_api_server, terminate = Node.start_api_server, subprocess.Popen.terminate
    seen = {}

    def init(**_):
        seen["has_api_server"] = Node.start_api_server is start_api_server
        seen["leaves_loopback"] = ray_constants.ENABLE_RAY_CLUSTER

    def shutdown():
        seen["kills"] = subprocess.Popen.terminate is subprocess.Popen.kill

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", init)
    monkeypatch.setattr(ray, "shutdown", shutdown)
    with pytest.raises(KeyError), connect():
        raise KeyError
    assert seen == {"has_api_server": False, "leaves_loopback": False, "kills": True}
    assert (Node.start_api_server, subprocess.Popen.terminate) == (start_api_server, terminate)
    assert ray_constants.ENABLE_RAY_CLUSTER


JOINING_DRIVER = """
import signal, sys
from single_controller.ray import connect

signal.signal(signal.SIGTERM, lambda *_: print("handled"))
with connect(address=sys.argv[1]):
    signal.raise_signal(signal.SIGTERM)
"""


def test_a_driver_that_joins_a_cluster_handles_sigterm_without_rays_crash_handler(ray_cluster):
    """Slurm signals a driver several times at once, and a signal within that handler can end it."""
    line = [sys.executable, "-c", JOINING_DRIVER, ray.get_runtime_context().gcs_address]
    driver = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert (driver.returncode, driver.stdout) == (0, "handled\n"), driver.stderr
    assert "SIGTERM received" not in driver.stderr
