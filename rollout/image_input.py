"""An image as a model reads it, and the comparison of sequences that hold images."""

import hashlib
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True, eq=False)
class ImageInput:
    """An image that is resized and cut into patches or tiles, but not yet normalised."""

    pixels: NDArray[Any]
    """The bytes, as [pieces, channels, ...]. The pieces are patches if there is a `grid`, and
    square tiles otherwise."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    digest: str
    grid: tuple[int, int, int] | None = None
    """The frames that one patch stands for, and the number of rows and columns of patches."""
    merge: int = 1
    """One token stands for a square of `merge` by `merge` patches."""
    places: NDArray[Any] = field(default_factory=lambda: np.arange(0))
    """The indices of the image's tokens in the row."""

    def at(self, places: NDArray[Any]) -> "ImageInput":
        return replace(self, places=places)


def token_keys(
    token_ids: Sequence[int] | NDArray[Any], image_inputs: Iterable[ImageInput]
) -> NDArray[Any]:
    """Return numbers that are equal only where two sequences are.

    The token ids alone would not tell images apart.
    """
    keys = np.array(token_ids, dtype=np.int64)
    for image in image_inputs:
        # Negative keys cannot equal a token's id.
        keys[image.places] = -1 - (
            int.from_bytes(hashlib.blake2b(image.digest.encode(), digest_size=7).digest())
        )
    return keys
