"""Start the workers: reserve devices, test them, plan memory, start the engine and load the
models."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from config.log import log
from config.schema import ROLLOUT, Config
from rollout.engines.settings import EngineSettings
from single_controller.base.errors import Fault, WorkerError
from single_controller.base.group import WorkerGroup
from trainer.cluster.engine_choice import engine_name
from trainer.cluster.generator import Generator
from trainer.cluster.known_errors import suggesting_fixes
from trainer.cluster.launcher import (
    Placement,
    connected,
    load_timeout,
    open_group,
    reserved_devices,
    stall_timeout,
    start_ray_group,
)
from trainer.cluster.models import Models
from trainer.cluster.node_checks import (
    connect_workers,
    device_findings,
    node_findings,
    nodes_have_vllm,
    replica_findings,
)
from trainer.cluster.separate_generator import SeparateGenerator
from trainer.cluster.stop_signals import StopSignals
from trainer.console.bars import bar
from trainer.console.findings import report_findings
from trainer.memory.budgets import MicroBatchLimits
from trainer.memory.launch_plan import LaunchPlan
from trainer.memory.out_of_memory import OutOfMemoryError
from trainer.memory.workload import Workload
from trainer.plugins import load_plugins
from workers.colocated import ColocatedWorker
from workers.roles import Roles, loaded_roles


@dataclass
class Workers:
    """A started group of workers, with the handles on its models and its engine."""

    config: Config
    """The config, with the values that the memory plan has chosen."""
    group: WorkerGroup
    models: Models | None = None
    generator: Generator | None = None

    @property
    def devices(self) -> int:
        """The number of devices that train or generate."""
        return self.group.world_size + (self.generator.own_devices if self.generator else 0)


@contextmanager
def start_workers(
    config: Config,
    declare_roles: Callable[[Config], Roles] | None,
    log_dir: Path,
    stop: StopSignals | None = None,
    workload: Workload | None = None,
    worker_class: type[ColocatedWorker] = ColocatedWorker,
) -> Iterator[Workers]:
    """Run workers within the block.

    They hold the declared models, if any, and an engine if the run generates.
    """
    log.info("Starting the workers. Their logs are in %s", log_dir)
    stop, workers, separate = stop or StopSignals(), None, None
    try:
        with ExitStack() as running:
            # The fractions are those of the time on a CPU. How long a stage takes is not known
            # until it has ended.
            with bar("start-up") as show:
                running.enter_context(connected(config))
                running.enter_context(suggesting_fixes())
                placement, others = running.enter_context(reserved_devices(config))
                group = running.enter_context(open_group(config, worker_class, log_dir, placement))
                workers = Workers(config, group)
                show(0.35)
                _check_and_prepare(config, group)
                if declare_roles:
                    plan = LaunchPlan(config, declare_roles, workload or Workload(), group)
                    workers.config = plan.config
                show(0.4)
                if config.needs_engine:
                    settings = _engine_settings(workers.config, group)
                    if config.has_separate_engines:  # They start on threads, while the models load.
                        start = functools.partial(
                            _start_replica, config, settings, worker_class, log_dir, others
                        )
                        separate = SeparateGenerator(group, stop, settings, config, start)
                    else:
                        group.start_engine(settings)
                    workers.generator = separate or Generator(group, stop, settings)
                    running.callback(workers.generator.close)
                show(0.85)
                if declare_roles:
                    plan.revise()
                    workers.config = plan.config
                    roles = declare_roles(plan.config)
                    budgets = MicroBatchLimits.of(plan.config, roles, plan.largest_cpu_budget)
                    workers.models = models = _load_models(roles, budgets, group, stop)
                    if separate:
                        separate.wait_until_started(lambda: models.actor.version)
                else:
                    group.sync_weights()
            group.set_timeout(stall_timeout(config.trainer))
            yield workers
    except WorkerError as error:
        if error.fault is not Fault.MEMORY or not workers:
            raise
        roles = declare_roles(workers.config) if declare_roles else {}
        last = workers.models.planner.last if workers.models else None
        raise OutOfMemoryError(error, workers.config, roles, last) from None


def _check_and_prepare(config: Config, group: WorkerGroup) -> None:
    report_findings(node_findings(config, group))
    precision = connect_workers(config, group)
    report_findings(device_findings(group, config.trainer.device, precision), shown=("devices",))
    _load_plugins(config, group)


def _load_plugins(config: Config, group: WorkerGroup) -> None:
    group.set_timeout(load_timeout(config.trainer))
    if config.trainer.plugins:
        group.load_plugins(functools.partial(load_plugins, config.trainer.plugins, config.plugins))


def _engine_settings(config: Config, group: WorkerGroup) -> EngineSettings:
    settings = EngineSettings.of(config, engine_name(config.rollout, nodes_have_vllm(group)))
    where = f" on {config.rollout.devices} more device(s)" if config.has_separate_engines else ""
    log.info("Starting %s%s.", "vLLM" if settings.name == "vllm" else "the built-in engine", where)
    return settings


def _start_replica(
    config: Config,
    settings: EngineSettings,
    worker_class: type[ColocatedWorker],
    log_dir: Path,
    placements: list[Placement],
    index: int,
    check: Callable[[], None],
) -> WorkerGroup:
    """Start the workers of one separate replica, with an engine that has no weights yet."""
    config = config.with_values({f"{ROLLOUT}.name": settings.name})
    with ExitStack() as running:
        group = start_ray_group(
            config, worker_class, log_dir / f"replica_{index}", placements[index], check
        )
        running.enter_context(group)
        report_findings(replica_findings(config, group))
        _load_plugins(config, group)
        group.start_engine(settings)
        group.set_timeout(stall_timeout(config.trainer))
        running.pop_all()
    return group


def _load_models(
    roles: Roles, budgets: MicroBatchLimits, group: WorkerGroup, stop: StopSignals
) -> Models:
    infos = group.load_models(roles)[0]
    for name in loaded_roles(roles):
        if reason := infos[name].unpackable_because:
            log.warning("The %s runs one row at a time, since %s.", name, reason)
        else:
            log.info("The %s is packed, on the %s kernel.", name, infos[name].kernel)
    return Models(group, stop, roles, infos, budgets)
