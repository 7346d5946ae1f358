"""A tiny random model of a real one's architecture, with its tokenizer, built from its config alone."""

import functools
import math
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from config.errors import UserError, first_line
from config.schema import ModelConfig
from rollout.models.files import SMALL_FILES
from rollout.models.meta_model import auto_class_for, head_size, read_architecture

HEADS = 2
# Where a config states the size of a head, the width need not follow from it. The embeddings are most of the model.
WIDTH = 64
# These grow with the number of heads, so that tensor parallelism can split them. A head keeps its size, on which the
# rotary settings depend.
CAPS_PER_HEAD = {
    "intermediate_size": 32,
    "moe_intermediate_size": 32,
    "shared_expert_intermediate_size": 32,
    "n_inner": 32,
    "ffn_dim": 32,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 1,
}
CAPS = {
    "num_experts": 4,
    "num_local_experts": 4,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
MOST_PARAMETERS_PER_HEAD = 150_000_000


def write_tiny_model(source: Path, model: ModelConfig, target: Path, kind: Any, ranks: int = 1) -> int:
    """Its heads can be split over `ranks`. Returns how many parameters it has.

    It is of the class that the source names, or else of `kind`, which is one of transformers' auto classes.
    """
    architecture, heads = read_architecture(source, model), math.lcm(HEADS, ranks)
    build = functools.partial(auto_class_for(architecture, kind).from_config, trust_remote_code=model.trust_remote_code)
    if published := getattr(transformers, (architecture.architectures or [""])[0], None):
        build = published._from_config
    try:
        _shrink(text := architecture.get_text_config(), heads)
        for tower in (getattr(architecture, name, None) for name in architecture.sub_configs):
            for depth in ("num_hidden_layers", "depth") if tower is not text else ():
                if hasattr(tower, depth):
                    setattr(tower, depth, 1)
            for name, value in {"out_hidden_size": text.hidden_size, "deepstack_visual_indexes": [0]}.items():
                if hasattr(tower, name):
                    setattr(tower, name, value)
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in build(architecture).parameters())
        if parameters > MOST_PARAMETERS_PER_HEAD * heads:
            raise ValueError(f"it would still have {parameters:,} parameters")
        torch.manual_seed(0)
        build(architecture, dtype=torch.float32).save_pretrained(target)
    except Exception as error:  # Each family ties its sizes together in its own way.
        raise UserError(f"{model.path} cannot be shrunk for a rehearsal: {first_line(error)}") from None
    for file in {file for pattern in SMALL_FILES for file in source.glob(pattern)}:
        if file.name != "config.json" and not file.name.endswith(".index.json"):
            shutil.copyfile(file, target / file.name)
    return parameters


def _shrink(text: Any, heads: int) -> None:
    layers = text.num_hidden_layers
    width = math.lcm(WIDTH, heads) if vars(text).get("head_dim") else heads * head_size(text)
    caps = CAPS | {name: size * heads for name, size in CAPS_PER_HEAD.items()}
    kinds = getattr(text, "layer_types", None) or [None] * layers
    # The first layers, and the first of each further kind.
    kept = sorted({*range(min(layers, 2)), *map(kinds.index, kinds)})
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers and "layer" in name:
            setattr(text, name, [value[index] for index in kept])
        elif name in caps and isinstance(value, int):
            setattr(text, name, min(value, caps[name]))
        elif name == "num_key_value_heads" and value:
            text.num_key_value_heads = math.gcd(value, heads)
    text.num_hidden_layers, text.num_attention_heads, text.hidden_size = len(kept), heads, width
