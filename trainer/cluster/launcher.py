"""Open a group of workers where `trainer.launcher` says: on Ray, or in this process.

Ray is imported only inside the functions that use it, so that a local run works where it is not installed.
"""

import functools
import logging
import os
import re
import sys
import uuid
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path

from config.log import log
from config.schema import Config, TrainerConfig
from config.system.paths import nearest_existing
from rollout.engines.vllm.arguments import vllm_environment
from single_controller.base.gpus import GpuInfo
from single_controller.base.group import Timeout, WorkerGroup
from single_controller.local import LocalWorkerGroup
from workers.device_worker import DeviceWorker
from workers.runtime.node import NodeReport, prepare_node

# These variables reach the workers as a call's argument, since Ray's logs and dashboard show its runtime environment.
FORWARDED = re.compile(
    r"(HF|HUGGING_FACE|HUGGINGFACE|TRANSFORMERS|WANDB|GLOO|NCCL|TORCH_NCCL|PYTORCH|VLLM)_(?!HOST_IP|SERVICE)"
)
# Ray sets the variable for itself, so the user's own value is read before Ray starts.
NO_BREAKPOINTS = {"PYTHONBREAKPOINT": "0"} if os.environ.get("PYTHONBREAKPOINT") == "0" else {}
Prepare = Callable[[], NodeReport]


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


def load_timeout(trainer: TrainerConfig) -> Timeout:
    return Timeout(trainer.load_timeout_s, "trainer.load_timeout_s", logs_waiting=True)


@contextmanager
def open_group(config: Config, worker_class: type[DeviceWorker], log_dir: Path) -> Iterator[WorkerGroup]:
    """Keep a worker running on each of the launch's devices for the duration of the block."""
    trainer, may_use_vllm = config.trainer, config.needs_engine and config.rollout.name != "hf"
    environment = vllm_environment(trainer.device) if may_use_vllm else {}
    marker = nearest_existing(trainer.run_folder) / f".marker-{uuid.uuid4().hex}"
    prepare = functools.partial(prepare_node, trainer.device, may_use_vllm, marker, trainer.probe_timeout_s)
    with ExitStack() as running:
        marker.touch()
        try:
            if trainer.launcher == "local":
                running.enter_context(_hiding_ray())
                running.enter_context(_logging_vllm_to(log_dir / "rank_0.log"))
                group = running.enter_context(_local_group(trainer.device, worker_class, environment, prepare))
            else:
                group = running.enter_context(_ray_group(trainer, worker_class, environment, prepare, log_dir))
        finally:
            marker.unlink()
        yield group


def _ray_group(
    trainer: TrainerConfig, worker_class: type, environment: dict[str, str], prepare: Prepare, log_dir: Path
) -> WorkerGroup:
    from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup
    from single_controller.ray.pool import pool_with_all_gpus

    on_gpu, wait_s = trainer.device == "cuda", trainer.ray_wait_register_center_timeout
    if on_gpu and not trainer.n_gpus_per_node:
        pool = pool_with_all_gpus(trainer.nnodes, wait_s)
    else:
        pool = RayResourcePool([trainer.n_gpus_per_node or 1] * trainer.nnodes, on_gpu)
    forwarded = {name: value for name, value in os.environ.items() if FORWARDED.match(name)}
    return RayWorkerGroup(
        pool,
        RayClassWithInitArgs(worker_class),
        ray_wait_register_center_timeout=wait_s,
        worker_env=forwarded | NO_BREAKPOINTS | environment,
        log_dir=log_dir,
        prepare=prepare,
        import_timeout=load_timeout(trainer),
    )


def _local_group(device: str, worker_class: type, environment: dict[str, str], prepare: Prepare) -> WorkerGroup:
    if device == "cuda" and (gpus := GpuInfo.here(os.environ).usable) > 1:
        log.info("trainer.launcher=local uses the first of %d GPUs. CUDA_VISIBLE_DEVICES chooses another.", gpus)
    build = functools.partial(worker_class, has_own_process=False)
    return LocalWorkerGroup(build, environment | {"VLLM_CONFIGURE_LOGGING": "0"}, prepare)


@contextmanager
def _hiding_ray() -> Iterator[None]:
    """Make Ray unimportable, since vLLM imports it wherever it is installed, only to ask whether it is running."""
    if "ray" in sys.modules:
        yield
        return
    sys.modules["ray"] = None  # type: ignore[assignment]
    try:
        yield
    finally:
        del sys.modules["ray"]


@contextmanager
def _logging_vllm_to(file: Path) -> Iterator[None]:
    """Send vLLM's messages to the rank's log, as under Ray, and not to the terminal."""
    file.parent.mkdir(parents=True, exist_ok=True)
    logger, handler = logging.getLogger("vllm"), logging.FileHandler(file)
    handler.setFormatter(logging.Formatter("%(levelname)s %(asctime)s %(name)s: %(message)s"))
    logger.setLevel(os.environ.get("VLLM_LOGGING_LEVEL", "INFO").upper())
    logger.propagate = False
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        handler.close()
