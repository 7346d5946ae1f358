"""Write a tiny random model with a real one's architecture and tokenizer, reading no weights."""

import math
import shutil
from pathlib import Path
from typing import Any

import torch
import transformers

from config.errors import UserError, first_line
from config.schema import ModelConfig
from rollout.models.files import description_files
from rollout.models.meta_model import head_size, model_builder, read_architecture
from rollout.models.specs import spec_of

HEADS, TINY_EXPERTS = 2, 4
# Where a config states the size of a head, the width need not follow from it. The embeddings are
# most of the model.
WIDTH = 64
# These grow with the number of heads, so that tensor parallelism can split them. A head keeps its
# size, on which the rotary settings depend.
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
    "num_experts": TINY_EXPERTS,
    "num_local_experts": TINY_EXPERTS,
    "n_routed_experts": TINY_EXPERTS,
    "num_experts_per_tok": 2,
    "top_k_experts": 2,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
MAX_PARAMETERS_PER_HEAD = 150_000_000


def write_tiny_model(
    source: Path, model: ModelConfig, target: Path, kind: Any, ranks: int = 1
) -> int:
    """Write a tiny version of the model in `source` to `target`, and return its parameter count.

    Its heads can be split over `ranks`. It has the class that the source's config names, or else
    that of `kind`, which is one of transformers' auto classes.
    """
    architecture, heads = read_architecture(source, model), math.lcm(HEADS, ranks)
    build = model_builder(architecture, kind, model.trust_remote_code)
    if named_class := getattr(transformers, (architecture.architectures or [""])[0], None):
        build = named_class._from_config
    try:
        text = architecture.get_text_config()
        _shrink_language_model(text, heads)
        text.update(spec_of(architecture).tiny_config)
        for name in architecture.sub_configs:
            _shrink_tower(getattr(architecture, name, None), text)
        # It derives some sizes when it is read.
        architecture = type(architecture).from_dict(architecture.to_dict())
        # Counting takes no memory, so a model that has not shrunk is refused before it is built.
        with torch.device("meta"):
            parameters = sum(parameter.numel() for parameter in build(architecture).parameters())
        if parameters > MAX_PARAMETERS_PER_HEAD * heads:
            raise ValueError(f"it would still have {parameters:,} parameters")
        torch.manual_seed(0)
        build(architecture, dtype=torch.float32).save_pretrained(target)
    except Exception as error:  # Each family ties its sizes together in its own way.
        raise UserError(
            f"{model.path} cannot be shrunk for a rehearsal: {first_line(error)}"
        ) from None
    for file in description_files(source):
        # The tiny model has written its own.
        if file.name != "config.json":
            shutil.copyfile(file, target / file.name)
    return parameters


def _shrink_tower(tower: Any, text: Any) -> None:
    """Give a vision tower one layer, and an output as wide as the shrunken language model."""
    values = {"out_hidden_size": text.hidden_size, "deepstack_visual_indexes": [0]}
    if tower is not text:
        values |= {"num_hidden_layers": 1, "depth": 1}
    for name, value in values.items():
        if hasattr(tower, name):
            setattr(tower, name, value)


def _shrink_language_model(text: Any, heads: int) -> None:
    layers = text.num_hidden_layers
    width = math.lcm(WIDTH, heads) if vars(text).get("head_dim") else heads * head_size(text)
    caps = CAPS | {name: size * heads for name, size in CAPS_PER_HEAD.items()}
    layer_types = getattr(text, "layer_types", None) or [None] * layers
    # Keep the first two layers, and the first layer of each further type.
    kept = sorted({*range(min(layers, 2)), *map(layer_types.index, layer_types)})
    # The sizes by layer would no longer match the layers.
    if getattr(text, "is_heterogeneous", False):
        text.per_layer_config = None
    for name, value in list(vars(text).items()):
        if isinstance(value, list) and len(value) == layers and "layer" in name:
            setattr(text, name, [value[index] for index in kept])
        elif name in caps and isinstance(value, int):
            setattr(text, name, min(value, caps[name]))
        elif name == "num_key_value_heads" and value:
            text.num_key_value_heads = math.gcd(value, heads)
    text.num_hidden_layers, text.num_attention_heads, text.hidden_size = len(kept), heads, width
