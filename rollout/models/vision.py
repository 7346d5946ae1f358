"""Run a vision-language model on token ids and images, alike in training and in generation."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollout.batch import Array
from rollout.image_input import ImageInput
from rollout.models.specs import spec_of
from rollout.transfer import to_device


def vision_tower(network: Any) -> nn.Module | None:
    """Return the model's vision encoder, if it has one that its spec names."""
    return getattr(network.base_model, spec_of(network.config).vision_tower or "", None)


def towers(network: Any) -> nn.ModuleList:
    """Return a multimodal model's encoders and projectors, through which no text passes."""
    language_model = spec_of(network.config).language_model
    parts = network.base_model.named_children() if language_model else ()
    return nn.ModuleList(part for name, part in parts if name != language_model)


def tower_prefixes(network: Any) -> tuple[str, ...]:
    """Return how the names of the towers' tensors begin."""
    parts = set(towers(network))
    return tuple(f"{name}." for name, module in network.named_modules() if module in parts)


def positions(length: int, image_inputs: Sequence[ImageInput]) -> Array:
    """Return the M-RoPE position ids of a sequence, as [3, length] for time, row and column.

    The tokens of an image's grid share one time, and the text after it continues from the grid's
    longer side.
    """
    image_ends = [image_input.places[-1] + 1 for image_input in image_inputs]
    position_ids = np.tile(np.arange(max([length, *image_ends])), (3, 1))
    for image_input in image_inputs:
        if image_input.grid:
            rows, columns = (side // image_input.merge for side in image_input.grid[1:])
            first, end = image_input.places[0], image_input.places[-1] + 1
            cells = np.indices((1, rows, columns)).reshape(3, -1)
            position_ids[:, first:end] = position_ids[0, first] + cells
            position_ids[:, end:] -= rows * columns - max(rows, columns)
    return position_ids[:, :length]


def pixel_inputs(
    image_inputs: Sequence[ImageInput], layout: str | None, device: torch.device
) -> dict[str, Tensor]:
    """Return the normalised pixels that the model's own processor would give.

    `layout` is its spec's `images`.
    """
    first = image_inputs[0]
    pixels = to_device(np.concatenate([image_input.pixels for image_input in image_inputs]), device)
    mean, std = (to_device(values, device)[:, None, None] for values in (first.mean, first.std))
    pixels = (pixels / 255 - mean) / std
    if not first.grid:
        return {"pixel_values": pixels[None] if layout == "tiles" else pixels}
    grids = to_device(
        [(1, *image_input.grid[1:]) for image_input in image_inputs if image_input.grid], device
    )
    frames = pixels[:, :, None].expand(-1, -1, first.grid[0], -1, -1)
    return {"pixel_values": frames.flatten(1), "image_grid_thw": grids}


def run_backbone(
    network: Any, image_inputs: Sequence[ImageInput], input_ids: Tensor, **inputs: Any
) -> Any:
    """Run the model without its head, with images' features as their tokens' embeddings.

    The images' `places` index the flattened `input_ids`, so an image token that the model itself
    writes is an ordinary token.
    """
    base, spec = network.base_model, spec_of(network.config)
    language_model = getattr(base, spec.language_model) if spec.language_model else base
    if not spec.images:
        return language_model(input_ids=input_ids, **inputs)
    embeddings = base.get_input_embeddings()(input_ids)
    if image_inputs:
        features = base.get_image_features(
            **pixel_inputs(image_inputs, spec.images, input_ids.device), return_dict=True
        )
        mask = torch.zeros_like(input_ids, dtype=torch.bool)
        places = torch.from_numpy(np.concatenate([image.places for image in image_inputs]))
        # A rank may hold a slice of the packed sequence.
        is_local = (places >= 0) & (places < input_ids.numel())
        mask.view(-1)[places[is_local]] = True

        def local_rows(output: Any) -> Tensor:
            parts = output if isinstance(output, tuple | list) else [output]
            return torch.cat([part.flatten(0, -2) for part in parts])[is_local]

        embeddings = embeddings.masked_scatter(
            mask[..., None], local_rows(features.pooler_output).to(embeddings.dtype)
        )
        if deepstack := getattr(features, "deepstack_features", None):
            inputs |= {
                "visual_pos_masks": mask,
                "deepstack_visual_embeds": list(map(local_rows, deepstack)),
            }
    # FSDP orders its collectives by what needs a gradient, which must not depend on whether a rank
    # has an image.
    if torch.is_grad_enabled() and not embeddings.requires_grad:
        embeddings.requires_grad_()
    if spec.images == "square":  # The tokens of one image attend to each other in both directions.
        if "segments" in inputs:
            inputs["bidirectional_images"] = True
        elif image_inputs:
            return base(inputs_embeds=embeddings, token_type_ids=mask.long(), **inputs)
    return language_model(inputs_embeds=embeddings, **inputs)
