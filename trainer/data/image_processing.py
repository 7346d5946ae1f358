"""From images to a model's tokens and pixels. Their tokens follow from their size, so counting decodes nothing."""

import hashlib
import json
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from config.errors import StopError, UserError, first_line
from config.schema import DataConfig
from rollout.batch import Array, ImageInput
from rollout.models.families import FAMILIES
from rollout.tokenizer import Tokenizer
from trainer.data.images import BadImageError, StoredImage

UNSCALED = {"do_rescale": False, "do_normalize": False, "input_data_format": "channels_last", "return_tensors": "np"}


class ImageProcessing:
    """For the Qwen-VL family, which cuts an image into a grid of patches."""

    FRAME = (1, 1)
    """The tokens before and after an image's own that belong to it."""

    def __init__(self, tokenizer: Tokenizer, architecture: dict[str, Any], data: DataConfig) -> None:
        from transformers.models.auto.image_processing_auto import AutoImageProcessor

        try:
            self._processor = AutoImageProcessor.from_pretrained(tokenizer.folder, backend="pil")
        except Exception as error:  # Each processor validates its file in its own way.
            raise UserError(
                f"The image processor in {tokenizer.folder} cannot be loaded: {first_line(error)}"
            ) from None
        self._tokenizer, self._architecture, self._data = tokenizer, architecture, data
        self.token_id: int = architecture["image_token_id"]

    @staticmethod
    def of(tokenizer: Tokenizer, data: DataConfig) -> "ImageProcessing | None":
        architecture = json.loads((tokenizer.folder / "config.json").read_bytes())
        if (family := architecture.get("model_type")) not in FAMILIES:
            return None
        return (TileProcessing if family == "idefics3" else ImageProcessing)(tokenizer, architecture, data)

    def expand(self, ids: list[int], images: Sequence[StoredImage], place: str) -> list[int]:
        """The chat template has written one token for each image."""
        if ids.count(self.token_id) != len(images):
            raise UserError(
                f"{place}: the prompt has {ids.count(self.token_id)} image token(s) for {len(images)} image(s). The "
                "chat template must write one for each, and the text must not spell that token."
            )
        runs = map(self._tokens, images)
        return [token for old in ids for token in (next(runs) if old == self.token_id else [old])]

    def places(self, ids: list[int], images: Sequence[StoredImage]) -> list[Array]:
        ends = np.cumsum([self._tokens(image).count(self.token_id) for image in images], dtype=int)
        return np.split(np.flatnonzero(np.array(ids) == self.token_id), ends)[:-1]

    def uncuttable(self, ids: list[int], images: Sequence[StoredImage]) -> set[int]:
        spans = (range(own[0] - self.FRAME[0], own[-1] + 1 + self.FRAME[1]) for own in self.places(ids, images))
        return {place for span in spans for place in span if 0 <= place < len(ids)}

    def image_input(self, image: StoredImage, place: str) -> ImageInput:
        try:
            found = self._processor([image.decode()], size=self._size, **UNSCALED)
        except BadImageError as error:
            raise StopError(f"{place}, column {self._data.image_key}: {error}") from None
        pixels, shape = self._pieces(found)
        pixels = np.ascontiguousarray(pixels, dtype=np.uint8)
        digest = hashlib.blake2b(pixels.data, digest_size=16, key=repr(shape).encode()).hexdigest()
        return ImageInput(pixels, tuple(self._processor.image_mean), tuple(self._processor.image_std), digest, **shape)

    @property
    def _size(self) -> dict[str, int]:
        own, data = self._processor.size, self._data
        most = data.max_pixels or max(own["longest_edge"], data.min_pixels or 0)
        return {"shortest_edge": data.min_pixels or min(own["shortest_edge"], most), "longest_edge": most}

    def _tokens(self, image: StoredImage) -> list[int]:
        bounds = {"min_pixels": self._size["shortest_edge"], "max_pixels": self._size["longest_edge"]}
        patches = self._processor.get_number_of_image_patches(*image.size[::-1], bounds)
        return [self.token_id] * (patches // self._processor.merge_size**2)

    def _pieces(self, found: Any) -> tuple[Array, dict[str, Any]]:
        """A still image's frames are all the same, so one is kept."""
        frames, side = self._processor.temporal_patch_size, self._processor.patch_size
        grid = (frames, *found["image_grid_thw"][0][1:].tolist())
        return found["pixel_values"].reshape(-1, 3, frames, side, side)[:, :, 0], {
            "grid": grid,
            "merge": self._processor.merge_size,
        }


class TileProcessing(ImageProcessing):
    """For SmolVLM, which cuts an image into square tiles, and adds one of the whole."""

    FRAME = (2, 1)

    @property
    def _size(self) -> dict[str, int]:
        side, longest = self._processor.max_image_size["longest_edge"], self._processor.size["longest_edge"]
        allowed = math.isqrt(self._data.max_pixels or longest**2) // side * side
        return {"longest_edge": min(max(allowed, side), longest)}

    def _tokens(self, image: StoredImage) -> list[int]:
        _, rows, columns = self._processor.get_number_of_image_patches(*image.size[::-1], {"size": self._size})
        vision, mark = self._architecture["vision_config"], "<fake_token_around_image>"
        side = self._processor.max_image_size["longest_edge"] // vision.get("patch_size", 32)
        tile = "<image>" * (side // self._architecture.get("scale_factor", 2)) ** 2
        lines = [
            "".join(f"{mark}<row_{row + 1}_col_{column + 1}>{tile}" for column in range(columns)) + "\n"
            for row in range(rows)
        ]
        return self._tokenizer.encode_rendered(
            ["".join(lines) + "\n" * bool(rows) + f"{mark}<global-img>{tile}{mark}"]
        )[0]

    def _pieces(self, found: Any) -> tuple[Array, dict[str, Any]]:
        return found["pixel_values"][0], {}
