"""Start the workers: reserve devices, test them, plan memory, start the engine and load the models."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from config.log import log
from config.schema import Config
from rollout.engines.settings import EngineSettings
from single_controller.base.errors import Fault, WorkerError
from single_controller.base.group import Timeout, WorkerGroup
from trainer.cluster.engine_choice import engine_name
from trainer.cluster.generation_client import GenerationClient
from trainer.cluster.known_errors import suggesting_fixes
from trainer.cluster.launcher import connected, load_timeout, open_group
from trainer.cluster.node_checks import connect_workers, device_findings, node_findings, nodes_have_vllm
from trainer.cluster.stop_signals import StopSignals
from trainer.cluster.training_client import TrainingClient
from trainer.console.bars import bar
from trainer.console.findings import report_findings
from trainer.memory.budgets import Budgets
from trainer.memory.launch_plan import LaunchPlan
from trainer.memory.out_of_memory import OutOfMemoryError
from trainer.memory.workload import Workload
from trainer.plugins import load_plugins
from workers.colocated import ColocatedWorker
from workers.roles import Roles


@dataclass
class Workers:
    """A started group of workers, with a client for each of its parts."""

    config: Config
    """The config, with the values that the memory plan has chosen."""
    group: WorkerGroup
    training: TrainingClient | None = None
    generation: GenerationClient | None = None


@contextmanager
def start_workers(
    config: Config,
    declare_roles: Callable[[Config], Roles] | None,
    log_dir: Path,
    stop: StopSignals | None = None,
    workload: Workload | None = None,
    worker_class: type[ColocatedWorker] = ColocatedWorker,
) -> Iterator[Workers]:
    """Run workers within the block. They hold the declared models, if any, and an engine if the run generates."""
    log.info("Starting the workers. Their logs are in %s", log_dir)
    stop, workers = stop or StopSignals(), None
    try:
        with ExitStack() as running:
            # The fractions are those of the time on a CPU. How long a stage takes is not known until it has ended.
            with bar("start-up") as show:
                running.enter_context(connected(config))
                running.enter_context(suggesting_fixes())
                group = running.enter_context(open_group(config, worker_class, log_dir))
                workers = Workers(config, group)
                show(0.35)
                _check_and_prepare(config, group)
                if declare_roles:
                    plan = LaunchPlan(config, declare_roles(config), workload or Workload(), group)
                    workers.config = plan.config
                show(0.4)
                if config.needs_engine:
                    workers.generation = _start_engine(workers.config, group, stop)
                show(0.85)
                if declare_roles:
                    plan.revise()
                    workers.config, budgets = plan.config, Budgets.of(plan.config, plan.largest_cpu_budget)
                    workers.training = _load_models(declare_roles(plan.config), budgets, group, stop)
                else:
                    group.sync_weights()
            group.set_timeout(Timeout(config.trainer.stall_timeout_s, "trainer.stall_timeout_s"))
            group.should_interrupt = stop.were_received
            yield workers
    except WorkerError as error:
        if error.fault is not Fault.MEMORY or not workers:
            raise
        roles = list(declare_roles(config)) if declare_roles else []
        sizes = workers.training.dispatcher.last_sizes if workers.training else None
        raise OutOfMemoryError(error, workers.config, roles, sizes) from None


def _check_and_prepare(config: Config, group: WorkerGroup) -> None:
    report_findings(node_findings(config, group))
    precision = connect_workers(config, group)
    report_findings(device_findings(group, config.trainer.device, precision), shown=("devices",))
    group.set_timeout(load_timeout(config.trainer))
    if config.trainer.plugins:
        group.load_plugins(functools.partial(load_plugins, config.trainer.plugins))


def _start_engine(config: Config, group: WorkerGroup, stop: StopSignals) -> GenerationClient:
    settings = EngineSettings.of(config, engine_name(config.rollout, nodes_have_vllm(group)))
    log.info("Starting %s.", "vLLM" if settings.name == "vllm" else "the built-in engine")
    group.start_engine(settings)
    return GenerationClient(group, stop, settings)


def _load_models(roles: Roles, budgets: Budgets, group: WorkerGroup, stop: StopSignals) -> TrainingClient:
    models = group.load_models(roles)[0]
    for name, model in models.items():
        if model.unpackable_because:
            log.warning("The %s runs one row at a time, since %s.", name, model.unpackable_because)
        else:
            log.info("The %s is packed, on the %s kernel.", name, model.kernel)
    return TrainingClient(group, stop, roles, models, budgets)
