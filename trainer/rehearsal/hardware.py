"""Where a rehearsal runs: on as much of the launch's own hardware as is there and free."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

import torch

from config.errors import UserError
from config.schema import Config
from config.system.machine import usable_cores
from trainer.cluster.launcher import connected, joins_a_cluster
from workers.runtime.node import has_vllm_for

log = logging.getLogger("tandem")
# Each loads torch and vLLM, which takes about 2 GiB and a core for half a minute.
MOST_CPU_WORKERS = 4


@dataclass(frozen=True)
class RehearsalHardware:
    """The devices and the engine of a rehearsal."""

    device: str
    nodes: int
    workers_per_node: int
    engine: str
    is_cluster: bool = False

    @property
    def workers(self) -> int:
        return self.nodes * self.workers_per_node


@contextmanager
def available_hardware(config: Config) -> Iterator[RehearsalHardware]:
    """Stays connected to Ray meanwhile, if the launch uses it."""
    if config.trainer.launcher == "local":
        yield choose_hardware(config, [int(torch.cuda.is_available())], is_cluster=False)
        return
    from single_controller.ray import connect
    from single_controller.ray.pool import free_gpus_by_node

    is_cluster = joins_a_cluster(config)
    with ExitStack() as connection:
        try:
            connection.enter_context(connected(config))
        except UserError as error:
            log.warning("warning: %s The rehearsal runs on a Ray of its own.", error)
            connection.enter_context(connect(address="local"))
            is_cluster = False
        yield choose_hardware(config, free_gpus_by_node(), is_cluster)


def choose_hardware(config: Config, free_gpus: list[int], is_cluster: bool) -> RehearsalHardware:
    trainer, engine = config.trainer, config.rollout.name
    usable = sorted(filter(None, free_gpus), reverse=True)[: trainer.nnodes]
    if trainer.device == "cuda" and usable:
        per_node = 1 if trainer.launcher == "local" else min(trainer.n_gpus_per_node or usable[-1], usable[-1])
        return RehearsalHardware("cuda", len(usable), per_node, engine, is_cluster)
    is_as_launched = is_cluster and trainer.device == "cpu"
    if not (is_as_launched or has_vllm_for("cpu")):
        engine = "hf"
    if trainer.launcher == "local":
        return RehearsalHardware("cpu", 1, 1, engine)
    nodes, parallel = min(trainer.nnodes, len(free_gpus)), config.rollout.tensor_model_parallel_size
    most = max(MOST_CPU_WORKERS, usable_cores() // 4)
    replica = max(size for size in range(1, most + 1) if parallel % size == 0) if engine != "hf" else 1
    per_node = math.lcm(replica, nodes) // nodes
    return RehearsalHardware("cpu", nodes, per_node if nodes * per_node > 1 else 2, engine, is_cluster)
