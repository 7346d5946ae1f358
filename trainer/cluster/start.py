"""Bring the workers up: devices, probes, engine, models."""

import functools
import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from config.schema import Config
from single_controller.base.errors import Fault, WorkerError
from single_controller.base.group import Timeout, WorkerGroup
from trainer.checks.inputs import engine_name
from trainer.cluster.known_errors import suggesting_fixes
from trainer.cluster.launcher import connected, load_timeout, open_group
from trainer.cluster.node_checks import device_findings, node_findings, nodes_have_vllm
from trainer.cluster.workers import Workers
from trainer.console.bars import bar
from trainer.console.findings import report_findings
from trainer.memory.launch_plan import LaunchPlan
from trainer.memory.out_of_memory import OutOfMemoryError
from trainer.memory.workload import Workload
from trainer.plugins import load_plugins
from workers.colocated import ColocatedWorker
from workers.generation import EngineWorker
from workers.models.info import ModelInfo

log = logging.getLogger("tandem")


@contextmanager
def start_workers(
    config: Config, with_critic: bool, log_dir: Path, worker_class: type[EngineWorker], workload: Workload | None = None
) -> Iterator[Workers]:
    log.info("Starting the workers. Their logs are in %s", log_dir)
    plan = workers = None
    try:
        with ExitStack() as running:
            # The shares are those of the time on a CPU. How long a stage takes is not known until it has ended.
            with bar("start-up") as show:
                running.enter_context(connected(config))
                running.enter_context(suggesting_fixes())
                group = running.enter_context(open_group(config, worker_class, log_dir))
                show(0.35)
                report_findings(node_findings(config, group))
                report_findings(device_findings(config, group), shown=("devices",))
                group.set_timeout(load_timeout(config.trainer))
                if issubclass(worker_class, ColocatedWorker):
                    plan = LaunchPlan(config, workload or Workload(), group)
                show(0.4)
                _start_engine(config, group)
                show(0.85)
                if plan:
                    plan.revise()
                facts = _load_models(group, with_critic)
            group.set_timeout(Timeout(config.trainer.stall_timeout_s, "trainer.stall_timeout_s"))
            if plan:
                workers = Workers(plan.config, group, facts, plan.largest_cpu_budget)
            yield workers or Workers(config, group, facts)
    except WorkerError as error:
        if error.fault is not Fault.MEMORY:
            raise
        raise OutOfMemoryError(
            error, plan.config if plan else config, workers.last_sizes if workers else None
        ) from None


def _start_engine(config: Config, group: WorkerGroup) -> None:
    engine = engine_name(config, nodes_have_vllm(group)) if config.needs_engine else None
    if config.trainer.plugins:
        group.load_plugins(functools.partial(load_plugins, config.trainer.plugins))
    if engine:
        log.info("Starting %s.", "vLLM" if engine == "vllm" else "the built-in engine")
    group.start_engine(engine)


def _load_models(group: WorkerGroup, with_critic: bool) -> dict[str, ModelInfo]:
    facts: dict[str, ModelInfo] = group.load_models(with_critic)[0]
    for role, model in facts.items():
        if model.unpackable_because:
            log.warning("The %s runs one row at a time, since %s.", role, model.unpackable_because)
        else:
            log.info("The %s is packed, on the %s kernel.", role, model.kernel)
    return facts
