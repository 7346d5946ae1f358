"""Bring the workers up: devices, process group, engine, models."""

import functools
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from config.errors import UserError
from config.schema import ROLLOUT, Config
from rollout.vllm_arguments import vllm_environment
from single_controller.ray import RayClassWithInitArgs, RayResourcePool, RayWorkerGroup, connect
from single_controller.ray.pool import gpus_per_node
from trainer.checks.inputs import engine_name
from trainer.plugins import load_plugins
from trainer.worker_group import Workers
from workers.colocated import ColocatedWorker

log = logging.getLogger("tandem")


@contextmanager
def start_workers(
    config: Config, with_critic: bool, log_dir: Path, worker_class: type[ColocatedWorker]
) -> Iterator[Workers]:
    trainer, engine = config.trainer, engine_name(config)
    on_gpu = trainer.device == "cuda"
    with connect(**config.ray_kwargs.ray_init):
        per_node = trainer.n_gpus_per_node or (on_gpu and gpus_per_node()) or 1
        pool = RayResourcePool([per_node] * trainer.nnodes, use_gpu=on_gpu)
        with RayWorkerGroup(
            pool,
            RayClassWithInitArgs(worker_class, config),
            ray_wait_register_center_timeout=trainer.ray_wait_register_center_timeout,
            worker_env=vllm_environment(trainer.device) if engine == "vllm" else {},
            log_dir=log_dir,
        ) as group:
            if pool.world_size % config.rollout.tensor_model_parallel_size:
                raise UserError(f"{ROLLOUT}.tensor_model_parallel_size must divide the {pool.world_size} devices.")
            if trainer.plugins:
                files = [str(Path(file).expanduser().absolute()) for file in trainer.plugins]
                group.load_plugins(functools.partial(load_plugins, files))
            log.info("%d worker(s) on %s, computing in %s.", pool.world_size, trainer.device, group.connect()[0])
            log.info(
                "Starting %s. The workers' logs are in %s",
                "vLLM" if engine == "vllm" else "the built-in engine",
                log_dir,
            )
            group.start_engine(engine)
            facts = group.load_models(with_critic)[0]
            for role, model in facts.items():
                if model.unpackable_because:
                    log.warning("The %s runs one row at a time, since %s.", role, model.unpackable_because)
                else:
                    log.info("The %s is packed, on the %s kernel.", role, model.kernel)
            yield Workers(config, group, facts)
