"""The worker of one device, composed of a training worker and a generation worker."""

import functools
import gc

import transformers

from rollout.engines.settings import EngineSettings
from single_controller.base import Dispatch, register
from single_controller.base.decorator import delegates_to
from workers.device_worker import DeviceWorker
from workers.generation import GenerationWorker
from workers.models.info import ModelInfo
from workers.policies import PolicyWorker
from workers.roles import Roles
from workers.runtime.offload import OffloadManager
from workers.training import TrainingWorker
from workers.weight_sync import ActorWeightSync


@delegates_to(training=TrainingWorker, policies=PolicyWorker, generation=GenerationWorker)
class ColocatedWorker(DeviceWorker):
    """A worker whose models and engine take turns on one device.

    It holds only the parts that the driver starts: SFT starts no engine, and an evaluation loads no
    models.
    """

    training: TrainingWorker | None = None
    policies: PolicyWorker | None = None
    generation: GenerationWorker | None = None

    def __init__(self, has_own_process: bool = True) -> None:
        super().__init__(has_own_process)
        transformers.logging.disable_progress_bar()

    @functools.cached_property
    def offload(self) -> OffloadManager:
        return OffloadManager(self.device)

    @register(Dispatch.ONE_TO_ALL)
    def start_engine(self, settings: EngineSettings) -> None:
        """Start the engine.

        This comes before the models, since vLLM sizes its cache by the memory that is free.
        """
        self.generation = GenerationWorker(self, settings, self.offload)

    @register(Dispatch.ONE_TO_ALL)
    def load_models(self, roles: Roles) -> dict[str, ModelInfo]:
        """Load the models, and let the engine take its weights from the actor."""
        # Offloading collects garbage in every step, and would walk all libraries each time.
        if self.device.is_gpu:
            gc.collect()
            gc.freeze()
            self.has_frozen_objects = True
        self.training = TrainingWorker(self, roles, self.offload)
        self.policies = PolicyWorker(self, self.training)
        self.offload.before_wake = self.policies.make_room_for_engine
        if self.generation:
            self.generation.weight_sync = ActorWeightSync(self.training.actor)
        infos = {name: ModelInfo.of(model) for name, model in self.training.models.items()}
        return {name: infos[role.shares_weights_of or name] for name, role in roles.items()}
