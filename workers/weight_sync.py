"""The ways in which an engine gets its weights."""

from collections import deque
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from config.schema import ModelConfig
from rollout.engines.base import Engine
from rollout.models.meta_model import build_meta_model, read_architecture
from workers.models.adapter import Adapter
from workers.models.loading import file_weights
from workers.optim.learner import Learner
from workers.runtime.device import Device
from workers.weight_link import WeightLink


class WeightSync(Protocol):
    """A source of the policy's weights for an engine."""

    def is_current(self, engine: Engine) -> bool:
        """Return whether the engine is known to hold the newest weights."""

    def update_weights(self, engine: Engine) -> None:
        """Load the newest weights into the engine."""


@dataclass(frozen=True)
class ActorWeightSync:
    """A weight sync from the actor in the same process.

    All ranks gather its shards together, a block at a time.
    """

    actor: Learner

    def is_current(self, engine: Engine) -> bool:
        return engine.version == self.actor.version

    def update_weights(self, engine: Engine) -> None:
        engine.load(self.actor.model.full_weights(engine.uses_checkpoint_names), self.actor.version)


@dataclass(frozen=True)
class RemoteWeightSync:
    """A weight sync from a trainer on other devices, which must be in `send_weights` at the same
    time."""

    link: WeightLink

    def is_current(self, engine: Engine) -> bool:
        return False

    def update_weights(self, engine: Engine) -> None:
        version, weights = self.link.receive()
        try:
            engine.load(weights, version)
        finally:
            # If the engine has raised, the trainer must not be left waiting.
            deque(weights, maxlen=0)


@dataclass(frozen=True)
class FileWeightSync:
    """A weight sync from the model's files, with any adapter merged in, for an engine that has no
    trainer."""

    folder: Path
    model: ModelConfig
    device: Device

    def is_current(self, engine: Engine) -> bool:
        return engine.version is not None

    def update_weights(self, engine: Engine) -> None:
        architecture = read_architecture(self.folder, self.model)
        meta_model = build_meta_model(architecture, self.device.dtype, self.model.trust_remote_code)
        adapter = Adapter(meta_model, self.model) if self.model.lora_adapter_path else None
        weights = file_weights(meta_model, self.folder, adapter, engine.uses_checkpoint_names)
        engine.load(
            ((name, tensor.to(self.device.torch_device)) for name, tensor in weights), version=0
        )
