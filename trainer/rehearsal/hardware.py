"""Choose where a rehearsal runs: on as much of the launch's hardware as is free, or on CPUs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import torch

from config.errors import UserError
from config.log import log
from config.schema import MODE, ROLLOUT, Config
from tandem_internal.machine import usable_cores
from trainer.cluster.launcher import connected, joins_a_cluster
from workers.runtime.node import has_vllm_for

# Each worker loads torch and vLLM, which takes about 2 GiB and a core for half a minute.
MAX_CPU_WORKERS = 4


@dataclass(frozen=True)
class RehearsalHardware:
    """The devices and the rollout engine that a rehearsal runs on."""

    device: str
    nodes: int
    workers_per_node: int
    engine: str
    is_cluster: bool = False
    """Whether the rehearsal runs on an existing Ray cluster, and not on a local instance."""
    generating: int = 0
    """The number of further devices, on one node, that only generate."""

    @property
    def workers(self) -> int:
        return self.nodes * self.workers_per_node


@contextmanager
def available_hardware(config: Config) -> Iterator[RehearsalHardware]:
    """Yield the hardware for a rehearsal.

    If the launch uses Ray, the block runs connected to it.
    """
    if config.trainer.launcher == "local":
        yield choose_hardware(config, [int(torch.cuda.is_available())], is_cluster=False)
        return
    from single_controller.ray import connect
    from single_controller.ray.resource_pool import free_gpus_by_node

    is_cluster = joins_a_cluster(config)
    with ExitStack() as connection:
        try:
            connection.enter_context(connected(config))
        except UserError as error:
            log.warning("warning: %s The rehearsal runs on a local Ray instance instead.", error)
            connection.enter_context(connect(address="local"))
            is_cluster = False
        yield choose_hardware(config, free_gpus_by_node(), is_cluster)


def choose_hardware(config: Config, free_gpus: list[int], is_cluster: bool) -> RehearsalHardware:
    """Return the hardware that is closest to the launch's.

    `free_gpus` has the number of free GPUs on each node.
    """
    trainer, engine = config.trainer, config.rollout.name
    if config.has_separate_engines:
        return _with_separate_engines(config, free_gpus, is_cluster)
    usable = sorted((count for count in free_gpus if count), reverse=True)[: trainer.nnodes]
    if trainer.device == "cuda" and usable:
        wanted = 1 if trainer.launcher == "local" else trainer.n_gpus_per_node or usable[-1]
        return RehearsalHardware("cuda", len(usable), min(wanted, usable[-1]), engine, is_cluster)
    is_cpu_cluster = is_cluster and trainer.device == "cpu"
    if not (is_cpu_cluster or has_vllm_for("cpu")):
        engine = "hf"
    if trainer.launcher == "local":
        return RehearsalHardware("cpu", 1, 1, engine)
    nodes = min(trainer.nnodes, len(free_gpus))
    most = 1 if engine == "hf" else max(MAX_CPU_WORKERS, usable_cores() // 4)
    replica_size = _largest_divisor(config.rollout.tensor_model_parallel_size, most)
    # A single worker would not exercise the collectives.
    workers = max(math.lcm(replica_size, nodes), 2)
    return RehearsalHardware("cpu", nodes, workers // nodes, engine, is_cluster)


def _with_separate_engines(
    config: Config, free_gpus: list[int], is_cluster: bool
) -> RehearsalHardware:
    """Set one replica's devices aside, and give the trainer as much of the rest as it asks for."""
    size, colocated = config.rollout.tensor_model_parallel_size, config.with_values({MODE: "sync"})
    if config.trainer.device == "cuda" and sum(free_gpus) > 1:
        most, *others = sorted(free_gpus, reverse=True)
        generating = _largest_divisor(size, most if any(others) else most - 1)
        hardware = choose_hardware(colocated, [most - generating, *others], is_cluster)
        return replace(hardware, generating=generating)
    colocated = colocated.with_values({f"{ROLLOUT}.tensor_model_parallel_size": 1})
    hardware = choose_hardware(colocated, [0] * len(free_gpus), is_cluster)
    return replace(hardware, generating=1 if hardware.engine == "hf" else math.gcd(size, 2))


def _largest_divisor(number: int, most: int) -> int:
    return max(divisor for divisor in range(1, most + 1) if number % divisor == 0)
