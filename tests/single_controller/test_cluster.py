import pytest
import ray

from config.errors import RunError
from single_controller.ray import connect


def test_a_ray_that_is_too_slow_to_start_is_explained(monkeypatch):
    def time_out(**_):
        raise Exception("The current node timed out during startup. This could happen because of the raylet.")

    monkeypatch.setattr(ray, "is_initialized", lambda: False)
    monkeypatch.setattr(ray, "init", time_out)
    monkeypatch.setattr(ray, "shutdown", lambda: None)
    with pytest.raises(RunError, match=r"Ray did not come up: .*overloaded.*trainer.launcher=local"), connect():
        pass
