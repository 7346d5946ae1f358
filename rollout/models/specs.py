"""What Tandem must know of a model family beyond what transformers tells it, by `model_type`."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from torch import Tensor

Weights = Iterable[tuple[str, "Tensor"]]


@dataclass(frozen=True, kw_only=True)
class ModelSpec:
    """How a model family differs from an ordinary decoder, which the defaults describe."""

    model_class: str = "AutoModelForCausalLM"
    """The name of the class in transformers that builds the model as it is published."""
    language_model: str | None = None
    """In a multimodal model, the attribute of the base model that holds the language model."""
    vision_tower: str | None = None
    """The attribute of the base model that holds the vision encoder."""
    images: Literal["patches", "tiles", "square"] | None = None
    """How it reads images: as Qwen-VL, SmolVLM or Gemma 3 does. None trains on text alone."""
    unpackable_because: str | None = None
    """A reason to run it one row at a time, if the probe at start-up would miss that reason."""
    overflows_in_fp16: bool = False
    """Whether its published models have activations beyond the largest number of fp16."""
    vllm_weights: Callable[[Weights], Weights] | None = None
    """A function that turns a checkpoint's tensors into those that vLLM can reload."""
    vllm_loads_last: tuple[str, ...] = ()
    """The suffixes of tensors that vLLM copies directly. Its layerwise reload would lose them."""
    vllm_arguments: Mapping[str, Any] = field(default_factory=dict)
    """Engine arguments for vLLM, which the user's `engine_kwargs` override."""
    vllm_has_text_class: bool = False
    """Whether vLLM can run the language model by itself, as a run on text then does."""
    vllm_packages: tuple[str, ...] = ()
    """The packages that vLLM's class for the whole model imports."""
    tiny_config: Mapping[str, Any] = field(default_factory=dict)
    """Values for the language model's config in a rehearsal, beyond the general shrinking."""


def language_model_weights(weights: Weights) -> Iterator[tuple[str, "Tensor"]]:
    """Keep a multimodal checkpoint's language model, under the names that it has by itself."""
    for name, tensor in weights:
        if name.endswith("lm_head.weight"):
            yield "lm_head.weight", tensor
        elif "language_model." in name:
            yield f"model.{name.partition('language_model.')[2].removeprefix('model.')}", tensor


def _one_expert_at_a_time(weights: Weights) -> Iterator[tuple[str, "Tensor"]]:
    """Split gpt-oss's stacked experts. vLLM reloads single ones, but silently drops the stacks."""
    names = {
        "gate_up_proj": "w13_weight",
        "gate_up_proj_bias": "w13_bias",
        "down_proj": "w2_weight",
        "down_proj_bias": "w2_bias",
    }
    for name, tensor in weights:
        experts, _, kind = name.rpartition(".")
        if kind in names:
            yield from (
                (f"{experts}.{number}.{names[kind]}", expert)
                for number, expert in enumerate(tensor)
            )
        else:
            yield name, tensor


def _transposed_experts(weights: Weights) -> Iterator[tuple[str, "Tensor"]]:
    """Turn Qwen3-VL's experts as published. transformers turns them on loading, but not back."""
    return ((name, tensor.mT if ".experts." in name else tensor) for name, tensor in weights)


_MULTIMODAL = ModelSpec(model_class="AutoModelForImageTextToText", language_model="language_model")
_QWEN_VL = replace(
    _MULTIMODAL, vision_tower="visual", images="patches", vllm_packages=("torchvision",)
)
_WITH_TOWER = replace(_MULTIMODAL, vision_tower="vision_tower", vllm_has_text_class=True)
MODEL_SPECS = {
    "gemma2": ModelSpec(overflows_in_fp16=True),
    "gemma3": replace(
        _WITH_TOWER, images="square", vllm_packages=("torchvision",), overflows_in_fp16=True
    ),
    "gemma3_text": ModelSpec(overflows_in_fp16=True),
    "gemma4": replace(
        _WITH_TOWER, tiny_config={"hidden_size_per_layer_input": 8, "num_kv_shared_layers": 0}
    ),
    "glm4": ModelSpec(overflows_in_fp16=True),
    "gpt_oss": ModelSpec(vllm_weights=_one_expert_at_a_time, vllm_loads_last=(".sinks",)),
    "idefics3": replace(
        _MULTIMODAL, language_model="text_model", vision_tower="vision_model", images="tiles"
    ),
    "mistral3": _WITH_TOWER,
    "qwen2_5_vl": _QWEN_VL,
    "qwen3_5": _QWEN_VL,
    "qwen3_5_moe": _QWEN_VL,
    "qwen3_vl": _QWEN_VL,
    "qwen3_vl_moe": replace(_QWEN_VL, vllm_weights=_transposed_experts),
}


def register_model_spec(model_type: str, spec: ModelSpec) -> None:
    """Use `spec` for the models whose config.json has this `model_type`."""
    MODEL_SPECS[model_type] = spec


def spec_of(architecture: Any) -> ModelSpec:
    """Return the spec for a transformers config."""
    return MODEL_SPECS.get(architecture.model_type, ModelSpec())


def vllm_spec_of(architecture: Any, has_images: bool) -> ModelSpec:
    """Return the spec for what vLLM runs, which for text may be the language model alone."""
    spec = spec_of(architecture)
    if not spec.vllm_has_text_class or (spec.images and has_images):
        return replace(spec, vllm_has_text_class=False)
    return replace(spec, vllm_weights=language_model_weights, vllm_packages=())


def image_model_types() -> list[str]:
    """Return the model types that can be trained on images."""
    return sorted(name for name, spec in MODEL_SPECS.items() if spec.images)
