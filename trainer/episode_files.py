"""A step's scored episodes as one NumPy archive. It holds no pickle, so it is safe to take from others."""

import json
import zipfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from config.errors import UserError, first_line
from config.paths import partial_of
from rollout.batch import COLUMNS, Array, Batch, Picture, Prompt, objects

FORMAT = 1
KEY = "trainer.replay_episodes"


@dataclass(frozen=True)
class SavedStep:
    episodes: Batch
    step: int
    total_steps: int
    """Of the learning rate's schedule."""
    kl_coefficient: float | None
    vocabulary: str
    """A digest of the tokenizer's."""

    def write(self, file: Path) -> None:
        batch = self.episodes
        columns = {name: getattr(batch, name) for name in COLUMNS}
        arrays: dict[str, Any] = {
            name: column for name, column in columns.items() if column is not None and column.dtype != object
        }
        for row, tokens in enumerate(() if batch.teacher_prompts is None else batch.teacher_prompts):
            arrays[f"teacher_prompts/{row}"] = tokens
        record = {name: value for name, value in vars(self).items() if name != "episodes"} | {
            "format": FORMAT,
            "prompts": [_flat_prompt(prompt, arrays) for prompt in batch.prompts.values()],
            "texts": batch.texts.tolist(),
            "extras": {name: column.tolist() for name, column in batch.extras.items()},
        }
        file.parent.mkdir(exist_ok=True)
        try:
            with partial_of(file).open("wb") as archive:
                np.savez(archive, record=np.array(json.dumps(record).encode()), **arrays)
            partial_of(file).replace(file)
        finally:
            partial_of(file).unlink(missing_ok=True)

    @staticmethod
    def read(file: Path) -> "SavedStep":
        try:
            with np.load(file) as archive:
                record = json.loads(archive["record"].item())
                if record["format"] > FORMAT:
                    raise UserError(f"{KEY}: {file} has format {record['format']}, from a newer Tandem. Upgrade.")
                facts = (record[name] for name in ("step", "total_steps", "kl_coefficient", "vocabulary"))
                return SavedStep(_batch(record, archive), *facts)
        except (OSError, EOFError, ValueError, KeyError, TypeError, zipfile.BadZipFile) as error:
            cause = first_line(error) if zipfile.is_zipfile(file) else "it is no whole archive"
            raise UserError(f"{KEY}: {file} cannot be read: {cause}. Name a file of trainer.save_episodes.") from None


def _flat_prompt(prompt: Prompt, arrays: dict[str, Array]) -> dict[str, Any]:
    """Its arrays go into `arrays`."""
    arrays[f"prompts/{prompt.draw}"] = prompt.token_ids
    pictures = [dict(vars(picture)) for picture in prompt.pictures]
    for number, picture in enumerate(pictures):
        arrays |= {f"{name}/{prompt.draw}/{number}": picture.pop(name) for name in ("pixels", "places")}
    return {"draw": prompt.draw, "row": prompt.row, "pictures": pictures}


def _prompt(flat: dict[str, Any], archive: Any) -> Prompt:
    draw, pictures = flat["draw"], []
    for number, picture in enumerate(flat["pictures"]):
        fields: Any = {name: tuple(value) if isinstance(value, list) else value for name, value in picture.items()}
        pictures.append(
            Picture(**fields, **{name: archive[f"{name}/{draw}/{number}"] for name in ("pixels", "places")})
        )
    return Prompt(draw, archive[f"prompts/{draw}"], flat["row"], tuple(pictures))


def _batch(record: dict[str, Any], archive: Any) -> Batch:
    columns = {name: archive[name] for name in COLUMNS if name in archive}
    if "teacher_prompts/0" in archive:
        columns["teacher_prompts"] = objects([archive[f"teacher_prompts/{row}"] for row in range(len(columns["ids"]))])
    return Batch(
        prompts={flat["draw"]: _prompt(flat, archive) for flat in record["prompts"]},
        texts=objects(record["texts"]),
        extras={name: objects(values) for name, values in record["extras"].items()},
        **columns,
    )
