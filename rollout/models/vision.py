"""Run a vision-language model on token ids and pictures, in the same way for training and in the built-in engine."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout.batch import Array, ImageInput
from rollout.models.families import FAMILIES
from rollout.transfer import to_device


def vision_tower(network: Any) -> nn.Module | None:
    family = FAMILIES.get(network.config.model_type)
    return getattr(network.base_model, family.tower) if family else None


def positions(length: int, image_inputs: Sequence[ImageInput]) -> Array:
    """As [time, row, column] by token. A grid's tokens share a time, and the text goes on behind its longer side."""
    found = np.tile(np.arange(max([length, *(image_input.places[-1] + 1 for image_input in image_inputs)])), (3, 1))
    for image_input in image_inputs:
        if image_input.grid:
            rows, columns = (side // image_input.merge for side in image_input.grid[1:])
            first, end = image_input.places[0], image_input.places[-1] + 1
            found[:, first:end] = found[0, first] + np.indices((1, rows, columns)).reshape(3, -1)
            found[:, end:] -= rows * columns - max(rows, columns)
    return found[:, :length]


def pixel_inputs(image_inputs: Sequence[ImageInput], device: torch.device) -> dict[str, Tensor]:
    """What the model's own processor would give."""
    first = image_inputs[0]
    pixels = to_device(np.concatenate([image_input.pixels for image_input in image_inputs]), device)
    mean, std = (to_device(values, device)[:, None, None] for values in (first.mean, first.std))
    pixels = (pixels / 255 - mean) / std
    if not first.grid:
        return {"pixel_values": pixels[None]}
    grids = to_device([(1, *image_input.grid[1:]) for image_input in image_inputs if image_input.grid], device)
    return {
        "pixel_values": pixels[:, :, None].expand(-1, -1, first.grid[0], -1, -1).flatten(1),
        "image_grid_thw": grids,
    }


def run_backbone(network: Any, image_inputs: Sequence[ImageInput], input_ids: Tensor, **inputs: Any) -> Any:
    """The pictures' places count through the flattened ids, so an image token that the model writes is just a token."""
    base = network.base_model
    if not (family := FAMILIES.get(network.config.model_type)):
        return base(input_ids=input_ids, **inputs)
    embeddings = base.get_input_embeddings()(input_ids)
    if image_inputs:
        seen = base.get_image_features(**pixel_inputs(image_inputs, input_ids.device), return_dict=True)
        mask = torch.zeros_like(input_ids, dtype=torch.bool)
        places = torch.from_numpy(np.concatenate([image_input.places for image_input in image_inputs]))
        is_here = (places >= 0) & (places < input_ids.numel())  # A rank may hold just a slice of the line.
        mask.view(-1)[places[is_here]] = True

        def at_places(features: Any) -> Tensor:
            return torch.cat(
                [part.flatten(0, -2) for part in (features if isinstance(features, tuple | list) else [features])]
            )[is_here]

        embeddings = embeddings.masked_scatter(mask[..., None], at_places(seen.pooler_output).to(embeddings.dtype))
        if deeper := getattr(seen, "deepstack_features", None):
            inputs |= {"visual_pos_masks": mask, "deepstack_visual_embeds": list(map(at_places, deeper))}
    # FSDP orders its collectives by what needs a gradient, which must not depend on whether a rank has a picture.
    if torch.is_grad_enabled() and not embeddings.requires_grad:
        embeddings.requires_grad_()
    return getattr(base, family.text)(inputs_embeds=embeddings, **inputs)
