"""The doctor and the probes of a launch, on real workers."""

import json
import os
import signal
import time
from contextlib import contextmanager

import pytest
import transformers as tf

from config.errors import UserError
from single_controller.base import Dispatch, register
from single_controller.ray import WorkerError
from tests.support.launches import RAY, config_with, letter_task, train
from trainer import doctor
from trainer.cluster.known_errors import suggesting_fixes
from trainer.cluster.launcher import open_group, reserved_devices
from trainer.cluster.node_checks import device_findings, node_findings
from workers.colocated import ColocatedWorker
from workers.device_worker import DeviceWorker

pytestmark = pytest.mark.usefixtures("ray_cluster")


def test_the_table_of_a_healthy_launch_and_of_one_without_gpus(tmp_path, tiny_model, capsys):
    task = [*letter_task(tmp_path, tiny_model()), RAY, "trainer.n_gpus_per_node=2"]
    doctor.main([*task, "--json"])
    report = json.loads(capsys.readouterr().out)
    assert (report["ok"], {row["status"] for row in report["findings"]}) == (True, {"pass"})
    assert {row["check"] for row in report["findings"]} >= {
        "config",
        "packages",
        "model",
        "tokenizer",
        "weights",
        "data",
        "reward",
        "folder",
        "loggers",
        "caches",
        "flash-attn",
        "versions",
        "shared folder",
        "devices",
        "collectives",
        "kernels",
    }
    assert not (tmp_path / "run").exists()
    with pytest.raises(UserError, match="1 check"):
        doctor.main([*task, "trainer.device=cuda"])
    last_row = capsys.readouterr().out.splitlines()[-1]
    assert last_row.startswith("fail  devices        Devices are missing. Wanted 2 GPU")


HANGS = 999


@contextmanager
def reserved_group(config, worker_class, folder):
    with (
        reserved_devices(config) as (placement, _),
        open_group(config, worker_class, folder, placement) as group,
    ):
        yield group


class Faulty(DeviceWorker):
    @register(Dispatch.ONE_TO_ALL)
    def probe_collectives(self):
        if self.rank == 1 and self.device.timeout_s == HANGS:
            time.sleep(10_000)
        super().probe_collectives()

    @register(Dispatch.ONE_TO_ALL)
    def probe_kernels(self):
        if self.rank == 1:
            signal.raise_signal(signal.SIGFPE)
        return super().probe_kernels()


@pytest.mark.parametrize(
    ("options", "report"),
    [
        (
            [f"actor_rollout_ref.nccl_timeout={HANGS}", "trainer.probe_timeout_s=6"],
            r"probe_timeout_s\). Worker rank 1 .* lags.*NCCL_P2P_DISABLE",
        ),
        ([], r"rank 1 on .* died in probe_kernels: signal SIGFPE.*in probe_kernels.*Fix: .*cuBLAS"),
    ],
)
@pytest.mark.slow
def test_a_fault_in_a_probe_comes_with_its_fix(tmp_path, options, report):
    config = config_with(
        "trainer.device=cpu",
        RAY,
        "trainer.n_gpus_per_node=2",
        f"trainer.default_local_dir={tmp_path}",
        *options,
    )
    with (
        pytest.raises(WorkerError, match=f"(?s){report}"),
        suggesting_fixes(),
        reserved_group(config, Faulty, tmp_path) as group,
    ):
        list(device_findings(config, group, {}))


def test_nodes_that_disagree_and_variables_that_reach_the_workers(tmp_path, monkeypatch):
    class Telling(DeviceWorker):
        @register(Dispatch.ONE_TO_ALL)
        def variables(self):
            return [
                os.environ.get(name)
                for name in ("HF_TOKEN", "WANDB_API_KEY", "NCCL_DEBUG", "UNRELATED")
            ]

    for name in ("HF_TOKEN", "WANDB_API_KEY", "NCCL_DEBUG", "UNRELATED"):
        monkeypatch.setenv(name, "set")
    config = config_with("trainer.device=cpu", f"trainer.default_local_dir={tmp_path}")
    with reserved_group(config, Telling, tmp_path) as group:
        assert group.variables() == [["set", "set", "set", None]]
        group.prepared[0].versions["transformers"] = "4.57.1"
        [failure] = [
            finding.text for finding in node_findings(config, group) if finding.status == "fail"
        ]
    assert f"transformers: {tf.__version__} on the driver, 4.57.1 on " in failure


def test_more_nodes_than_a_private_ray_has(tmp_path):
    config = config_with(
        "trainer.device=cpu", "trainer.nnodes=2", f"trainer.default_local_dir={tmp_path}"
    )
    with (
        pytest.raises(UserError, match="set RAY_ADDRESS=auto"),
        reserved_group(config, DeviceWorker, tmp_path),
    ):
        pass
    assert not list(tmp_path.iterdir())


def test_a_crash_while_the_engine_starts_is_explained_and_not_retried(tmp_path, tiny_model):
    class Crashing(ColocatedWorker):
        @register(Dispatch.ONE_TO_ALL)
        def start_engine(self, settings):
            def capture_model():
                os.abort()

            capture_model()

    with pytest.raises(
        Exception,
        match=r"(?s)died in start_engine: signal SIGABRT.*enforce_eager=true.*No step had been",
    ):
        train(*letter_task(tmp_path, tiny_model()), RAY, worker_class=Crashing)
