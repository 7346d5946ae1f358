"""Settings for one model: its weights, LoRA adapter and FSDP sharding."""

from dataclasses import dataclass
from typing import Any, Literal

from config.schema.fields import setting
from config.schema.keys import ACTOR, COMPILE

COMPILED_AS_THE_ACTOR = {COMPILE: {"follows": f"{ACTOR}.fsdp_config.{COMPILE}"}}


@dataclass(frozen=True)
class ModelConfig:
    """A trained model's initial weights, architecture overrides and LoRA adapter."""

    path: str = setting("")
    """Initial model: a Hugging Face Hub id or a local folder."""
    trust_remote_code: bool = setting(False)
    """Allow the Python code that ships with the model to run."""
    override_config: dict[str, Any] = setting({})
    """Values that override those in the model's config.json."""
    enable_gradient_checkpointing: bool | None = setting(None)
    """Use gradient checkpointing; null turns it on where GPU memory requires it."""
    enable_activation_offload: bool = setting(False)
    """Keep each block's input in CPU memory until the backward pass. It turns gradient
    checkpointing on."""
    freeze_vision_tower: bool = setting(False)
    """Freeze the weights of the vision encoder."""
    lora_rank: int = setting(0, at_least=0)
    """Rank of the LoRA adapter; 0 is full fine-tuning."""
    lora_alpha: float = setting(16.0, above=0)
    """LoRA's alpha: the adapter's output is scaled by lora_alpha / lora_rank."""
    target_modules: str | list[str] = setting("all-linear")
    """Linear layers that get LoRA: all-linear, a list of names, or a regular expression."""
    exclude_modules: str | list[str] = setting([])
    """Layers that get no LoRA: a list of names, or a regular expression."""
    target_parameters: list[str] | None = setting(None)
    """Matrices of fused experts or routers that get LoRA, such as [gate_up_proj,down_proj]."""
    lora_adapter_path: str | None = setting(None)
    """A PEFT adapter to start from, as a Hub id or a local folder. It brings its own rank and
    target modules."""
    load_in_4bit: bool = setting(False)
    """Hold the frozen weights of the linear layers in 4 bits (QLoRA). It needs LoRA and
    bitsandbytes."""

    @property
    def uses_lora(self) -> bool:
        return bool(self.lora_rank or self.lora_adapter_path)


@dataclass(frozen=True)
class PolicyModelConfig(ModelConfig):
    """A model's settings together with the chat template of its tokenizer."""

    custom_chat_template: str | None = setting(None)
    """Jinja template text that replaces the tokenizer's chat template."""


@dataclass(frozen=True)
class FrozenFsdpConfig:
    """The FSDP settings that apply to any model, including one that is not trained."""

    param_offload: bool | None = setting(None)
    """Offload the parameters to CPU memory while the model is idle; null does so when memory
    requires it."""
    reshard_after_forward: bool | None = setting(None)
    """Reshard each block's parameters after its forward pass; null does so only for a model that is
    too large to stay unsharded."""
    offload_policy: bool = setting(False)
    """Use FSDP2's CPU offload: the shards always stay in CPU memory, and the optimizer steps
    there."""
    fsdp_size: int = setting(-1, at_least=-1)
    """Number of devices over which one copy of the model is sharded; -1 is all devices."""
    ulysses_sequence_parallel_size: int = setting(1, at_least=1)
    """Number of devices over which each sequence is split (Ulysses sequence parallelism)."""
    expert_parallel_size: int | None = setting(None, at_least=1)
    """Number of devices among which a layer's experts are divided; null is planned on GPUs, and 1
    on CPUs."""
    use_torch_compile: bool | None = setting(None)
    """Apply torch.compile to the norms, MLPs, rotary embedding and output head; null or auto does
    so on a GPU."""

    @property
    def expert_ranks(self) -> int:
        return self.expert_parallel_size or 1

    def shard_ranks(self, devices: int) -> int:
        """Return the number of devices over which one copy of the model is sharded."""
        return self.fsdp_size if 0 < self.fsdp_size < devices else devices


@dataclass(frozen=True)
class FsdpConfig(FrozenFsdpConfig):
    """The FSDP settings of a trained model."""

    optimizer_offload: bool | None = setting(None)
    """Offload the optimizer state to CPU memory between updates; null does so when memory requires
    it."""
    model_dtype: Literal["fp32", "float32", "bf16", "bfloat16"] = setting("fp32")
    """Data type of the trained weights and of AdamW's state."""

    @property
    def trains_in_bf16(self) -> bool:
        return self.model_dtype.startswith("b")
