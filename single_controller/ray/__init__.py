"""Worker groups on Ray, with the names of verl's single controller."""

from single_controller.base.errors import WorkerError
from single_controller.ray.cluster import connect
from single_controller.ray.group import RayClassWithInitArgs, RayWorkerGroup
from single_controller.ray.resource_pool import RayResourcePool

__all__ = ["RayClassWithInitArgs", "RayResourcePool", "RayWorkerGroup", "WorkerError", "connect"]
