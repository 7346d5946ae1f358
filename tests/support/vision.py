"""Tiny random vision-language models, images, and the stock way to feed the one with the other."""

import io
import json

import numpy as np
import torch
import transformers as tf
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

from tests.support.models import SIZES, byte_tokenizer

VISION_FAMILIES = ("qwen2_5_vl", "qwen3_vl", "idefics3")
QWEN_MARKS = ("<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>")
TILE_MARKS = ("<fake_token_around_image>", "<image>", "<global-img>", "<end_of_utterance>")
TILE_MARKS += tuple(f"<row_{row}_col_{column}>" for row in (1, 2) for column in (1, 2))
TEMPLATE = (
    "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}{% "
    "endif %}</s>{% endfor %}{% if add_generation_prompt %}a:{% endif %}"
)


def write_vision_model(folder, family):
    torch.manual_seed(0)
    if family == "idefics3":
        tokenizer = byte_tokenizer(TEMPLATE.replace("IMAGE", "<image>"), TILE_MARKS)
        vision = {
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_hidden_layers": 2,
            "num_attention_heads": 2,
        }
        config = tf.Idefics3Config(
            text_config=SIZES | {"model_type": "llama"},
            vision_config=vision | {"image_size": 32, "patch_size": 8},
            image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
            scale_factor=2,
            pad_token_id=2,
        )
        processor = Idefics3ImageProcessorPil(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        settings = {"processor_class": "Idefics3Processor", "image_seq_len": 4}
    else:
        tokenizer = byte_tokenizer(
            TEMPLATE.replace("IMAGE", "<|vision_start|><|image_pad|><|vision_end|>"), QWEN_MARKS
        )
        names = ("vision_start_token_id", "vision_end_token_id", "image_token_id", "video_token_id")
        ids = dict(zip(names, tokenizer.convert_tokens_to_ids(QWEN_MARKS), strict=True))
        rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [6, 5, 5]}
        vision = {
            "depth": 2,
            "hidden_size": 64,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": 128,
        }
        if family == "qwen3_vl":
            kind = tf.Qwen3VLConfig
            vision = vision | {"deepstack_visual_indexes": [0], "num_position_embeddings": 16}
            rope["mrope_interleaved"] = True
        else:
            kind = tf.Qwen2_5_VLConfig
            vision = vision | {"fullatt_block_indexes": [1], "window_size": 56}
        config = kind(text_config=SIZES | {"rope_parameters": rope}, vision_config=vision, **ids)
        processor = Qwen2VLImageProcessorPil(
            patch_size=config.vision_config.patch_size, min_pixels=3200, max_pixels=20000
        )
        settings = {}
    tf.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    processor.save_pretrained(folder)
    if settings:
        (folder / "processor_config.json").write_text(json.dumps(settings))
    return folder


def stock_vision_model(folder):
    return tf.AutoModelForImageTextToText.from_pretrained(
        folder, attn_implementation="eager", dtype=torch.float32
    ).eval()


def noise(width, height, seed=0):
    """Coarse, so that resizing keeps it."""
    coarse = np.random.default_rng(seed).integers(256, size=(4, 4, 3), dtype=np.uint8)
    return Image.fromarray(coarse).resize((width, height), Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def stock_inputs(folder, messages, images, ask=True):
    """By the model's own processor.

    Qwen's needs torchvision for video, so its image half is called by hand.
    """
    config = tf.AutoConfig.from_pretrained(folder)
    tokenizer = tf.AutoTokenizer.from_pretrained(folder)
    text = tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=ask)
    if config.model_type == "idefics3":
        processor = tf.Idefics3Processor(
            Idefics3ImageProcessorPil.from_pretrained(folder), tokenizer, image_seq_len=4
        )
        found = processor(images or None, text, return_tensors="pt", add_special_tokens=False)
        return {name: found[name] for name in ("input_ids", "pixel_values") if name in found}
    found = (
        dict(Qwen2VLImageProcessorPil.from_pretrained(folder)(images, return_tensors="pt"))
        if images
        else {}
    )
    for grid in found.get("image_grid_thw", ()):
        text = text.replace(
            "<image>",
            "<|vision_start|>" + "<|image_pad|>" * (int(grid.prod()) // 4) + "<|vision_end|>",
            1,
        )
    return found | {
        "input_ids": tokenizer(text, add_special_tokens=False, return_tensors="pt").input_ids
    }


def stock_run(model, inputs, response=()):
    ids = torch.cat([inputs["input_ids"], torch.tensor(response).long()[None]], dim=1)
    kinds = (
        {"mm_token_type_ids": (ids == model.config.image_token_id).int()}
        if "image_grid_thw" in inputs
        else {}
    )
    model.base_model.rope_deltas = None
    return model(**inputs | {"input_ids": ids}, **kinds, use_cache=False)
