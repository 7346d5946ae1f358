"""Hand vLLM tokens and pixels that are already processed, so that it sees exactly what the trainer sees."""

from typing import Any

import numpy as np
import torch
from vllm.inputs import mm_input
from vllm.multimodal.inputs import MultiModalFieldConfig, MultiModalKwargsItems, PlaceholderRange

from rollout.batch import Picture
from rollout.engine import Request
from rollout.vision import pixel_inputs


class PictureInputs:
    """Keeps the last request's tensors, since its siblings come next."""

    def __init__(self, dtype: torch.dtype) -> None:
        self._dtype = dtype
        self._items: dict[str, Any] = {}

    def prompt(self, request: Request) -> Any:
        pictures = request.pictures
        self._items = {one.digest: self._items.get(one.digest) or self._item(one) for one in pictures}
        return mm_input(
            list(request.prompt_ids),
            MultiModalKwargsItems({"image": [self._items[picture.digest] for picture in pictures]}),
            {"image": [picture.digest for picture in pictures]},
            {"image": list(map(_range, pictures))},
        )

    def _item(self, picture: Picture) -> Any:
        inputs, pieces = pixel_inputs([picture], torch.device("cpu")), torch.tensor([len(picture.pixels)])
        pixels = inputs["pixel_values"] = inputs["pixel_values"].to(self._dtype)
        if not picture.grid:
            mask = torch.ones(len(picture.pixels), *pixels.shape[-2:], dtype=torch.bool)
            inputs = {"pixel_values": pixels[0], "pixel_attention_mask": mask, "num_patches": pieces}
        fields = {
            name: MultiModalFieldConfig.flat_from_sizes("image", pieces)
            if name.startswith("pixel")
            else MultiModalFieldConfig.batched("image", keep_on_cpu=True)
            for name in inputs
        }
        return MultiModalKwargsItems.from_hf_inputs(inputs, fields)["image"][0]


def _range(picture: Picture) -> PlaceholderRange:
    """Tiles have marks between them."""
    span = np.arange(picture.places[0], picture.places[-1] + 1)
    is_image = None if len(span) == len(picture.places) else torch.from_numpy(np.isin(span, picture.places))
    return PlaceholderRange(int(span[0]), len(span), is_image)
