"""Train on all nodes of a Slurm job.

Run it under sbatch or salloc, with the overrides of a launch.
"""

import argparse
import ipaddress
import os
import secrets
import shutil
import signal
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import psutil

from config.command_line import Parser
from config.errors import RunError, TemporaryError, UserError
from config.load import load_jobs
from config.log import log
from config.schema import ROLLOUT, Config
from tandem_internal.machine import STOP_SIGNALS, environment_with
from tandem_internal.paths import short_temp_folder
from trainer.checks.settings import setting_problems
from trainer.cli import run
from trainer.storage.run_folder import RECORD
from trainer.storage.upgrade import read_record

NODE = [sys.executable, "-u", "-m", "single_controller.ray.node"]
SRUN = [
    "srun",
    "--overlap",
    "--export=ALL",
    "--cpu-bind=none",
    "--kill-on-bad-exit=1",
    "--ntasks-per-node=1",
]
TASK = "SLURM_ARRAY_TASK_ID"
Process = subprocess.Popen[bytes]


@dataclass(frozen=True)
class Nodes:
    """A local process that runs Ray on `count` nodes: the head, or the `srun` of the others."""

    name: str
    count: int
    process: Process
    output: Path

    def check(self) -> None:
        """Raise if the process has ended: `RunError` if Ray never started, or `TemporaryError`."""
        if self.process.poll() is None:
            return
        if self.output.read_bytes().count(b"Ray runtime started") < self.count:
            raise RunError(f"{self.name} could not start. Its own message is above.")
        raise TemporaryError(
            f"{self.name} was lost. Start again to resume from the last checkpoint."
        )


def main(arguments: list[str]) -> None:
    parser = Parser("python -m trainer.slurm", __doc__, entry=None)
    options = parser.parse_intermixed_args(arguments)
    if "SLURM_JOB_NUM_NODES" not in os.environ:
        raise UserError(
            "This is not a Slurm job. Submit examples/slurm/train.sbatch, or run trainer.main_ppo."
        )
    nodes = int(os.environ["SLURM_JOB_NUM_NODES"])
    config, *_ = load_jobs(options, lambda _: ())
    if "SLURMD_NODENAME" not in os.environ:
        _start_again_in_job(arguments, nodes)
    # Under srun, the first task starts Ray on the other nodes.
    if int(os.environ.get("SLURM_PROCID", 0)):
        return
    if folder := _folder_of_array_task(options, config):
        config = config.with_values({"trainer.default_local_dir": folder})
        arguments = [*arguments, f"trainer.default_local_dir='{folder}'"]
    overrides = _slurm_overrides(config, nodes)
    arguments = [*arguments, *(f"{key}={value}" for key, value in overrides.items())]
    load_jobs(parser.parse_intermixed_args(arguments), setting_problems)
    entry_words = ("--entry", options.entry, f"--entry={options.entry}")
    arguments = [word for word in arguments if word not in entry_words]
    environment = {name: value for name, value in os.environ.items() if name != "RAY_ADDRESS"}
    with ExitStack() as cleanup:
        cluster = _start_cluster(nodes, environment, config, cleanup) if nodes > 1 else []
        command = [sys.executable, "-m", f"trainer.main_{options.entry}", *arguments]
        sys.exit(_supervise(_start_process(command, environment, cleanup), cluster))


def _start_again_in_job(arguments: list[str], nodes: int) -> NoReturn:
    """Become a step on all nodes of the job, since the shell of salloc is on the login node."""
    # A step that asks for a total of GPUs may be shown only one on each node.
    if total := os.environ.pop("SLURM_GPUS", None):
        kind, colon, count = total.rpartition(":")
        os.environ["SLURM_GPUS_PER_NODE"] = f"{kind}{colon}{max(1, int(count) // nodes)}"
    step = [f"--nodes={nodes}", f"--ntasks={nodes}", "--wait=0"]
    os.execvp("srun", [*SRUN, *step, sys.executable, "-u", "-m", "trainer.slurm", *arguments])


def _folder_of_array_task(options: argparse.Namespace, config: Config) -> str | None:
    """Return a run folder for a task whose settings depend on its id, unless its folder does.

    Tasks with the same settings share a folder, so that each goes on where the one before it has
    stopped.
    """
    if TASK not in os.environ or TASK not in config.variables:
        return None
    task = os.environ[TASK]
    with suppress(UserError), environment_with({TASK: str(int(task) + 1)}):
        other, *_ = load_jobs(options, lambda _: ())
        if other.trainer.run_folder == config.trainer.run_folder:
            return str(config.trainer.run_folder / task)
    return None


def _slurm_overrides(config: Config, nodes: int) -> dict[str, object]:
    """Return the settings that the Slurm job dictates, and log each that replaces the user's."""
    gpus = int(os.environ.get("SLURM_GPUS_ON_NODE") or 0) if config.trainer.device == "cuda" else 0
    values: dict[str, object] = {"trainer.nnodes": nodes}
    if config.has_separate_engines:
        values = _divided(config, nodes, gpus)
    elif gpus:
        values["trainer.n_gpus_per_node"] = gpus
    with suppress(OSError, ValueError, KeyError, UserError):
        earlier_job = read_record("run", config.trainer.run_folder / RECORD)["slurm_job"]
        # A requeued job resumes the run that it began, whatever resume_mode it began with.
        if int(os.environ["SLURM_RESTART_COUNT"]) and earlier_job == os.environ["SLURM_JOB_ID"]:
            values["trainer.resume_mode"] = "auto"
    for key, value in values.items():
        if key in config.given and config.value(key) != value:
            log.warning(
                f"note: {key}={config.value(key)} gives way to {value}, as this Slurm job needs."
            )
    return values


