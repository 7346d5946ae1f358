"""Reserve devices on a Ray cluster."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Self

import psutil
import ray
from ray._private.state import available_resources_per_node
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from config.log import log
from single_controller.base.errors import WAIT_KEY, MissingDevicesError
from single_controller.base.gpus import GpuInfo, missing_gpu_causes
from single_controller.ray.cluster import has_lost_own_gcs

LOG_INTERVAL_S = 15
TRAINER_KEYS = "trainer.nnodes or trainer.n_gpus_per_node"


class RayResourcePool:
    """A request for `process_on_nodes[i]` workers on each node, with a GPU each if `use_gpu`."""

    def __init__(
        self,
        process_on_nodes: list[int],
        use_gpu: bool = True,
        *,
        cpus: float = 1,
        keys: str = TRAINER_KEYS,
    ) -> None:
        """Without GPUs, the pool takes `cpus` of each node.

        `keys` are the settings that an error advises changing.
        """
        if not process_on_nodes or min(process_on_nodes) < 1:
            raise ValueError(
                f"process_on_nodes needs at least one worker on each node, not {process_on_nodes}."
            )
        self.process_on_nodes = list(process_on_nodes)
        self.use_gpu = use_gpu
        self._cpus, self.keys = cpus, keys
        self.prefers_drivers_node = False
        """Whether a pool on one node takes the driver's, if that has room."""
        self._held: PlacementGroup | None = None

    @property
    def world_size(self) -> int:
        return sum(self.process_on_nodes)

    @contextmanager
    def held(self, timeout_s: float) -> Iterator[Self]:
        """Reserve the devices now, for a group that is built within the block."""
        self._held = self.reserve(timeout_s)
        try:
            yield self
        finally:
            if self._held and not has_lost_own_gcs():
                remove_placement_group(self._held)
            self._held = None

    def reserve(self, timeout_s: float, check: Callable[[], None] = lambda: None) -> PlacementGroup:
        """Return a placement group with a bundle for each node, or raise `MissingDevicesError`.

        The bundles are granted all at once, so that two jobs cannot each hold half a cluster.
        """
        if reservation := self._held:
            self._held = None
            return reservation
        bundles = [
            {"GPU": count} if self.use_gpu else {"CPU": self._cpus}
            for count in self.process_on_nodes
        ]
        if self.prefers_drivers_node and len(bundles) == 1:
            here = ray.get_runtime_context().get_node_id()
            reservation = placement_group(
                bundles, strategy="STRICT_PACK", _soft_target_node_id=here
            )
        else:
            reservation = placement_group(bundles, strategy="STRICT_SPREAD")
        # Nodes may still join a cluster, but none will join one on loopback.
        is_impossible = _is_private() and (
            len(bundles) > 1 or (self.use_gpu and gpus_per_node() < self.world_size)
        )
        start = logged_at = time.monotonic()
        try:
            while not is_impossible and (remaining_s := start + timeout_s - time.monotonic()) > 0:
                if reservation.wait(min(remaining_s, 1)):
                    return reservation
                check()
                if remaining_s > 1 and time.monotonic() > logged_at + LOG_INTERVAL_S:
                    logged_at = time.monotonic()
                    log.info("Waiting for devices. %s %s", self._status(), self._causes())
            or_cpu = ", or set trainer.device=cpu to train without GPUs" if self.use_gpu else ""
            waited = "" if is_impossible else f" after {timeout_s:g} s ({WAIT_KEY})"
            raise MissingDevicesError(
                f"Devices are missing{waited}. {self._status()} {self._causes()} "
                f"Change {self.keys}{or_cpu}."
            )
        except BaseException:
            # A request that stays would be granted later, and hold devices that nobody uses.
            remove_placement_group(reservation)
            raise

    def _status(self) -> str:
        """Describe what the pool wants, and what each node has."""
        kind = "GPU" if self.use_gpu else "CPU"
        free = available_resources_per_node()
        found = [
            f"{node['NodeManagerAddress']} with {node['Resources'].get(kind, 0):g} {kind}(s), "
            f"{free.get(node['NodeID'], {}).get(kind, 0):g} of them free"
            for node in live_nodes()
        ]
        return (
            f"Wanted {self.world_size} {'GPU' if self.use_gpu else 'worker'}(s) on "
            f"{len(self.process_on_nodes)} node(s); found {'; '.join(found)}."
        )

    def _causes(self) -> str:
        """Explain why the cluster cannot grant the pool."""
        nodes, causes = live_nodes(), []
        per_node = max(self.process_on_nodes)
        lacking = [
            node for node in nodes if self.use_gpu and node["Resources"].get("GPU", 0) < per_node
        ]
        if (absent := len(self.process_on_nodes) - len(nodes)) > 0:
            if _is_private():
                causes.append(
                    f"{absent} node(s) have not joined. This Ray is Tandem's own. To use a "
                    "cluster, set RAY_ADDRESS=auto or use `ray job submit`."
                )
            else:
                causes.append(
                    f"{absent} node(s) have not joined. Check `ray start` on each, its address and "
                    "its token."
                )
        elif len(nodes) - len(lacking) >= len(self.process_on_nodes):
            return "Another job holds the rest, or this one does: see `ray status`."
        for node in lacking:
            if gpu_info := _gpu_info_of(node["NodeID"]):
                reasons = missing_gpu_causes(
                    gpu_info, per_node, int(node["Resources"].get("GPU", 0))
                )
                causes.append(f"On {node['NodeManagerAddress']}: {' '.join(reasons)}")
        return " ".join(causes)


def pool_with_all_gpus(nodes: int, timeout_s: float) -> RayResourcePool:
    """Wait until `nodes` nodes have GPUs, and return a pool of `gpus_per_node()` on each."""
    remove_placement_group(RayResourcePool([1] * nodes).reserve(timeout_s))
    return RayResourcePool([gpus_per_node()] * nodes)


def require_possible(pools: list[RayResourcePool]) -> None:
    """Raise at once if a Ray that no node can join has too few GPUs for all of these pools."""
    wanted = sum(pool.world_size for pool in pools if pool.use_gpu)
    if _is_private() and pools[0].world_size <= (found := gpus_per_node()) < wanted:
        raise MissingDevicesError(
            f"Devices are missing. Wanted {wanted} GPU(s); found {found}. Change {pools[-1].keys}."
        )


def _is_private() -> bool:
    """Return whether this Ray is on loopback, so that no node can ever join it."""
    return ray.util.get_node_ip_address() in ("127.0.0.1", "::1") and len(live_nodes()) == 1


def _gpu_info_of(node_id: str) -> GpuInfo | None:
    def here() -> GpuInfo:
        # Ray changes CUDA_VISIBLE_DEVICES for a task, so read what the node was started with.
        return GpuInfo.here(psutil.Process(os.getppid()).environ())

    task = ray.remote(
        num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
    )(here)
    try:
        return ray.get(task.remote(), timeout=LOG_INTERVAL_S)
    except ray.exceptions.RayError:
        return None


def gpus_per_node() -> int:
    """Return the number of GPUs of the smallest node that has any."""
    counts = [int(node["Resources"].get("GPU", 0)) for node in live_nodes()]
    return min((count for count in counts if count), default=0)


def free_gpus_by_node() -> list[int]:
    """Return the number of free GPUs on each node that is alive."""
    free = available_resources_per_node()
    return [int(free.get(node["NodeID"], {}).get("GPU", 0)) for node in live_nodes()]


def live_nodes() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]
