"""Plan a launch from what its workers measure on their devices.

An estimate never stops a launch.
"""

from collections.abc import Callable
from dataclasses import replace

from config.errors import first_line
from config.log import log
from config.schema import ROLLOUT, Config
from single_controller.base.group import WorkerGroup
from trainer.memory.advice import advice, cache_summary, differences
from trainer.memory.budgets import TOKEN_BUDGET
from trainer.memory.estimate import Hardware, has_awake_engine, total_bytes
from trainer.memory.plan import (
    GPU_MEMORY_UTILIZATION,
    TOKEN_BUDGETS,
    Planner,
    with_defaults,
)
from trainer.memory.shape import shapes_of
from trainer.memory.workload import Workload
from workers.device_worker import DeviceSpeed
from workers.roles import Roles
from workers.runtime.device import GIB

# An update may take this fraction of a CPU worker's memory. The engine and other programs need the
# rest.
CPU_UPDATE_FRACTION = 0.4


class LaunchPlan:
    """A memory plan in two stages: the engine's before it starts, and the rest once it sleeps."""

    def __init__(
        self,
        config: Config,
        declare_roles: Callable[[Config], Roles],
        workload: Workload,
        group: WorkerGroup,
    ) -> None:
        self._given = self.config = config
        self._group = group
        self._planner: Planner | None = None
        self._plans_a_gpu = config.trainer.device == "cuda" or bool(config.trainer.gpu_memory_gb)
        # Measuring the speed opens connections, whose buffers the measured memory must include.
        self._speed = measure_speed(config, group) if config.trainer.device == "cuda" else None
        hardware = self._measure()
        try:
            shapes = shapes_of(declare_roles(config))
        except Exception as error:  # An architecture may lack what the estimate reads.
            log.warning(
                "warning: Memory cannot be planned for this model (%s), so defaults apply.",
                first_line(error),
            )
            return
        self._planner = planner = Planner(declare_roles, shapes, hardware, workload)
        self.config = planner.fastest(self._given) if self._plans_a_gpu else self._given
        if self._plans_a_gpu and config.needs_engine:
            most = {f"{ROLLOUT}.max_num_seqs": planner.most_sequences(self.config)}
            self.config, self._given = self.config.with_values(most), self._given.with_values(most)

    def revise(self) -> None:
        """Plan again once the engine sleeps, when its graphs and buffers can be measured."""
        if not (self._planner and self._plans_a_gpu):
            return
        before, hardware = self._planner.hardware, self._measure()
        if has_awake_engine(self.config):
            hardware = before  # The estimate counts an engine that stays awake.
        self._planner = planner = replace(self._planner, hardware=hardware)
        settled = GPU_MEMORY_UTILIZATION, *planner.keys(self.config).offloads
        values = {key: self.config.value(key) for key in settled}
        self.config = planner.fastest(with_defaults(self._given, values))
        if chosen := differences(planner, self._given, self.config):
            log.info(
                "Planned for %.0f GiB a device, of which %.1f are free: %s",
                hardware.memory / GIB,
                (hardware.memory - hardware.taken) / GIB,
                chosen,
            )
        if self.config.needs_engine:
            log.info("%s", cache_summary(planner, self.config))
        for remark in advice(replace(planner, hardware=before), self._given):
            log.warning("note: %s", remark)

    @property
    def largest_cpu_budget(self) -> int:
        """The most tokens that a micro-batch on a CPU may take to keep a group together."""
        if not (planner := self._planner) or self._plans_a_gpu:
            return TOKEN_BUDGET["cpu"]

        def fits(budget: int) -> bool:
            plan = self.config.with_values(
                dict.fromkeys(planner.keys(self.config).token_budgets, budget)
            )
            update = total_bytes(planner.estimate(plan).phases()["update"])
            return update <= CPU_UPDATE_FRACTION * planner.hardware.memory

        return next(filter(fits, reversed(TOKEN_BUDGETS)), TOKEN_BUDGET["cpu"])

    def _measure(self) -> Hardware:
        """Measure the fullest device, since all ranks get the same plan."""
        memory = min(self._group.measure_memory(), key=lambda device: device.free)
        devices, wanted = self._group.world_size, GIB * (self._given.trainer.gpu_memory_gb or 0)
        if self._given.trainer.device == "cuda":
            taken = memory.total - memory.free
            planned = min(wanted or memory.total, memory.total)
            return Hardware(
                devices, planned, memory.itemsize, taken, memory.total, speed=self._speed
            )
        if wanted:
            return Hardware(devices, wanted, memory.itemsize)
        return Hardware(devices, memory.total, memory.itemsize, taken=0, kind="cpu")


def measure_speed(config: Config, group: WorkerGroup) -> DeviceSpeed | None:
    """Measure the slowest device and link, for which all others wait.

    A model that is not sharded needs neither.
    """
    shard_ranks = config.actor.fsdp_config.shard_ranks(group.world_size)
    if shard_ranks == 1 or config.trainer.val_only:
        return None
    speed = DeviceSpeed(*map(min, zip(*group.measure_speed(shard_ranks), strict=True)))
    log.info(
        "Weights are gathered at %.3g GB/s among %d devices.", speed.bandwidth / 1e9, shard_ranks
    )
    return speed
