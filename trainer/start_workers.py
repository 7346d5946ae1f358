"""Bring the workers up: devices, probes, engine, models."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from config.schema import Config
from single_controller.ray import connect
from single_controller.ray.pulse import Patience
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

log = logging.getLogger("tandem")


@contextmanager
def start_workers(
    config: Config, with_critic: bool, log_dir: Path, worker_class: type[ColocatedWorker]
) -> Iterator[Workers]:
    trainer = config.trainer
    log.info("Starting the workers. Their logs are in %s", log_dir)
    with connect(**config.ray_kwargs.ray_init), suggesting_cures(), open_group(config, worker_class, log_dir) as group:
        heed(node_findings(config, group))
        heed(device_findings(config, group), shown=("devices",))
        group.watch.patience = load_patience(config)
        if trainer.device == "cuda" or trainer.gpu_memory_gb:
            memory, number = group.capacity()[0]
            config = planned(config, Hardware(group.world_size, GIB * (trainer.gpu_memory_gb or 0) or memory, number))
            group.configure(config)
        engine = None if config.supervised else engine_name(config, nodes_have_vllm(group))
        if trainer.plugins:
            group.load_plugins(functools.partial(load_plugins, trainer.plugins))
        if engine:
            log.info("Starting %s.", "vLLM" if engine == "vllm" else "the built-in engine")
        group.start_engine(engine)
        facts = group.load_models(with_critic)[0]
        for role, model in facts.items():
            if model.unpackable_because:
                log.warning("The %s runs one row at a time, since %s.", role, model.unpackable_because)
            else:
                log.info("The %s is packed, on the %s kernel.", role, model.kernel)
        group.watch.patience = Patience(trainer.stall_timeout_s, "trainer.stall_timeout_s")
        yield Workers(config, group, facts)
