"""Locate, validate and measure a row's images, without keeping their pixels in memory."""

import base64
import io
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps

from config.errors import first_line

PLACEHOLDER = "<image>"
SIDEWAYS_ORIENTATIONS = (5, 6, 7, 8)
"""The EXIF orientations that swap width and height."""
MAX_ASPECT_RATIO = 100
SOURCE_FIELDS = ("bytes", "image", "path", "image_url", "url")


class BadImageError(ValueError):
    """An image is missing or cannot be decoded. The caller adds the row and the column."""


class StoredImage(NamedTuple):
    """An image that has been validated, and is still encoded: as bytes, or in a file."""

    source: bytes | Path
    size: tuple[int, int]
    """The width and height of the image that `decode` returns."""

    def decode(self) -> Image.Image:
        """Return the image upright and in RGB, with white behind its transparent parts."""
        with _opened(self.source) as stored:
            image = ImageOps.exif_transpose(stored) if _may_have_exif(stored) else stored
            if image.mode.startswith("I"):  # Converting would clip 16-bit values.
                image = Image.fromarray((np.asarray(image) >> 8).clip(0, 255).astype(np.uint8))
            if image.has_transparency_data:
                white = Image.new("RGBA", image.size, "white")
                image = Image.alpha_composite(white, image.convert("RGBA"))
            return image.convert("RGB").resize(self.size)


def read_image(value: Any, folders: list[Path]) -> StoredImage:
    """Validate and measure an image. A relative path is looked up in each of `folders` in turn."""
    source = _source(value, folders)
    with _opened(source) as image:
        width, height = image.size
        # Both ways find a damaged file at a fraction of the cost of decoding it in full.
        if image.format == "PNG":
            image.verify()
        else:
            image.draft(None, (1, 1))
            image.load()
    with _opened(source) as image:
        exif = image.getexif() if _may_have_exif(image) else Image.Exif()
        if exif.get(ExifTags.Base.Orientation) in SIDEWAYS_ORIENTATIONS:
            width, height = height, width
    # Image processors reject extreme aspect ratios.
    return StoredImage(
        source, (max(width, height // MAX_ASPECT_RATIO), max(height, width // MAX_ASPECT_RATIO))
    )


def _may_have_exif(image: Image.Image) -> bool:
    return image.format != "PNG" or "exif" in image.info  # Asking a PNG without it would decode it.


def _source(value: Any, folders: list[Path]) -> bytes | Path:
    while isinstance(value, dict):
        value = next(filter(None, map(value.get, SOURCE_FIELDS)), None)
    if isinstance(value, Image.Image):
        image = value if value.mode in ("RGBA", "LA", "P", "I;16") else value.convert("RGB")
        image.save(file := io.BytesIO(), "PNG")
        return file.getvalue()
    if isinstance(value, bytes):
        return value
    if not isinstance(value, str):
        raise BadImageError(
            f"it must be bytes, a path, or a struct with one of them, not {value!r:.60}."
        )
    if value.startswith(("http://", "https://")):
        raise BadImageError(f"{value:.100} is not downloaded. Save it as a file, and name that.")
    try:
        if value.startswith("data:"):
            return base64.b64decode(value.partition(",")[2])
        candidates = [
            folder / Path(value.removeprefix("file://")).expanduser() for folder in folders
        ]
        return next(path.absolute() for path in candidates if path.is_file())
    except (StopIteration, OSError, ValueError):
        raise BadImageError(
            f"there is no file {value:.200}. Check the path, or set data.image_dir."
        ) from None


@contextmanager
def _opened(source: bytes | Path) -> Iterator[Image.Image]:
    try:
        with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as image:
            yield image
    except Image.DecompressionBombError:
        raise BadImageError(
            f"it has over {2 * (Image.MAX_IMAGE_PIXELS or 0):,} pixels. Shrink it."
        ) from None
    except Exception as error:  # Each format's reader fails in its own way.
        is_unknown = isinstance(error, Image.UnidentifiedImageError)
        cause = "it is in no known format" if is_unknown else first_line(error)
        raise BadImageError(
            f"it cannot be decoded ({cause}). Replace it, or remove the row."
        ) from None


warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)
