"""Save a step's scored episodes as one NumPy archive, with a JSON record among its arrays."""

import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError, first_line
from rollout.batch import COLUMNS, Array, Batch, Prompt, objects
from rollout.image_input import ImageInput
from trainer.storage.archives import READ_ERRORS, row_arrays, with_row_arrays
from trainer.storage.atomic import replacing
from trainer.storage.upgrade import record_text, upgraded

KEY = "trainer.replay_episodes"


@dataclass(frozen=True)
class SavedStep:
    """The scored episodes of one step, with the state that a replay needs to repeat that step."""

    episodes: Batch
    step: int
    total_steps: int
    """The length of the learning-rate schedule."""
    algorithm_state: dict[str, Any]
    vocabulary: str
    """A digest of the tokenizer's vocabulary."""

    def write(self, file: Path) -> None:
        batch = self.episodes
        arrays: dict[str, Any] = row_arrays(batch, COLUMNS)
        if batch.teacher_prompts is not None:
            for row, tokens in enumerate(batch.teacher_prompts):
                arrays[f"teacher_prompts/{row}"] = tokens
        prompts = []
        for group_id, prompt in batch.prompts.items():
            arrays[f"prompts/{group_id}"] = prompt.token_ids
            pictures = _store_images(prompt.image_inputs, str(group_id), arrays)
            prompts.append({"draw": group_id, "row": prompt.row, "pictures": pictures})
        shown = () if batch.images is None else batch.images
        record = {name: value for name, value in vars(self).items() if name != "episodes"} | {
            "prompts": prompts,
            "images": [_store_images(own, f"row/{row}", arrays) for row, own in enumerate(shown)],
            "texts": batch.texts.tolist(),
            "extras": {name: column.tolist() for name, column in batch.extras.items()},
        }
        arrays["record"] = np.array(record_text("episodes", record).encode())
        file.parent.mkdir(exist_ok=True)
        with replacing(file) as partial, partial.open("wb") as archive:
            np.savez(archive, **arrays)

    @staticmethod
    def read(file: Path) -> "SavedStep":
        try:
            with np.load(file) as archive:
                record = upgraded("episodes", archive["record"].item(), file)
                return SavedStep(
                    with_row_arrays(_load_batch(record, archive), archive),
                    record["step"],
                    record["total_steps"],
                    record["algorithm_state"],
                    record["vocabulary"],
                )
        except READ_ERRORS as error:
            is_archive = zipfile.is_zipfile(file)
            cause = first_line(error) if is_archive else "it is not a complete archive"
            raise UserError(
                f"{KEY}: {file} cannot be read: {cause}. Name a file from trainer.save_episodes."
            ) from None


def _store_images(
    image_inputs: tuple[ImageInput, ...], owner: str, arrays: dict[str, Array]
) -> list[dict[str, Any]]:
    """Add the images' arrays to `arrays`, and return the rest of each for the record."""
    entries = [dict(vars(image_input)) for image_input in image_inputs]
    for number, entry in enumerate(entries):
        arrays |= {f"{name}/{owner}/{number}": entry.pop(name) for name in ("pixels", "places")}
    return entries


def _load_images(entries: list[dict[str, Any]], owner: str, archive: Any) -> tuple[ImageInput, ...]:
    image_inputs = []
    for number, entry in enumerate(entries):
        fields: Any = {
            name: tuple(value) if isinstance(value, list) else value
            for name, value in entry.items()
        }
        arrays = {name: archive[f"{name}/{owner}/{number}"] for name in ("pixels", "places")}
        image_inputs.append(ImageInput(**fields, **arrays))
    return tuple(image_inputs)


def _load_batch(record: dict[str, Any], archive: Any) -> Batch:
    columns = {name: archive[name] for name in COLUMNS if name in archive}
    if "teacher_prompts/0" in archive:
        columns["teacher_prompts"] = objects(
            [archive[f"teacher_prompts/{row}"] for row in range(len(columns["ids"]))]
        )
    if shown := record["images"]:
        columns["images"] = objects(
            [_load_images(own, f"row/{row}", archive) for row, own in enumerate(shown)]
        )
    prompts = {}
    for entry in record["prompts"]:
        group_id = entry["draw"]
        pictures = _load_images(entry["pictures"], str(group_id), archive)
        prompts[group_id] = Prompt(group_id, archive[f"prompts/{group_id}"], entry["row"], pictures)
    return Batch(
        prompts=prompts,
        texts=objects(record["texts"]),
        extras={name: objects(values) for name, values in record["extras"].items()},
        **columns,
    )
