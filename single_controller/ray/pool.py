"""Reserve devices on a Ray cluster."""

import logging
import time

import ray
from ray.util.placement_group import PlacementGroup, placement_group, remove_placement_group

from config.errors import UserError

log = logging.getLogger("tandem")
PROGRESS_EVERY_S = 15


class RayResourcePool:
    """`process_on_nodes[i]` workers on each of several nodes, with a GPU each if `use_gpu`."""

    def __init__(self, process_on_nodes: list[int], use_gpu: bool = True) -> None:
        if not process_on_nodes or min(process_on_nodes) < 1:
            raise ValueError(f"process_on_nodes needs at least one worker on each node, not {process_on_nodes}.")
        self.process_on_nodes = list(process_on_nodes)
        self.use_gpu = use_gpu

    @property
    def world_size(self) -> int:
        return sum(self.process_on_nodes)

    def reserve(self, timeout_s: float) -> PlacementGroup:
        """One bundle per node, granted all at once, so that two jobs cannot each hold half a cluster."""
        bundles = [{"GPU": count} if self.use_gpu else {"CPU": 1} for count in self.process_on_nodes]
        reservation = placement_group(bundles, strategy="STRICT_SPREAD")
        # Nodes may still join a cluster, but none will join one on loopback.
        alone = ray.util.get_node_ip_address() in ("127.0.0.1", "::1") and len(_live_nodes()) == 1
        hopeless = alone and (len(bundles) > 1 or (self.use_gpu and gpus_per_node() < self.world_size))
        deadline = time.monotonic() + timeout_s
        while not hopeless and (left := deadline - time.monotonic()) > 0:
            if reservation.wait(min(left, PROGRESS_EVERY_S)):
                return reservation
            log.info("Waiting for devices. %s", self._wanted_and_found())
        remove_placement_group(reservation)
        cure = "Change trainer.nnodes or trainer.n_gpus_per_node"
        cure += ", or set trainer.device=cpu to train without GPUs." if self.use_gpu else "."
        waited = "" if hopeless else f" after {timeout_s:g} s (trainer.ray_wait_register_center_timeout)"
        raise UserError(f"Devices are missing{waited}. {self._wanted_and_found()} {cure}")

    def _wanted_and_found(self) -> str:
        kind = "GPU" if self.use_gpu else "CPU"
        found = [f"{node['NodeManagerAddress']} with {node['Resources'].get(kind, 0):g}" for node in _live_nodes()]
        free = ray.available_resources().get(kind, 0)
        wanted = f"{self.world_size} {'GPU' if self.use_gpu else 'worker'}(s) on {len(self.process_on_nodes)} node(s)"
        return f"Wanted {wanted}; found {', '.join(found)} {kind}(s), {free:g} of them free."


def gpus_per_node() -> int:
    """The GPUs of the smallest node that has any."""
    counts = [int(node["Resources"].get("GPU", 0)) for node in _live_nodes()]
    return min((count for count in counts if count), default=0)


def _live_nodes() -> list[dict]:
    return [node for node in ray.nodes() if node["Alive"]]
