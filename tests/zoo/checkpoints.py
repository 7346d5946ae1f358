"""Write a family's tiny random checkpoint in its publisher's layout, without Tandem's code."""

import copy
import json
import re

import torch
import transformers as tf
from safetensors.torch import load_file, save_file
from tokenizers import AddedToken

from tests.support.models import byte_tokenizer
from tests.support.peers import TEMPLATES
from tests.zoo.families import FAMILIES

SPECIAL = re.compile(
    r"<\|[\w\u2581]+\|>|<\uff5c[\w\u2581]+\uff5c>|<\|\w+>|<\w+\|>|<\|\"\|>|<\w+_of_turn>|\[/?[A-Z_]{4,}\]"
)
MARKUP = re.compile(r"</?(?:think|tool_call|tool_response|arg_key|arg_value)>")
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])
REFERENCE = "reference"
"""The subfolder with the same weights as transformers saves them, in fp32 and not quantized."""


def write_checkpoint(name, folder):
    family = FAMILIES[name]
    config = write_tokenizer_and_config(family, folder)
    plain = {
        key: value for key, value in copy.deepcopy(config).items() if key != "quantization_config"
    }
    torch.manual_seed(0)
    model = getattr(tf, family.architecture)(tf.CONFIG_MAPPING[family.model_type].from_dict(plain))
    quantized = randomize(model, (config.get("quantization_config") or {}).get("quant_method"))
    model.save_pretrained(folder / REFERENCE)
    tensors = {
        key: tensor.bfloat16()
        for key, tensor in load_file(folder / REFERENCE / "model.safetensors").items()
    }
    for key, parts in quantized.items():
        [stored] = [
            own
            for own in tensors
            if own.endswith(key.partition("layers.")[2]) and "vision" not in own
        ]
        del tensors[stored]
        tensors |= {stored + suffix: part for suffix, part in parts.items()}
    tensors = LAYOUTS.get(name, lambda tensors, _: tensors)(tensors, model.state_dict())
    tensors = {key: tensor.clone().contiguous() for key, tensor in tensors.items()}
    save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def write_tokenizer_and_config(family, folder):
    template = (TEMPLATES / f"{family.template}.jinja").read_text()
    special = sorted({*SPECIAL.findall(template), *family.stops, *family.tokens.values()})
    tokenizer = byte_tokenizer(template, special)
    tokenizer.add_tokens(
        [AddedToken(token, normalized=False) for token in sorted({*MARKUP.findall(template)})]
    )
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    stops = tokenizer.convert_tokens_to_ids(list(family.stops))
    config = copy.deepcopy(family.config) | {
        "model_type": family.model_type,
        "architectures": [family.architecture],
    }
    config |= {key: tokenizer.convert_tokens_to_ids(token) for key, token in family.tokens.items()}
    text_config = config.get("text_config", config)
    text_config["eos_token_id"] = stops[0] if family.has_generation_config else stops[-1]
    settings = {
        "tokenizer_class": family.tokenizer_class,
        "bos_token": "<s>",
        "eos_token": family.stops[0],
    }
    settings |= {"chat_template": template, "extra_special_tokens": family.tokenizer_settings}
    files = {
        "config": config | {"torch_dtype": "bfloat16"},
        "tokenizer_config": settings,
        "generation_config": family.has_generation_config
        and {"eos_token_id": stops, "do_sample": True, "top_k": 20},
        "preprocessor_config": family.processor,
        "processor_config": family.model_type == "gemma3" and {"image_seq_length": 4},
    }
    for name, content in files.items():
        if content:
            (folder / f"{name}.json").write_text(json.dumps(content, indent=1))
    return config


@torch.no_grad()
def randomize(model, quantization):
    """Leave no tensor at a constant, which would hide its loss.

    Return the parts of the quantized ones by suffix.
    """
    quantized = {}
    for name, tensor in model.state_dict().items():
        if tensor.std(correction=0) == 0:
            tensor += torch.randn_like(tensor) * (1 if name.endswith("sinks") else 0.05)
        if name.endswith("A_log"):  # The state must last long enough for a leak to show.
            tensor.uniform_(-4, 0)
        tensor.copy_(tensor.bfloat16())
        if quantization == "mxfp4" and name.endswith(("gate_up_proj", "down_proj")):
            experts, inputs, outputs = tensor.shape
            codes = torch.randint(16, (experts, outputs, inputs // 32, 32))
            exponents = torch.randint(-7, -4, codes.shape[:-1])
            tensor.copy_((FP4[codes] * 2.0 ** exponents[..., None]).flatten(2).mT)
            blocks = codes[..., 0::2] + 16 * codes[..., 1::2]
            quantized[name] = {"_blocks": blocks.byte(), "_scales": (exponents + 127).byte()}
        elif quantization == "fp8" and re.search(r"language_model.*_proj\.weight", name):
            scale = torch.tensor(2.0**-10)
            values = (tensor / scale).to(torch.float8_e4m3fn)
            tensor.copy_(values.float() * scale)
            quantized[name] = {"": values, "_scale_inv": scale}
    return quantized


def with_stored_head(tensors, _):
    return tensors | {"lm_head.weight": tensors["model.embed_tokens.weight"]}


def with_prediction_layer(tensors, _):
    return tensors | {
        "mtp.fc.weight": torch.randn(128, 256).bfloat16(),
        "mtp.layers.0.norm.weight": torch.randn(128),
    }


def with_fused_experts(tensors, live):
    fused = {name: tensor.bfloat16() for name, tensor in live.items() if ".experts." in name}
    return {name: tensor for name, tensor in tensors.items() if ".experts." not in name} | fused


def with_transposed_experts(tensors, live):
    fused = with_fused_experts(tensors, live)
    return {name: tensor.mT if ".experts." in name else tensor for name, tensor in fused.items()}


def with_last_layer_again(tensors, _):
    extra = {
        name.replace(".1.", ".2.", 1): tensor
        for name, tensor in tensors.items()
        if ".layers.1." in name
    }
    return tensors | extra | {"model.layers.2.eh_proj.weight": torch.randn(128, 256).bfloat16()}


def with_siglips_old_names(tensors, _):
    pattern = r"^vision_tower\.(?!vision_model)"
    return {
        re.sub(pattern, "vision_tower.vision_model.", name): tensor
        for name, tensor in tensors.items()
    }


LAYOUTS = {
    "qwen3": with_stored_head,
    "qwen3_vl_moe": with_transposed_experts,
    "qwen3_5": with_prediction_layer,
    "qwen3_5_moe": lambda tensors, live: with_prediction_layer(
        with_fused_experts(tensors, live), live
    ),
    "qwen3_next": with_prediction_layer,
    "gemma3": with_siglips_old_names,
    "glm4_5": with_last_layer_again,
}


def stock_model(folder):
    """Load a folder in the class that its config names."""
    [name] = json.loads((folder / "config.json").read_text())["architectures"]
    return (
        getattr(tf, name)
        .from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)
        .eval()
    )
