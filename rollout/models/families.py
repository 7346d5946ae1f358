"""The vision-language models that can be trained on images, by their `model_type`."""

from typing import NamedTuple


class Family(NamedTuple):
    """The attribute names of a base model's vision tower and language model."""

    tower: str
    text: str


FAMILIES = {
    "qwen2_5_vl": Family("visual", "language_model"),
    "qwen3_vl": Family("visual", "language_model"),
    "idefics3": Family("vision_model", "text_model"),
}
