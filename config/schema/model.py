"""Settings of one model: its weights, adapter and shards."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import setting
from config.schema.keys import ACTOR, COMPILE

COMPILED_AS_THE_ACTOR = {COMPILE: {"follows": f"{ACTOR}.fsdp_config.{COMPILE}"}}


@dataclass(frozen=True)
class ModelConfig:
    path: str = setting("", "Starting model: a hub id or a folder")
    trust_remote_code: bool = setting(False, "Run Python code that ships with the model")
    override_config: dict[str, Any] = setting({}, "Values that replace those in the model's config.json")
    enable_gradient_checkpointing: bool | None = setting(
        None, "Recompute activations in the backward pass; null is where a GPU needs it"
    )
    freeze_vision_tower: bool = setting(False, "Keep the image encoder's weights fixed")
    lora_rank: int = setting(0, "Rank of a LoRA adapter; 0 trains all weights", at_least=0)
    lora_alpha: float = setting(16.0, "The adapter's output is scaled by this over its rank", above=0)
    target_modules: str | list[str] = setting(
        "all-linear", "Linear layers that get an adapter: all-linear, a list of names, or a regular expression"
    )
    exclude_modules: str | list[str] = setting([], "Those that get none: a list of names, or a regular expression")
    lora_adapter_path: str | None = setting(
        None, "Folder of a peft adapter to start from, with its own rank and layers"
    )

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


@dataclass(frozen=True)
class PolicyModelConfig(ModelConfig):
    custom_chat_template: str | None = setting(None, "Jinja text that replaces the tokenizer's chat template")


@dataclass(frozen=True)
class FrozenFsdpConfig:
    param_offload: bool | None = setting(None, "Keep weights in host memory between uses; null is when needed")
    reshard_after_forward: bool | None = setting(
        None, "Gather a block's weights anew for each pass; null is only for a model too large to stay whole"
    )
    offload_policy: bool = setting(False, "Keep shards in host memory always, and step the optimizer there")
    fsdp_size: int = setting(-1, "Devices that share one copy of the shards; -1 is all", at_least=-1)
    ulysses_sequence_parallel_size: int = setting(1, "Devices that share each sequence", at_least=1)
    use_torch_compile: bool | None = setting(
        None, "Fuse norms, MLPs, rotary embedding and the head; auto or null is on a GPU, and on a CPU in a long run"
    )


@dataclass(frozen=True)
class FsdpConfig(FrozenFsdpConfig):
    optimizer_offload: bool | None = setting(
        None, "Keep the optimizer state in host memory between uses; null is when needed"
    )
    model_dtype: Literal["fp32", "float32", "bf16", "bfloat16"] = setting(
        "fp32", "Precision of the trained weights and of Adam's state"
    )

    @property
    def trains_in_bf16(self) -> bool:
        return self.model_dtype.startswith("b")
