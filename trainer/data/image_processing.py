"""Turn images into a model's tokens and pixels.

The tokens follow from the size, so counting them decodes nothing.
"""

import hashlib
import json
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np

from config.errors import StopError, UserError, first_line
from config.schema import DataConfig
from rollout.batch import Array
from rollout.image_input import ImageInput
from rollout.models.files import has_image_processor
from rollout.models.specs import MODEL_SPECS, ModelSpec
from rollout.tokenizer import Tokenizer
from trainer.data.examples import Example
from trainer.data.images import BadImageError, StoredImage

UNSCALED = {
    "do_rescale": False,
    "do_normalize": False,
    "input_data_format": "channels_last",
    "return_tensors": "np",
}


class ImageProcessing:
    """The image preprocessing of the Qwen-VL family, which cuts an image into a grid of patches."""

    MARKER_TOKENS = (1, 1)
    """How many marker tokens before and after an image's tokens belong to the image."""
    NEEDS_CONTENT_PARTS = False
    """Whether the chat template takes even a message without images as a list of parts."""

    def __init__(
        self, tokenizer: Tokenizer, architecture: dict[str, Any], data: DataConfig
    ) -> None:
        self._tokenizer, self._architecture, self._data = tokenizer, architecture, data
        self.token_id: int = architecture.get("image_token_id") or architecture["image_token_index"]

    @staticmethod
    def of(tokenizer: Tokenizer, data: DataConfig) -> "ImageProcessing | None":
        """Return the preprocessing for the tokenizer's model, or None if it takes no images."""
        architecture = json.loads((tokenizer.folder / "config.json").read_bytes())
        layout = MODEL_SPECS.get(architecture.get("model_type"), ModelSpec()).images
        if not (layout and has_image_processor(tokenizer.folder)):
            return None
        kinds = {"patches": ImageProcessing, "tiles": TileProcessing, "square": SquareProcessing}
        return kinds[layout](tokenizer, architecture, data)

    @cached_property
    def _processor(self) -> Any:
        """The model's own image processor, which a run on text never loads."""
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        try:
            return AutoImageProcessor.from_pretrained(
                self._tokenizer.folder, backend="pil", trust_remote_code=False
            )
        except Exception as error:  # Each processor validates its file in its own way.
            raise UserError(
                f"The image processor in {self._tokenizer.folder} cannot be loaded: "
                f"{first_line(error)}"
            ) from None

    def with_markers(self, text: str) -> str:
        """Return the chat template's text with the token of each image in it.

        Most templates write that themselves.
        """
        return text

    def expand(self, ids: list[int], images: Sequence[StoredImage], location: str) -> list[int]:
        """Replace the one token that the template wrote for each image with all its tokens."""
        if ids.count(self.token_id) != len(images):
            raise UserError(
                f"{location}: the prompt has {ids.count(self.token_id)} image token(s) for "
                f"{len(images)} image(s). The chat template must write one for each, and the text "
                "must not spell that token."
            )
        expansions = map(self._tokens, images)
        return [
            token for old in ids for token in (next(expansions) if old == self.token_id else [old])
        ]

    def positions(self, ids: list[int], images: Sequence[StoredImage]) -> list[Array]:
        """Return, for each image, the positions of its tokens in the expanded `ids`."""
        ends = np.cumsum([self._tokens(image).count(self.token_id) for image in images], dtype=int)
        return np.split(np.flatnonzero(np.array(ids) == self.token_id), ends)[:-1]

    def image_span_positions(self, ids: list[int], images: Sequence[StoredImage]) -> set[int]:
        """Return all positions that belong to an image, markers included.

        Truncation must keep them.
        """
        before, after = self.MARKER_TOKENS
        spans = (
            range(tokens[0] - before, tokens[-1] + 1 + after)
            for tokens in self.positions(ids, images)
        )
        return {position for span in spans for position in span if 0 <= position < len(ids)}

    def image_inputs(self, example: Example) -> list[ImageInput]:
        """Decode and resize an example's images.

        The pixels stay uint8, and are normalized later.
        """
        return [self.image_input(image, example.location) for image in example.images]

    def image_input(self, image: StoredImage, location: str) -> ImageInput:
        try:
            processed = self._processor([image.decode()], size=self._size, **UNSCALED)
        except BadImageError as error:
            raise StopError(f"{location}, column {self._data.image_key}: {error}") from None
        pixels, shape = self._pixels_and_shape(processed)
        pixels = np.ascontiguousarray(pixels, dtype=np.uint8)
        digest = hashlib.blake2b(pixels.data, digest_size=16, key=repr(shape).encode()).hexdigest()
        return ImageInput(
            pixels,
            tuple(self._processor.image_mean),
            tuple(self._processor.image_std),
            digest,
            **shape,
        )

    @property
    def _size(self) -> dict[str, int]:
        default, data = self._processor.size, self._data
        upper = data.max_pixels or max(default["longest_edge"], data.min_pixels or 0)
        return {
            "shortest_edge": data.min_pixels or min(default["shortest_edge"], upper),
            "longest_edge": upper,
        }

    def _tokens(self, image: StoredImage) -> list[int]:
        bounds = {
            "min_pixels": self._size["shortest_edge"],
            "max_pixels": self._size["longest_edge"],
        }
        patches = self._processor.get_number_of_image_patches(*image.size[::-1], bounds)
        return [self.token_id] * (patches // self._processor.merge_size**2)

    def _pixels_and_shape(self, processed: Any) -> tuple[Array, dict[str, Any]]:
        """Return the patches and their layout.

        All frames of a still image are the same, so only one is kept.
        """
        frames, side = self._processor.temporal_patch_size, self._processor.patch_size
        grid = (frames, *processed["image_grid_thw"][0][1:].tolist())
        pixels = processed["pixel_values"].reshape(-1, 3, frames, side, side)[:, :, 0]
        return pixels, {"grid": grid, "merge": self._processor.merge_size}


class TileProcessing(ImageProcessing):
    """The preprocessing of SmolVLM: an image's square tiles, and one tile of all of it."""

    MARKER_TOKENS = (2, 1)
    NEEDS_CONTENT_PARTS = True

    @property
    def _size(self) -> dict[str, int]:
        side = self._processor.max_image_size["longest_edge"]
        longest = self._processor.size["longest_edge"]
        allowed = math.isqrt(self._data.max_pixels or longest**2) // side * side
        return {"longest_edge": min(max(allowed, side), longest)}

    def _tokens(self, image: StoredImage) -> list[int]:
        _, rows, columns = self._processor.get_number_of_image_patches(
            *image.size[::-1], {"size": self._size}
        )
        vision, marker = self._architecture["vision_config"], "<fake_token_around_image>"
        side = self._processor.max_image_size["longest_edge"] // vision.get("patch_size", 32)
        tile = "<image>" * (side // self._architecture.get("scale_factor", 2)) ** 2
        text = ""
        for row in range(rows):
            tiles = (f"{marker}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns))
            text += "".join(tiles) + "\n"
        if rows:
            text += "\n"
        return self._tokenizer.encode_rendered([f"{text}{marker}<global-img>{tile}{marker}"])[0]

    def _pixels_and_shape(self, processed: Any) -> tuple[Array, dict[str, Any]]:
        return processed["pixel_values"][0], {}


class SquareProcessing(ImageProcessing):
    """The preprocessing of Gemma 3, which resizes every image to the same square."""

    def with_markers(self, text: str) -> str:
        # This is done in the text, since the line breaks may join their neighbours in one token.
        return text.replace(
            "<start_of_image>", "\n\n<start_of_image><image_soft_token><end_of_image>\n\n"
        )

    @property
    def _size(self) -> dict[str, int]:
        return dict(self._processor.size)

    def _tokens(self, image: StoredImage) -> list[int]:
        return [self.token_id] * self._architecture.get("mm_tokens_per_image", 256)

    def _pixels_and_shape(self, processed: Any) -> tuple[Array, dict[str, Any]]:
        return processed["pixel_values"], {}
