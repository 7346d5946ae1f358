"""Open a group of workers where `trainer.launcher` says: on Ray, or in this process.

Ray is imported only inside the functions that use it, so that a local run works where it is not
installed.
"""

import functools
import logging
import math
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from config.log import log
from config.schema import ROLLOUT, Config, TrainerConfig
from config.secrets import redacted
from rollout.engines.vllm.arguments import vllm_environment
from rollout.environments.tools.files import named_variables
from single_controller.base.gpus import GpuInfo
from single_controller.base.group import Timeout, WorkerGroup
from single_controller.local import LocalWorkerGroup
from tandem_internal.paths import nearest_existing
from workers.device_worker import DeviceWorker
from workers.runtime.node import NodeReport, prepare_node

if TYPE_CHECKING:
    from single_controller.ray import RayResourcePool

# These variables reach the workers as a call's argument, since Ray's logs and dashboard show its
# runtime environment.
FORWARDED = re.compile(
    r"(HF|HUGGING_FACE|HUGGINGFACE|TRANSFORMERS|WANDB|GLOO|NCCL|TORCH_NCCL|PYTORCH|VLLM)_(?!HOST_IP|SERVICE)"
)
# Ray sets the variable for itself, so the user's own value is read before Ray starts.
NO_BREAKPOINTS = {"PYTHONBREAKPOINT": "0"} if os.environ.get("PYTHONBREAKPOINT") == "0" else {}
# On CPUs, a replica reserves next to nothing, so that a small machine can hold several.
REPLICA_CPUS = 0.01
POOL_KEYS = f"nnodes or n_gpus_per_node under trainer or {ROLLOUT}, whose devices add up"


def connected(config: Config) -> AbstractContextManager[None]:
    """Return a context that is connected to the launch's Ray cluster, if it has one."""
    if config.trainer.launcher == "local":
        return nullcontext()
    from single_controller.ray import connect

    return connect(**config.ray_kwargs.ray_init)


def joins_a_cluster(config: Config) -> bool:
    """Return whether the workers will run on a Ray cluster that exists already."""
    address = config.ray_kwargs.ray_init.get("address") or os.environ.get("RAY_ADDRESS")
    return config.trainer.launcher == "ray" and address not in (None, "", "local")


def stall_timeout(trainer: TrainerConfig) -> Timeout:
    return Timeout(trainer.stall_timeout_s, "trainer.stall_timeout_s")


def load_timeout(trainer: TrainerConfig) -> Timeout:
    return Timeout(trainer.load_timeout_s, "trainer.load_timeout_s", logs_waiting=True)


@dataclass(frozen=True)
class Placement:
    """The devices of one group of Ray workers."""

    pool: "RayResourcePool"
    neighbours: int = 0
    """The workers of the run's other groups that share a node with this one's."""


