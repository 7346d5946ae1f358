"""The models of a run.

An algorithm declares them on the driver, under names of its choice. The workers load what is
declared, and the memory plan, the checks, the rehearsal and the checkpoints read the same
declaration. The one name that they know is `ACTOR_ROLE`, which every algorithm declares first.
"""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification

from config.schema import (
    Content,
    DistillationConfig,
    FrozenFsdpConfig,
    ModelConfig,
    PolicyModelConfig,
    UpdateConfig,
)
from rollout.models.classifier import ONE_OUTPUT, is_classifier
from rollout.models.files import model_folder
from rollout.models.meta_model import build_meta_model, read_architecture, with_overrides
from rollout.tokenizer import Tokenizer

AUTO_CLASSES = {
    "policy": AutoModelForCausalLM,
    "value": AutoModel,
    "reward": AutoModelForSequenceClassification,
}


class RoleKeys(NamedTuple):
    """Where a model's settings are in the config, for whatever changes them or names them."""

    path: str
    """The key that names its files, as messages spell it."""
    fsdp: str
    """Its FSDP section."""
    forward: str
    """The prefix of `_max_token_len_per_gpu` and `_micro_batch_size_per_gpu` in a forward pass."""
    model: str = ""
    """Its `ModelConfig` section, if it trains."""
    training: str = ""
    """Its `UpdateConfig` section, if it trains."""

    @property
    def update(self) -> str:
        """The prefix that is to an update what `forward` is to a forward pass."""
        return f"{self.training}.ppo"

    @property
    def gradient_checkpointing(self) -> str:
        return f"{self.model}.enable_gradient_checkpointing"


@dataclass(frozen=True)
class Role:
    """The declaration of one model of a run, with all that a worker needs to load it."""

    kind: Literal["policy", "value", "reward"]
    """Whether it gives a distribution over tokens, a number per token, or a number per row."""
    model: ModelConfig
    fsdp: FrozenFsdpConfig
    keys: RoleKeys
    training: UpdateConfig | None = None
    """The settings of its updates, if it trains."""
    follows: str | None = None
    """The role whose weights its own are a moving average of. It is saved with that role."""
    runs_within: str | None = None
    """The role within whose micro-batches it runs, and like which it is therefore sharded."""
    teaching: DistillationConfig | None = None
    """How its distributions are compared with those of that role, if it is its teacher."""
    shares_weights_of: str | None = None
    """The role under LoRA that serves for it without its trained adapter, so it is not loaded."""
    is_copy: bool = False
    """Whether it starts from the actor's files."""
    temperature: float = 1.0
    top_k: int = 0
    """How many of its likeliest tokens it gives in the outputs `top_ids` and `top_log_probs`."""
    seed: int = 0
    keeps_starting_adapter: bool = False
    """Whether it keeps a copy of the adapter that it was loaded with, to serve as the reference."""
    learns_turn_end: bool = False
    """Whether training teaches it the chat template's end of turn, which then becomes a stop
    token."""
    compares_pairs: bool = False
    """Whether its loss compares the two rows of a group, which then share a micro-batch."""
    has_images: bool = True
    """Whether its rows may have images. Otherwise a multimodal model's encoders neither run nor
    train."""
    generation_length: int | None = None
    """The context length of the engine whose samples it scores, on which rotary scaling may
    depend."""
    router_replay: str = "disabled"
    """Whose choices of experts its update repeats: its own earlier ones with "R2", and the engine's
    with "R3"."""
    hosts_adapters: bool = False
    """Whether its weights stay frozen, and any number of adapters train on them in its stead. It
    has none of its own, and `model.lora_rank` only tells the memory plan what to expect."""

    @property
    def frozen(self) -> bool:
        """Whether its weights never change."""
        return not (self.training or self.follows)

    @property
    def learns_to_score(self) -> bool:
        """Whether it is a reward model that trains, which may start from a language model."""
        return self.kind == "reward" and bool(self.training)

    @property
    def auto_class(self) -> Any:
        """The transformers class that builds the model."""
        return AUTO_CLASSES[self.kind]

    def folder(self, weights: bool = True) -> Path:
        """Return the folder of the model's files, after downloading them if need be."""
        return model_folder(self.model.path, self.keys.path, weights=weights)

    def tokenizer(self) -> Tokenizer:
        """Load the model's tokenizer, without downloading its weights."""
        assert isinstance(self.model, PolicyModelConfig), "a critic reads the actor's tokens"
        return Tokenizer(
            self.folder(weights=False), self.model, learns_turn_end=self.learns_turn_end
        )

    def architecture(self) -> Any:
        """Read the model's transformers config, with the user's overrides."""
        found = read_architecture(self.folder(weights=False), self.model, self.generation_length)
        if self.learns_to_score and not is_classifier(found):
            return with_overrides(found, ONE_OUTPUT)
        return found

    def meta_model(self, dtype: torch.dtype = torch.float32) -> Any:
        """Build the model on the meta device, where it has shapes but no weights."""
        return build_meta_model(
            self.architecture(), dtype, self.model.trust_remote_code, self.auto_class
        )


Roles = dict[str, Role]


def trained_roles(roles: Roles) -> Roles:
    """Return the roles that have an optimizer, and so a part in a checkpoint."""
    return {name: role for name, role in roles.items() if role.training}


def saved_contents(roles: Roles) -> dict[str, list[Content]]:
    """Return the parts of a checkpoint that each trained role saves."""
    return {
        name: role.training.checkpoint.save_contents
        for name, role in roles.items()
        if role.training
    }


def loaded_roles(roles: Roles) -> Roles:
    """Return the roles that have weights of their own on the devices."""
    return {name: role for name, role in roles.items() if not role.shares_weights_of}


def distinct_roles(roles: Roles) -> Roles:
    """Return the roles that have files of their own."""
    return {name: role for name, role in roles.items() if not role.is_copy}
