"""Build a transformers model whose weights take no memory yet."""

import copy
import functools
import math
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoConfig, AutoModelForCausalLM

from config.errors import UserError, first_line
from config.schema import ModelConfig
from rollout.models.files import NF4_MARK, quantization_of
from rollout.models.specs import spec_of


def read_architecture(folder: Path, model: ModelConfig, context_length: int | None = None) -> Any:
    """Return the model's transformers config, with the user's overrides and no quantization.

    A model that generates gets the run's `context_length`, so that it computes as vLLM does at that
    length.
    """
    try:
        architecture = AutoConfig.from_pretrained(folder, trust_remote_code=model.trust_remote_code)
    except Exception as error:  # Config classes validate in their own ways.
        fix = (
            " Set trust_remote_code=true if you trust it."
            if "trust_remote_code" in str(error)
            else ""
        )
        raise UserError(
            f"The config in {folder} cannot be loaded: {first_line(error)}{fix}"
        ) from None
    quantization_of(folder)  # It refuses what loading cannot undo.
    with_overrides(architecture, model.override_config)
    if context_length:
        _choose_longrope_factors(architecture.get_text_config(), context_length)
    return architecture


def with_overrides(architecture: Any, values: dict[str, Any]) -> Any:
    """Change a config in place: set these values, and drop the quantization that loading undoes."""
    for config in (architecture, architecture.get_text_config()):
        vars(config).pop("quantization_config", None)
        vars(config).pop(NF4_MARK, None)
    for name, value in values.items():
        if isinstance(value, dict) and name in architecture.sub_configs:
            with_overrides(getattr(architecture, name), value)
        else:
            setattr(architecture, name, value)
    return architecture


def _choose_longrope_factors(text: Any, context_length: int) -> None:
    """Use one set of LongRoPE's factors for all rows, as vLLM does.

    transformers would choose by a row's length.
    """
    rope = getattr(text, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        is_long = context_length > rope["original_max_position_embeddings"]
        factors = rope["long_factor"] if is_long else rope["short_factor"]
        rope.update(short_factor=factors, long_factor=factors)


def head_size(architecture: Any) -> int:
    """Return the dimension of one attention head."""
    text = first_layer_config(architecture)
    heads = getattr(text, "num_attention_heads", 1)
    return getattr(text, "head_dim", None) or text.hidden_size // heads


def key_heads(architecture: Any) -> int:
    """Return the number of key and value heads in a layer."""
    text = first_layer_config(architecture)
    return getattr(text, "num_key_value_heads", None) or getattr(text, "num_attention_heads", 1)


def first_layer_config(architecture: Any) -> Any:
    """Return the language model's config.

    Where its layers differ in their sizes, return that of the first.
    """
    text = architecture.get_text_config()
    return text.per_layer_config[0] if getattr(text, "is_heterogeneous", False) else text


def linear_attention_layers(architecture: Any) -> int:
    """Return how many layers have a recurrent state instead of a KV cache."""
    layer_types = getattr(architecture.get_text_config(), "layer_types", None) or ()
    return layer_types.count("linear_attention")


def recurrent_state_size(architecture: Any) -> int:
    """Return how many numbers one gated delta net keeps for a sequence, or 0 without one."""
    names = ("linear_num_value_heads", "linear_key_head_dim", "linear_value_head_dim")
    return math.prod(getattr(architecture.get_text_config(), name, None) or 0 for name in names)


def context_window(architecture: Any) -> int | None:
    """Return the model's context length after RoPE scaling, or None if its config states none."""
    text = architecture.get_text_config()
    rope = getattr(text, "rope_parameters", None) or {}
    window = getattr(text, "max_position_embeddings", None)
    if window and rope.get("rope_type") in ("yarn", "linear", "dynamic"):
        return max(
            window,
            int(rope.get("original_max_position_embeddings", window) * rope.get("factor", 1)),
        )
    return window


def build_meta_model(
    architecture: Any,
    dtype: torch.dtype,
    trust_remote_code: bool = False,
    auto_class: Any = AutoModelForCausalLM,
) -> Any:
    """Build a model with its parameters on the meta device, and without dropout.

    Buffers, such as rotary frequencies, are real, since no file holds them.
    """

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        return (
            parameter
            if parameter.is_meta
            else nn.Parameter(parameter.to("meta"), parameter.requires_grad)
        )

    architecture = copy.deepcopy(architecture)
    _switch_off_dropout(architecture)
    # SDPA has no soft-capping, and transformers would drop it silently.
    has_soft_cap = getattr(architecture.get_text_config(), "attn_logit_softcapping", None)
    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]
        return model_builder(architecture, auto_class, trust_remote_code)(
            architecture,
            dtype=dtype,
            attn_implementation="eager" if has_soft_cap else None,
        )


def model_builder(
    architecture: Any, auto_class: Any, trust_remote_code: bool
) -> Callable[..., Any]:
    """Return the function that builds a model from its config.

    A language model gets the class that its spec names.
    """
    if auto_class is AutoModelForCausalLM:
        auto_class = getattr(transformers, spec_of(architecture).model_class)
    if issubclass(auto_class, transformers.PreTrainedModel):
        return auto_class._from_config
    return functools.partial(auto_class.from_config, trust_remote_code=trust_remote_code)


def _switch_off_dropout(architecture: Any) -> None:
    """Set dropout and jitter to 0.

    With any noise in the forward pass, the importance ratio would not start at 1.
    """
    for name, value in list(vars(architecture).items()):
        if name in architecture.sub_configs and value is not None:
            _switch_off_dropout(value)
        elif isinstance(value, float) and re.search("dropout|pdrop|layerdrop|jitter", name):
            setattr(architecture, name, 0.0)


def stored_tensors(model: nn.Module) -> dict[str, torch.Tensor]:
    """Return what a checkpoint holds: the parameters, tied ones once, and persistent buffers."""
    unique = {name for name, _ in (*model.named_parameters(), *model.named_buffers())}
    return {
        name: tensor for name, tensor in model.state_dict(keep_vars=True).items() if name in unique
    }


def text_only_name(name: str) -> str:
    """Return the name of a multimodal model's tensor where only its language model was built."""
    return name.replace("model.language_model.", "model.", 1)
