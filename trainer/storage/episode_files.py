"""Save a step's scored episodes as one NumPy archive.

It holds no pickle, so it is safe to load one from others.
"""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError, first_line
from rollout.batch import COLUMNS, Array, Batch, ImageInput, Prompt, objects
from tandem_internal.paths import temporary_path
from trainer.storage.kept_sets import kept_set_arrays, with_stored_kept_sets
from trainer.storage.routed_experts import routed_expert_arrays, with_stored_experts

FORMAT = 3
KEY = "trainer.replay_episodes"


@dataclass(frozen=True)
class SavedStep:
    """The scored episodes of one step, with the state that a replay needs to repeat that step."""

    episodes: Batch
    step: int
    total_steps: int
    """The length of the learning-rate schedule."""
    kl_coefficient: float | None
    vocabulary: str
    """A digest of the tokenizer's vocabulary."""

    def write(self, file: Path) -> None:
        batch = self.episodes
        columns = {name: getattr(batch, name) for name in COLUMNS}
        arrays: dict[str, Any] = {
            name: column
            for name, column in columns.items()
            if column is not None and column.dtype != object
        }
        if batch.teacher_prompts is not None:
            arrays |= {
                f"teacher_prompts/{row}": tokens for row, tokens in enumerate(batch.teacher_prompts)
            }
        arrays |= routed_expert_arrays(batch) | kept_set_arrays(batch)
        shown = () if batch.images is None else batch.images
        record = {name: value for name, value in vars(self).items() if name != "episodes"} | {
            "format": FORMAT,
            "prompts": [_store_prompt(prompt, arrays) for prompt in batch.prompts.values()],
            "images": [
                _store_images(images, f"row/{row}", arrays) for row, images in enumerate(shown)
            ],
            "texts": batch.texts.tolist(),
            "extras": {name: column.tolist() for name, column in batch.extras.items()},
        }
        file.parent.mkdir(exist_ok=True)
        try:
            with temporary_path(file).open("wb") as archive:
                np.savez(archive, record=np.array(json.dumps(record).encode()), **arrays)
            temporary_path(file).replace(file)
        finally:
            temporary_path(file).unlink(missing_ok=True)

    @staticmethod
    def read(file: Path) -> "SavedStep":
        try:
            with np.load(file) as archive:
                record = json.loads(archive["record"].item())
                if record["format"] > FORMAT:
                    raise UserError(
                        f"{KEY}: {file} has format {record['format']}, from a newer Tandem. "
                        "Upgrade."
                    )
                fields = (
                    record[name] for name in ("step", "total_steps", "kl_coefficient", "vocabulary")
                )
                episodes = with_stored_experts(_load_batch(record, archive), archive)
                return SavedStep(with_stored_kept_sets(episodes, archive), *fields)
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            cause = (
                first_line(error) if zipfile.is_zipfile(file) else "it is not a complete archive"
            )
            raise UserError(
                f"{KEY}: {file} cannot be read: {cause}. Name a file from trainer.save_episodes."
            ) from None


def _store_prompt(prompt: Prompt, arrays: dict[str, Array]) -> dict[str, Any]:
    """Add a prompt's arrays to `arrays`, and return the rest of it as an entry for the JSON
    record."""
    arrays[f"prompts/{prompt.group_id}"] = prompt.token_ids
    images = _store_images(prompt.image_inputs, str(prompt.group_id), arrays)
    # "draw" is the group id.
    return {"draw": prompt.group_id, "row": prompt.row, "pictures": images}


def _store_images(
    image_inputs: tuple[ImageInput, ...], owner: str, arrays: dict[str, Array]
) -> list[dict[str, Any]]:
    entries = [dict(vars(image_input)) for image_input in image_inputs]
    for number, entry in enumerate(entries):
        arrays |= {f"{name}/{owner}/{number}": entry.pop(name) for name in ("pixels", "places")}
    return entries


def _load_prompt(entry: dict[str, Any], archive: Any) -> Prompt:
    group_id = entry["draw"]
    images = _load_images(entry["pictures"], str(group_id), archive)
    return Prompt(group_id, archive[f"prompts/{group_id}"], entry["row"], images)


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
    if shown := record.get("images"):
        columns["images"] = objects(
            [_load_images(own, f"row/{row}", archive) for row, own in enumerate(shown)]
        )
    return Batch(
        prompts={entry["draw"]: _load_prompt(entry, archive) for entry in record["prompts"]},
        texts=objects(record["texts"]),
        extras={name: objects(values) for name, values in record["extras"].items()},
        **columns,
    )
