"""Bring the workers up: devices, probes, engine, models."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from config.schema import Config
from single_controller.ray import RayWorkerGroup, connect
from single_controller.ray.pulse import Patience
from trainer.bars import bar
from trainer.checks.inputs import engine_name
from trainer.checks.nodes import device_findings, load_patience, node_findings, nodes_have_vllm, open_group
from trainer.checks.report import heed
from trainer.cures import suggesting_cures
from trainer.memory.estimate import Hardware
from trainer.memory.plan import planned
from trainer.plugins import load_plugins
from trainer.worker_group import Workers
from workers.colocated import ColocatedWorker
from workers.device import GIB
from workers.engine_worker import EngineWorker
from workers.facts import ModelFacts

log = logging.getLogger("tandem")


@contextmanager
def start_workers(
    config: Config, with_critic: bool, log_dir: Path, worker_class: type[EngineWorker]
) -> Iterator[Workers]:
    log.info("Starting the workers. Their logs are in %s", log_dir)
    with ExitStack() as running:
        # The shares are those of the time on a CPU. How long a stage takes is not known until it has ended.
        with bar("start-up") as show:
            running.enter_context(connect(**config.ray_kwargs.ray_init))
            running.enter_context(suggesting_cures())
            group = running.enter_context(open_group(config, worker_class, log_dir))
            show(0.35)
            heed(node_findings(config, group))
            heed(device_findings(config, group), shown=("devices",))
            group.watch.patience = load_patience(config)
            if issubclass(worker_class, ColocatedWorker):
                config = _with_planned_memory(config, group)
            show(0.4)
            _start_engine(config, group)
            show(0.85)
            facts = _load_models(group, with_critic)
        group.watch.patience = Patience(config.trainer.stall_timeout_s, "trainer.stall_timeout_s")
        yield Workers(config, group, facts)


def _with_planned_memory(config: Config, group: RayWorkerGroup) -> Config:
    if config.trainer.device == "cuda" or config.trainer.gpu_memory_gb:
        memory, number = group.capacity()[0]
        wanted = GIB * (config.trainer.gpu_memory_gb or 0)
        config = planned(config, Hardware(group.world_size, wanted or memory, number))
        group.configure(config)
    return config


def _start_engine(config: Config, group: RayWorkerGroup) -> None:
    engine = engine_name(config, nodes_have_vllm(group)) if config.needs_engine else None
    if config.trainer.plugins:
        group.load_plugins(functools.partial(load_plugins, config.trainer.plugins))
    if engine:
        log.info("Starting %s.", "vLLM" if engine == "vllm" else "the built-in engine")
    group.start_engine(engine)


def _load_models(group: RayWorkerGroup, with_critic: bool) -> dict[str, ModelFacts]:
    facts: dict[str, ModelFacts] = group.load_models(with_critic)[0]
    for role, model in facts.items():
        if model.unpackable_because:
            log.warning("The %s runs one row at a time, since %s.", role, model.unpackable_because)
        else:
            log.info("The %s is packed, on the %s kernel.", role, model.kernel)
    return facts
