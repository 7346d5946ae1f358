"""Process the images that an agent or a tool shows, exactly as those of a row are processed."""

from collections.abc import Sequence
from typing import Any

from config.schema import DataConfig
from rollout.chat.encoding import Encoded
from rollout.tokenizer import Tokenizer
from trainer.data.image_processing import ImageProcessing
from trainer.data.images import BadImageError, StoredImage, read_image

LOCATION = "The agent's request"


class AgentImages:
    """An `ImageEncoder`. An image is a data URL, or one of the row's own."""

    def __init__(self, processing: ImageProcessing, tokenizer: Tokenizer, data: DataConfig) -> None:
        self._processing = processing
        self._tokenizer = tokenizer
        self._most_tokens = data.max_prompt_length

    def content_for_template(
        self, content: str | list[dict[str, Any]]
    ) -> str | list[dict[str, Any]]:
        needs_parts = self._processing.NEEDS_CONTENT_PARTS and isinstance(content, str)
        return [{"type": "text", "text": content}] if needs_parts else content

    def encode(self, token_ids: list[int], images: Sequence[Any]) -> Encoded:
        processing = self._processing
        text = self._tokenizer.backend.decode(token_ids)
        if (marked := processing.with_markers(text)) != text:
            [token_ids] = self._tokenizer.encode_rendered([marked])
        stored = [one if isinstance(one, StoredImage) else read_image(one, []) for one in images]
        token_ids = processing.expand(token_ids, stored, LOCATION)
        places = processing.positions(token_ids, stored)
        # vLLM has reserved no memory for a larger one.
        if (largest := max(map(len, places))) > self._most_tokens:
            raise BadImageError(
                f"it has {largest} tokens, more than data.max_prompt_length. Lower data.max_pixels."
            )
        inputs = [processing.image_input(image, LOCATION) for image in stored]
        placed = tuple(image.at(own) for image, own in zip(inputs, places, strict=True))
        return Encoded(token_ids, placed)
