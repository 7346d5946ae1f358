"""Build a transformers model whose weights take no memory yet."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from config.errors import UserError, first_line
from config.schema import ModelConfig
from rollout.models.families import FAMILIES


def read_architecture(folder: Path, model: ModelConfig) -> Any:
    """Return the model's config.json as a transformers config, with the user's overrides applied."""
    try:
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:  # Config classes validate in their own ways.
        fix = " Set trust_remote_code=true if you trust it." if "trust_remote_code" in str(error) else ""
        raise UserError(f"The config in {folder} cannot be loaded: {first_line(error)}{fix}") from None
    if getattr(architecture, "quantization_config", None):
        raise UserError(f"The model in {folder} is quantized, and cannot be trained. Name its full-precision release.")
    _override(architecture, model.override_config)
    return architecture


def head_size(architecture: Any) -> int:
    """Return the dimension of one attention head."""
    text = architecture.get_text_config()
    return getattr(text, "head_dim", None) or text.hidden_size // getattr(text, "num_attention_heads", 1)


def context_window(architecture: Any) -> int | None:
    """Return the model's context length in tokens, after RoPE scaling, or None if its config states none."""
    text = architecture.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    window = getattr(text, "max_position_embeddings", None)
    if window and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        return max(window, int(rope.get("original_max_position_embeddings", window) * rope.get("factor", 1)))
    return window


def _override(architecture: Any, values: dict[str, Any]) -> None:
    for name, value in values.items():
        if isinstance(value, dict) and name in architecture.sub_configs:
            _override(getattr(architecture, name), value)
        else:
            setattr(architecture, name, value)


def build_meta_model(
    architecture: Any, dtype: torch.dtype, trust_remote_code: bool = False, auto_class: Any = AutoModelForCausalLM
) -> Any:
    """Build a model with its parameters on the meta device, and without dropout.

    Buffers, such as rotary frequencies, are real, since no file holds them.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return parameter if parameter.is_meta else nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    architecture = copy.deepcopy(architecture)
    _switch_off_dropout(architecture)
    # SDPA has no soft-capping, and transformers would drop it silently.
    has_soft_cap = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return auto_class_for(architecture, auto_class).from_config(
            architecture,
            dtype=dtype,
            trust_remote_code=trust_remote_code,
            attn_implementation="eager" if has_soft_cap else None,
        )


def auto_class_for(architecture: Any, auto_class: Any) -> Any:
    """Return `auto_class`, or the image-text class where a vision-language model is loaded as a causal LM."""
    is_vision_language = architecture.model_type in FAMILIES and auto_class is AutoModelForCausalLM
    return AutoModelForImageTextToText if is_vision_language else auto_class


def _switch_off_dropout(architecture: Any) -> None:
    """Set dropout and jitter to 0. With any noise in the forward pass, the importance ratio would not start at 1."""
    for name, value in list(vars(architecture).items()):
        if name in architecture.sub_configs and value is not None:
            _switch_off_dropout(value)
        elif isinstance(value, float) and any(word in name for word in ("dropout", "pdrop", "layerdrop", "jitter")):
            setattr(architecture, name, 0.0)


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return the tensors that a checkpoint holds: the parameters, tied ones once, and the persistent buffers."""
    unique = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in unique}
