"""Start the workers: reserve and test devices, plan memory, start the engine, load the models."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass
from pathlib import Path

from config.errors import DivergedError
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
from workers.runtime.device import FP16_CURE


@dataclass
class Workers:
    """A started group of workers, with the handles on its models and its engine."""

    config: Config
    """The config, with the values that the memory plan has chosen."""
    group: WorkerGroup
    models: Models | None = None
    generator: Generator | None = None
    precision: str = "auto"
    """The precision that the group has agreed on."""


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
    stop = stop or StopSignals()
    workers = None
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
                report_findings(node_findings(config, group))
                roles = declare_roles(config) if declare_roles else {}
                report_findings(device_findings(config, group, roles), shown=("devices",))
                workers.precision = group.describe_device()[0].precision
                _load_plugins(config, group)
                if declare_roles:
                    plan = LaunchPlan(config, declare_roles, workload or Workload(), group)
                    workers.config = plan.config
                show(0.4)
                # The engine comes first, so that the plan can measure what it leaves to the models.
                if config.needs_engine:
                    generator = _start_generator(workers, stop, worker_class, log_dir, others)
                    workers.generator = running.enter_context(closing(generator))
                show(0.85)
                if declare_roles:
                    plan.revise()
                    workers.config = plan.config
                    _load_models(workers, declare_roles(plan.config), plan.largest_cpu_budget, stop)
                else:
                    group.sync_weights()  # With no actor, the engine reads the model's files.
            group.set_timeout(stall_timeout(config.trainer))
            yield workers
    except DivergedError as error:
        if not workers or workers.precision != "fp16":
            raise
        raise DivergedError(
            f"{error}\nThe run computes in fp16, whose largest number is 65,504, so the model may "
            f"only have outgrown that. {FP16_CURE}"
        ) from None
    except WorkerError as error:
        if error.fault is not Fault.MEMORY or not workers:
            raise
        roles = declare_roles(workers.config) if declare_roles else {}
        last = workers.models.planner.last if workers.models else None
        raise OutOfMemoryError(error, workers.config, roles, last) from None


def _load_plugins(config: Config, group: WorkerGroup) -> None:
    group.set_timeout(load_timeout(config.trainer))
    if config.trainer.plugins:
        group.load_plugins(functools.partial(load_plugins, config.trainer.plugins, config.plugins))


def _start_generator(
    workers: Workers,
    stop: StopSignals,
    worker_class: type[ColocatedWorker],
    log_dir: Path,
    placements: list[Placement],
) -> Generator:
    """Start the engines, without weights. Separate ones start on threads, while the models load."""
    name = engine_name(workers.config.rollout, nodes_have_vllm(workers.group))
    config = workers.config.with_values({f"{ROLLOUT}.name": name})
    settings = EngineSettings.of(config, name)
    where = f" on {config.rollout.devices} more device(s)" if config.has_separate_engines else ""
    log.info("Starting %s%s.", "vLLM" if name == "vllm" else "the built-in engine", where)
    if not config.has_separate_engines:
        workers.group.start_engine(settings)
        return Generator(workers.group, stop, settings)

    # A newer GPU would choose bf16 by itself, and round the trainer's small updates away.
    if workers.precision == "fp16":
        config = config.with_values({"trainer.precision": "fp16"})

    def start_replica(index: int, check: Callable[[], None]) -> WorkerGroup:
        logs = log_dir / f"replica_{index}"
        group = start_ray_group(config, worker_class, logs, placements[index], check)
        with ExitStack() as on_failure:
            on_failure.enter_context(group)
            report_findings(replica_findings(config, group))
            _load_plugins(config, group)
            group.start_engine(settings)
            group.set_timeout(stall_timeout(config.trainer))
            on_failure.pop_all()
        return group

    return SeparateGenerator(workers.group, stop, settings, config.trainer, start_replica)


def _load_models(workers: Workers, roles: Roles, most_cpu_tokens: int, stop: StopSignals) -> None:
    group = workers.group
    limits = MicroBatchLimits.of(workers.config, roles, most_cpu_tokens)
    infos = group.load_models(roles)[0]
    for name in loaded_roles(roles):
        if reason := infos[name].unpackable_because:
            log.warning("The %s runs one row at a time, since %s.", name, reason)
        else:
            log.info("The %s is packed, on the %s kernel.", name, infos[name].kernel)
    workers.models = models = Models(group, stop, roles, infos, limits)
    if isinstance(workers.generator, SeparateGenerator):
        workers.generator.wait_until_started(lambda: models.actor.version)
