from single_controller.base.decorator import Dispatch, Execute, register
from single_controller.base.worker import Worker

__all__ = ["Dispatch", "Execute", "Worker", "register"]
