"""A tiny random model of a real one's architecture, with its tokenizer, built from its config alone."""

import shutil
from pathlib import Path
from typing import Any

import torch

from config.errors import UserError, first_line
from config.schema import ModelConfig
from rollout.model_files import SMALL_FILES
from rollout.skeleton import auto_class_for, head_size, read_architecture

HEADS = 2
# A head keeps its size, on which the rotary settings depend.
CAPS = {
    "intermediate_size": 64,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "n_inner": 64,
    "ffn_dim": 64,
    "num_key_value_heads": HEADS,
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
    "linear_num_key_heads": HEADS,
    "linear_num_value_heads": HEADS,
}
MOST_PARAMETERS = 300_000_000


def write_miniature(source: Path, model: ModelConfig, target: Path, kind: Any) -> int:
    """`kind` is one of transformers' auto classes. Returns how many parameters the model has."""
    architecture = read_architecture(source, model)
    kind = auto_class_for(architecture, kind)
    options = {"dtype": torch.float32, "trust_remote_code": model.trust_remote_code}
    try:
        _shrink(text := architecture.get_text_config())
        for tower in (getattr(architecture, name, None) for name in architecture.sub_configs):
            for depth in ("num_hidden_layers", "depth") if tower is not text else ():
                if hasattr(tower, depth):
                    setattr(tower, depth, 1)
            for name, value in {"out_hidden_size": text.hidden_size, "deepstack_visual_indexes": [0]}.items():
                if hasattr(tower, name):
                    setattr(tower, name, value)
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in kind.from_config(architecture, **options).parameters())
        if parameters > MOST_PARAMETERS:
            raise ValueError(f"it would still have {parameters:,} parameters")
        torch.manual_seed(0)
        kind.from_config(architecture, **options).save_pretrained(target)
    except Exception as error:  # Each family ties its sizes together in its own way.
        raise UserError(f"{model.path} cannot be shrunk for a rehearsal: {first_line(error)}") from None
    for file in {file for pattern in SMALL_FILES for file in source.glob(pattern)}:
        if file.name != "config.json" and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)
    return parameters


def _shrink(text: Any) -> None:
    layers = text.num_hidden_layers
    width = HEADS * head_size(text)
    kinds = getattr(text, "layer_types", None) or [None] * layers
    # The first layers, and the first of each further kind.
    kept = sorted({*range(min(layers, 2)), *map(kinds.index, kinds)})
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers and "layer" in name:
            setattr(text, name, [value[index] for index in kept])
        elif name in CAPS and isinstance(value, int):
            setattr(text, name, min(value, CAPS[name]))
    text.num_hidden_layers, text.num_attention_heads, text.hidden_size = len(kept), HEADS, width
