"""The ways in which an engine gets its weights.

`is_current` returns whether it is known to hold the newest, and `update_weights` loads them.
"""

from collections import deque
from dataclasses import dataclass
from pathlib import Path

from config.schema import ModelConfig
from rollout.engines.base import Engine
from rollout.models.meta_model import build_meta_model, read_architecture
from workers.models.adapter import Adapter
from workers.models.loading import file_weights
from workers.models.quantizer import Quantizer
from workers.models.sharded_model import ShardedModel
from workers.optim.learner import Learner
from workers.runtime.device import Device
from workers.weight_link import WeightLink


@dataclass(frozen=True)
class FrozenActor:
    """An actor that hosts adapters. An engine needs its weights again only if it has slept."""

    model: ShardedModel
    version: int = 0


@dataclass(frozen=True)
class ActorWeightSync:
    """A weight sync from the actor in the same process.

    All ranks gather its shards together, a block at a time.
    """

    actor: Learner | FrozenActor

    def is_current(self, engine: Engine) -> bool:
        return engine.version == self.actor.version

    def update_weights(self, engine: Engine) -> None:
        engine.load(self.actor.model.full_weights(engine.uses_checkpoint_names), self.actor.version)


@dataclass(frozen=True)
class RemoteWeightSync:
    """A weight sync from a trainer on other devices, which must be in `send_weights` meanwhile."""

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
    """A weight sync from the model's files, with any adapter merged in. It needs no trainer."""

    folder: Path
    model: ModelConfig
    device: Device

    def is_current(self, engine: Engine) -> bool:
        return engine.version is not None

    def update_weights(self, engine: Engine) -> None:
        architecture = read_architecture(self.folder, self.model)
        meta_model = build_meta_model(architecture, self.device.dtype, self.model.trust_remote_code)
        adapter = Adapter(meta_model, self.model) if self.model.lora_adapter_path else None
        place, checkpoint_names = self.device.torch_device, engine.uses_checkpoint_names
        quantizer = Quantizer(meta_model, self.folder, place) if self.model.load_in_4bit else None
        weights = file_weights(meta_model, self.folder, adapter, checkpoint_names, quantizer)
        on_device = ((name, tensor.to(place)) for name, tensor in weights)
        engine.load(on_device, version=0)


WeightSync = ActorWeightSync | RemoteWeightSync | FileWeightSync