def _divided(config: Config, nodes: int, gpus: int) -> dict[str, object]:
    """Divide the job between trainer and engines: within each node if they fit, else by nodes."""
    trainer, rollout = config.trainer, config.rollout
    per_node = (trainer.n_gpus_per_node or gpus) + (rollout.n_gpus_per_node or gpus)
    shares_nodes = per_node <= gpus if gpus else nodes <= rollout.nnodes
    if shares_nodes:
        return {"trainer.nnodes": nodes, f"{ROLLOUT}.nnodes": nodes}
    if nodes <= rollout.nnodes:
        raise UserError(
            f"This Slurm job has {nodes} node(s) of {gpus} GPU(s), and "
            f"{ROLLOUT}.nnodes={rollout.nnodes} leaves none to train on. Ask for more nodes, or "
            f"let trainer.n_gpus_per_node and {ROLLOUT}.n_gpus_per_node add up to {gpus}."
        )
    per_node_keys = ("trainer.n_gpus_per_node", f"{ROLLOUT}.n_gpus_per_node") if gpus else ()
    return {"trainer.nnodes": nodes - rollout.nnodes, **dict.fromkeys(per_node_keys, gpus)}


def _start_cluster(
    nodes: int, environment: dict[str, str], config: Config, cleanup: ExitStack
) -> list[Nodes]:
    """Start Ray on all nodes, and add its address and token to `environment`.

    The driver waits for them to join.
    """
    host, folder = _head_address(), short_temp_folder()
    cleanup.callback(shutil.rmtree, folder, ignore_errors=True)
    with socket.create_server((host, 0)) as probe:
        port = probe.getsockname()[1]
    environment |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}

    def start(name: str, count: int, command: list[str]) -> Nodes:
        with (output := Path(folder, f"{name}.out")).open("wb") as stdout:
            return Nodes(name, count, _start_process(command, environment, cleanup, stdout), output)

    head = start("Ray's head", 1, [*NODE, f"{host}:{port}", folder])
    deadline = time.monotonic() + config.trainer.ray_wait_register_center_timeout
    while not _is_open(host, port):
        head.check()
        if time.monotonic() > deadline:
            raise RunError(
                f"Ray's head did not start on {host}:{port}. See "
                "trainer.ray_wait_register_center_timeout."
            )
        time.sleep(0.5)
    srun = [
        *SRUN,
        f"--nodes={nodes - 1}",
        f"--ntasks={nodes - 1}",
        f"--exclude={os.environ['SLURMD_NODENAME']}",
    ]
    # Under `sbatch --gpus`, the step would ask for the whole job's GPUs, though it has one node
    # fewer.
    if total := environment.pop("SLURM_GPUS", None):
        kind, _, count = total.rpartition(":")
        others_gpus = int(count) - int(os.environ.get("SLURM_GPUS_ON_NODE", 0))
        srun += [f"--gpus={kind}:{others_gpus}" if kind else f"--gpus={others_gpus}"]
    others = start("A node", nodes - 1, [*srun, *NODE, f"{host}:{port}"])
    environment["RAY_ADDRESS"] = f"{host}:{port}"
    log.info("Ray's head is on %s:%d, and %d more node(s) are joining.", host, port, nodes - 1)
    return [head, others]


def _head_address() -> str:
    """Return the address of GLOO_SOCKET_IFNAME, of the host's name, or any but loopback."""
    by_interface = {
        name: entry.address
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET
    }
    preferred = by_interface.get(os.environ.get("GLOO_SOCKET_IFNAME", ""))
    with suppress(OSError):
        preferred = preferred or socket.gethostbyname(socket.gethostname())
    for address in sorted(by_interface.values(), key=lambda address: address != preferred):
        if not ipaddress.ip_address(address).is_loopback:
            return address
    raise UserError("This node has no IPv4 address that the others could reach. Use one node.")


def _is_open(host: str, port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex((host, port)) == 0


def _start_process(
    command: list[str], environment: dict[str, str], cleanup: ExitStack, stdout: Any = None
) -> Process:
    process = subprocess.Popen(command, env=environment, stdout=stdout)
    cleanup.callback(_kill_process_tree, process)
    return process


def _kill_process_tree(process: Process) -> None:
    """Kill a process and its descendants, and nothing else."""
    if process.args[0] == "srun":  # type: ignore[index]
        process.terminate()  # It then kills its tasks.
        with suppress(subprocess.TimeoutExpired):
            process.wait(10)
    if process.poll() is None:  # Otherwise its id may be another's by now.
        with suppress(psutil.Error):
            for descendant in psutil.Process(process.pid).children(recursive=True):
                with suppress(psutil.Error):
                    descendant.kill()
    process.kill()
    process.wait()


def _supervise(driver: Process, cluster: list[Nodes]) -> int:
    """Forward stop signals to the driver, and return its exit status.

    A lost node raises at once. Slurm adds no node to a running job, so only a new allocation helps.
    """
    for number in STOP_SIGNALS:
        signal.signal(number, lambda received, _: driver.send_signal(received))
    while True:
        with suppress(subprocess.TimeoutExpired):
            driver.wait(1)
        if driver.returncode == 0:
            return 0
        for nodes in cluster:
            nodes.check()
        if (status := driver.returncode) is not None:
            if -status in STOP_SIGNALS:
                return os.EX_TEMPFAIL
            # A negative status is the signal that killed it.
            return status if status > 0 else 128 - status


if __name__ == "__main__":
    run(main)
