"""Hand vLLM tokens and pixels that are already processed, so it sees what the trainer sees."""

from typing import Any

import numpy as np
import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from rollout.engines.base import Request
from rollout.image_input import ImageInput
from rollout.models.vision import pixel_inputs


class VllmImageInputs:
    """A builder of vLLM's multimodal prompts.

    It keeps the last request's tensors, as its group usually comes next.
    """

    def __init__(self, layout: str | None, dtype: torch.dtype) -> None:
        self._layout, self._dtype = layout, dtype
        self._items: dict[str, Any] = {}

    def prompt(self, request: Request) -> Any:
        """Return the request's tokens and images in the form that vLLM's `add_request` takes."""
        images = request.image_inputs
        digests = [image.digest for image in images]
        self._items = {
            image.digest: self._items.get(image.digest) or self._item(image) for image in images
        }
        items = MultiModalKwargsItems({"image": [self._items[digest] for digest in digests]})
        placeholders = [_placeholder_range(image) for image in images]
        return mm_input(
            list(request.prompt_ids), items, {"image": digests}, {"image": placeholders}
        )

    def _item(self, image_input: ImageInput) -> Any:
        inputs = pixel_inputs([image_input], self._layout, torch.device("cpu"))
        pieces = torch.tensor([len(image_input.pixels)])
        pixels = inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        if self._layout == "square":
            inputs["num_patches"] = pieces
        elif self._layout == "tiles":
            mask = torch.ones(len(image_input.pixels), *pixels.shape[-2:], dtype=torch.bool)
            inputs = {
                "pixel_values": pixels[0],
                "pixel_attention_mask": mask,
                "num_patches": pieces,
            }
        fields = {
            name: MultiModalFieldConfig.flat_from_sizes("image", pieces)
            if name.startswith("pixel")
            else MultiModalFieldConfig.batched("image", keep_on_cpu=True)
            for name in inputs
        }
        return MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"][0]


def _placeholder_range(image_input: ImageInput) -> PlaceholderRange:
    """Return the span of the image's tokens, with a mask if separators lie between its tiles."""
    span = np.arange(image_input.places[0], image_input.places[-1] + 1)
    is_image = (
        None
        if len(span) == len(image_input.places)
        else torch.from_numpy(np.isin(span, image_input.places))
    )
    return PlaceholderRange(int(span[0]), len(span), is_image)
