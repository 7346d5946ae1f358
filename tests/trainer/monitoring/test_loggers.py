import json
import threading

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.support.launches import config_with, read_metrics
from trainer.monitoring.logger_group import LoggerGroup
from trainer.monitoring.loggers import LOGGERS, Logger
from trainer.storage.run_folder import RunFolder

SAMPLE = {"input": "Q", "output": "<script>\n\x1b[2J", "score": 1.0}


@pytest.fixture
def log_to(tmp_path):
    def log_to(*overrides):
        config = config_with(f"trainer.default_local_dir={tmp_path}/run", *overrides)
        with RunFolder(config) as folder, LoggerGroup(config, folder, "run0") as loggers:
            loggers.log_samples(1, [SAMPLE])
            for step in (1, 2):
                loggers.log(step, {"actor/entropy": step / 2, "odd": float("nan")})
        assert read_metrics(tmp_path) == {
            step: {"actor/entropy": step / 2, "odd": None, "training/restarts": 0}
            for step in (1, 2)
        }

    return log_to


def test_tensorboard_console_and_file(log_to, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("VERL_FILE_LOGGER_ROOT", str(tmp_path))
    log_to("trainer.logger=[console,tensorboard,file]")
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard")).Reload()
    for name in ("actor/entropy", "actor/entropy_loss"):
        assert [(event.step, event.value) for event in events.Scalars(name)] == [(1, 0.5), (2, 1)]
    sample, *steps = capsys.readouterr().out.splitlines()
    assert repr(SAMPLE["output"]) in sample
    assert steps[0] == "step:1 - actor/entropy:0.5 - odd:nan - training/restarts:0"
    assert (
        json.loads((tmp_path / "tandem" / "default.jsonl").read_text().splitlines()[1])["step"] == 2
    )


@pytest.mark.parametrize(
    ("key", "reason"), [(None, "wandb has no API key"), ("0" * 40, "wandb's server canno")]
)
def test_wandb_without_a_key_or_a_server_goes_offline(
    log_to, tmp_path, monkeypatch, messages, key, reason
):
    import wandb

    wandb.teardown()  # It reads the environment once.
    for name in ("WANDB_MODE", "WANDB_API_KEY", "NETRC"):
        monkeypatch.delenv(name, raising=False)
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    log_to("trainer.logger=wandb")
    wandb.teardown()
    found = [record.getMessage()[:20] for record in messages.records if record.name == "tandem"]
    assert found == [reason]
    assert list(tmp_path.glob("run/wandb/offline-run-*-run0/files/media/table/val/generations*"))


def test_a_logger_that_fails_or_hangs_costs_nothing(log_to, monkeypatch, messages):
    released = threading.Event()
    faults = {
        "unbuildable": {"__init__": lambda *_: 1 / 0},
        "failing": {"log": lambda *_: 1 / 0},
        "hanging": {"log": lambda *_: released.wait()},
    }
    for name, methods in faults.items():
        monkeypatch.setitem(LOGGERS, name, type(name, (Logger,), methods))
    log_to(f"trainer.logger=[{','.join(faults)}]", "trainer.logger_timeout_s=0.5")
    released.set()
    assert [sum(name in line.split() for line in messages.messages) for name in faults] == [1, 1, 1]


def test_wandb_learns_that_a_run_has_crashed(tmp_path, monkeypatch):
    import wandb

    codes, finish = [], wandb.Run.finish
    monkeypatch.setattr(
        wandb.Run, "finish", lambda run, code=None: (codes.append(code), finish(run, code))
    )
    config = config_with(f"trainer.default_local_dir={tmp_path}/run", "trainer.logger=wandb")
    with pytest.raises(KeyError), RunFolder(config) as folder, LoggerGroup(config, folder, "run0"):
        raise KeyError
    wandb.teardown()
    assert codes == [1]