@contextmanager
def reserved_devices(config: Config) -> Iterator[tuple[Placement | None, list[Placement]]]:
    """Reserve the trainer's devices, unless the run is local, and each separate replica's."""
    if config.trainer.launcher == "local":
        yield None, []
        return
    from single_controller.ray.resource_pool import (
        RayResourcePool,
        live_nodes,
        pool_with_all_gpus,
        require_possible,
    )

    trainer, rollout = config.trainer, config.rollout
    on_gpu, wait_s = trainer.device == "cuda", trainer.ray_wait_register_center_timeout
    if on_gpu and not trainer.n_gpus_per_node:
        pools = [pool_with_all_gpus(trainer.nnodes, wait_s)]
    else:
        pools = [RayResourcePool([trainer.n_gpus_per_node or 1] * trainer.nnodes, on_gpu)]
    size, per_node = rollout.tensor_model_parallel_size, rollout.n_gpus_per_node or 1
    shape = [min(size, per_node)] * math.ceil(size / per_node)
    if config.has_separate_engines:
        pools += [
            RayResourcePool(shape, on_gpu, cpus=REPLICA_CPUS, keys=POOL_KEYS)
            for _ in range(rollout.devices // size)
        ]
        require_possible(pools)
        pools[0].prefers_drivers_node = True  # Then the loss of another node costs only replicas.
    with ExitStack() as holding:
        own, *replicas = [holding.enter_context(pool.held(wait_s)) for pool in pools]
        shares_nodes = bool(replicas) and len(live_nodes()) < trainer.nnodes + rollout.nnodes
        beside_replica = per_node - shape[0] + (own.process_on_nodes[0] if shares_nodes else 0)
        beside_trainer = per_node if shares_nodes else 0
        yield Placement(own, beside_trainer), [Placement(pool, beside_replica) for pool in replicas]


@contextmanager
def open_group(
    config: Config, worker_class: type[DeviceWorker], log_dir: Path, placement: Placement | None
) -> Iterator[WorkerGroup]:
    """Within the block, run a worker on each of the devices, or without any in this process."""
    if placement:
        with start_ray_group(config, worker_class, log_dir, placement) as group:
            yield group
        return
    if config.trainer.device == "cuda" and (gpus := GpuInfo.here(os.environ).usable) > 1:
        log.info(
            f"trainer.launcher=local uses the first of {gpus} GPUs. CUDA_VISIBLE_DEVICES chooses "
            "another."
        )
    build = functools.partial(worker_class, has_own_process=False)
    with _hiding_ray(), _logging_vllm_to(log_dir / "rank_0.log"), ExitStack() as running:
        with _node_preparation(config) as (variables, prepare):
            variables = variables | {"VLLM_CONFIGURE_LOGGING": "0"}
            group = running.enter_context(LocalWorkerGroup(build, variables, prepare))
        yield group


def start_ray_group(
    config: Config,
    worker_class: type,
    log_dir: Path,
    placement: Placement,
    check: Callable[[], None] = lambda: None,
) -> WorkerGroup:
    """Start a worker on each of the devices.

    `check` is called while they are waited for, and may raise.
    """
    from single_controller.ray import RayClassWithInitArgs, RayWorkerGroup

    forwarded = {name: value for name, value in os.environ.items() if FORWARDED.match(name)}
    forwarded |= named_variables(config.rollout)
    with _node_preparation(config) as (variables, prepare):
        return RayWorkerGroup(
            placement.pool,
            RayClassWithInitArgs(worker_class),
            ray_wait_register_center_timeout=config.trainer.ray_wait_register_center_timeout,
            worker_env=forwarded | NO_BREAKPOINTS | variables,
            log_dir=log_dir,
            prepare=prepare,
            import_timeout=load_timeout(config.trainer),
            neighbours=placement.neighbours,
            check=check,
        )


@contextmanager
def _node_preparation(config: Config) -> Iterator[tuple[dict[str, str], Callable[[], NodeReport]]]:
    """Yield the workers' variables, and a function that checks a node within the block."""
    trainer, may_use_vllm = config.trainer, config.needs_engine and config.rollout.name != "hf"
    marker = nearest_existing(trainer.run_folder) / f".marker-{uuid.uuid4().hex}"
    prepare = functools.partial(
        prepare_node, trainer.device, may_use_vllm, marker, trainer.probe_timeout_s
    )
    marker.touch()
    try:
        yield vllm_environment(trainer.device) if may_use_vllm else {}, prepare
    finally:
        marker.unlink()


@contextmanager
def _hiding_ray() -> Iterator[None]:
    """Make Ray unimportable. vLLM would import it only to ask whether it is running."""
    if "ray" in sys.modules:
        yield
        return
    sys.modules["ray"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["ray"]


class _RedactingFormatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return redacted(super().format(record))


@contextmanager
def _logging_vllm_to(file: Path) -> Iterator[None]:
    """Send vLLM's messages to the rank's log, as under Ray, and not to the terminal."""
    file.parent.mkdir(parents=True, exist_ok=True)
    logger, handler = logging.getLogger("vllm"), logging.FileHandler(file)
    handler.setFormatter(_RedactingFormatter("%(levelname)s %(asctime)s %(name)s: %(message)s"))
    logger.setLevel(os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper())
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
