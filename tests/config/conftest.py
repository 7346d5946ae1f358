import hydra
import pytest

from config import command_line


@pytest.fixture(autouse=True)
def whole_hydra(monkeypatch):
    """Here Hydra is the subject, so it composes each config in full."""
    monkeypatch.setattr(command_line, "compose", hydra.compose)
